//! Assembles the source of a tuned kernel from the files in `kernels/`.
//!
//! A source is some `#define` lines, the common headers, the activation, the kernel's own header and its file. The
//! definitions come from fixed lists, so the number of kernels to compile is bounded.

use super::attention;
use crate::DType::{self, BF16, F16, F32};
use crate::Result;
use crate::backend::cuda::emit;
use crate::op::tuning::CudaTuning;
use crate::op::{Chain, Function, Limits, Spec};

macro_rules! text {
    ($($name:literal),+) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $($name),+))
    };
}

// The pairs of element types, `A` and `B`, that a file may take.
const ALIKE: &[[DType; 2]] = &[[F32, F32], [F16, F16], [BF16, BF16]];
const NARROW_WEIGHTS: &[[DType; 2]] = &[[F32, F32], [F16, F16], [BF16, BF16], [F32, F16], [F32, BF16]];
const WIDE_RESULTS: &[[DType; 2]] = &[[F32, F32], [F16, F16], [BF16, BF16], [F16, F32], [BF16, F32]];
const VECTORS: (&str, &[usize]) = ("VECTORS", &[1, 4]);
const MAX_SIZES: usize = 12;
/// The header, the choice and the sizes of the tile kernels.
const TILES: &str = concat!(
    text!("epilogue.cuh"),
    text!("mma.cuh"),
    text!("slabs.cuh"),
    text!("wgmma.cuh"),
    text!("tile_sums.cuh"),
    text!("tiles.cuh")
);
const FORMS: (&str, &[usize]) = ("FORM", &[0, 1, 2]);
#[rustfmt::skip]
const TILE_SIZES: &[&str] = &[
    "TILE_ROWS", "TILE_COLUMNS", "DEPTH", "STAGES", "WARPS_DOWN", "WARPS_ACROSS", "BLOCKS",
    "A_ALONG", "B_ALONG", "A_ALIGNED", "B_ALIGNED", "UNIT_TYPE",
];
const NO_ACTIVATION: &str = "INLINE float activation(float x) { return x; }\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::backend::cuda) enum KernelFile {
    MatmulTiles,
    ConvTiles,
    GemvAlong,
    GemvAcross,
    Reduce,
    Softmax,
    Norm,
    AttentionTiles,
    AttentionDecode,
    AttentionMma,
    AttentionWgmma,
    AttentionMerge,
}

/// A kernel's name and text, and the ways in which it may be specialised.
pub(in crate::backend::cuda) struct KernelSpec {
    pub kernel: &'static str,
    text: &'static str,
    header: &'static str,
    /// The element types `A` and `B`.
    types: &'static [[DType; 2]],
    /// The name and the allowed values of one more `#define`.
    choice: (&'static str, &'static [usize]),
    /// The names of any further `#define`s, whose values [`Specialisation::with_sizes`] gives.
    sizes: &'static [&'static str],
}

impl KernelFile {
    pub fn spec(self) -> KernelSpec {
        macro_rules! spec {
            ($kernel:literal, $header:expr, $types:expr, $choice:expr) => {
                KernelSpec {
                    kernel: $kernel,
                    text: text!($kernel, ".cu"),
                    header: $header,
                    types: $types,
                    choice: $choice,
                    sizes: &[],
                }
            };
        }
        macro_rules! rows {
            ($kernel:literal, $types:expr, $choice:expr) => {{
                let header = concat!(text!("teams.cuh"), text!("rows.cuh"));
                KernelSpec { sizes: &["TEAM", "WHOLE", "KEPT", "LONG"], ..spec!($kernel, header, $types, $choice) }
            }};
        }
        macro_rules! attention {
            ($kernel:literal $(, $header:literal)*) => {{
                let header = concat!(text!("mma.cuh"), text!("attention.cuh") $(, text!($header))*);
                let heads = ("HEAD", attention::HEADS);
                KernelSpec { sizes: attention::SIZES, ..spec!($kernel, header, WIDE_RESULTS, heads) }
            }};
        }
        match self {
            Self::MatmulTiles => {
                KernelSpec { sizes: TILE_SIZES, ..spec!("matmul_tiles", TILES, NARROW_WEIGHTS, FORMS) }
            }
            Self::ConvTiles => KernelSpec { sizes: TILE_SIZES, ..spec!("conv_tiles", TILES, ALIKE, FORMS) },
            Self::GemvAlong => {
                let header = concat!(text!("teams.cuh"), text!("epilogue.cuh"));
                KernelSpec {
                    sizes: &["TEAM", "WHOLE", "IN_FLIGHT"],
                    ..spec!("gemv_along", header, NARROW_WEIGHTS, VECTORS)
                }
            }
            Self::GemvAcross => spec!("gemv_across", text!("epilogue.cuh"), NARROW_WEIGHTS, VECTORS),
            Self::Reduce => rows!("reduce_rows", ALIKE, ("FOLD", &[0, 1, 2, 3])),
            Self::Softmax => rows!("softmax_rows", ALIKE, ("IS_LOG", &[0, 1])),
            Self::Norm => rows!("norm_rows", WIDE_RESULTS, ("FORM", &[0, 1, 2, 3, 4, 5])),
            Self::AttentionTiles => attention!("attention_tiles", "attention_stream.cuh"),
            Self::AttentionDecode => attention!("attention_decode"),
            Self::AttentionMma => attention!("attention_mma", "attention_stream.cuh", "attention_units.cuh"),
            Self::AttentionWgmma => {
                attention!("attention_wgmma", "attention_stream.cuh", "attention_units.cuh", "wgmma.cuh")
            }
            Self::AttentionMerge => attention!("attention_merge"),
        }
    }

    /// `None` if the file does not take these types or this choice.
    pub fn specialised(self, types: [DType; 2], choice: usize, tuning: &CudaTuning) -> Option<Specialisation> {
        // The other kernels' index arithmetic is written for one size of block.
        let threads = match self {
            Self::GemvAlong => tuning.gemv_threads,
            Self::Reduce | Self::Softmax | Self::Norm => tuning.row_threads,
            _ => 256,
        };
        let spec = self.spec();
        let is_allowed = spec.types.contains(&types) && spec.choice.1.contains(&choice);
        is_allowed.then_some(Specialisation {
            file: self,
            threads,
            shared_bytes: 0,
            types,
            choice,
            sizes: [0; MAX_SIZES],
            activation: None,
        })
    }
}

/// Everything that decides a tuned kernel's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::backend::cuda) struct Specialisation {
    pub file: KernelFile,
    /// The number of threads in a block.
    pub threads: usize,
    /// A block's dynamic shared memory, which the GPU's `max_shared_bytes` must allow.
    pub shared_bytes: usize,
    types: [DType; 2],
    choice: usize,
    sizes: [u16; MAX_SIZES],
    activation: Option<&'static Function>,
}

impl Specialisation {
    /// Every specialisation at the default sizes of block. GELU, an expensive activation, represents all the others.
    #[cfg(test)]
    pub fn all() -> Vec<Self> {
        use KernelFile::*;
        let tuning = &CudaTuning::DEFAULT;
        let mut all = Vec::new();
        // The sizes of a short, whole line and of a long, unaligned one, which the kernels take in turn.
        let (lines, rows) = ([[8, 1, 8, 0], [256, 0, 2, 0]], [[32, 1, 4, 0], [1024, 0, 4, 1]]);
        for file in [GemvAlong, GemvAcross, Reduce, Softmax, Norm] {
            let (spec, is_gemv) = (file.spec(), matches!(file, GemvAlong | GemvAcross));
            let gelu = is_gemv.then(|| Function::known("gelu", F32));
            for (turn, &choice) in spec.choice.1.iter().enumerate() {
                let kernels = spec.types.iter().filter_map(|&types| file.specialised(types, choice, tuning));
                all.extend(kernels.enumerate().map(|(index, kernel)| {
                    let sizes = if is_gemv { lines } else { rows }[(turn + index) % 2];
                    kernel
                        .with_sizes(&sizes, kernel.threads.max(sizes[0]), 0)
                        .with_activation(gelu.filter(|_| index == 0))
                }));
            }
        }
        all
    }

    pub fn with_activation(self, activation: Option<&'static Function>) -> Self {
        Self { activation, ..self }
    }

    /// Sets the values of the spec's `sizes`, in their order, and the dynamic shared memory that they need.
    pub fn with_sizes(mut self, sizes: &[usize], threads: usize, shared_bytes: usize) -> Self {
        self.sizes.iter_mut().zip(sizes).for_each(|(size, &value)| *size = value as u16);
        Self { threads, shared_bytes, ..self }
    }

    pub fn source(&self) -> Result<String> {
        let (spec, Self { types: [a, b], threads, choice, .. }) = (self.file.spec(), self);
        let head =
            format!("#define A {a}\n#define B {b}\n#define THREADS {threads}u\n#define {} {choice}\n", spec.choice.0);
        let sizes = spec.sizes.iter().zip(self.sizes).map(|(name, size)| format!("#define {name} {size}\n"));
        let head = format!("{head}{}#define SHARED_BYTES {}\n", String::from_iter(sizes), self.shared_bytes);
        let activation = self.activation.map_or(Ok(NO_ACTIVATION.into()), translated)?;
        Ok([&head, text!("half.cuh"), text!("common.cuh"), &activation, spec.header, spec.text].join("\n"))
    }
}

/// Defines `activation` as a unary function of the WGSL scalar library, by translating it from a shader that calls it.
fn translated(function: &'static Function) -> Result<String> {
    let scalar = Spec::dense(F32, Default::default());
    let mut chain = Chain::copy(F32);
    chain.push_call(function, &[0]);
    let plan = chain.into_op(vec![scalar.clone()], scalar).lower(&Limits::NONE);
    let shader = plan.launches[0].variant.shader()?;
    let (text, name) = emit::translate_function(&shader, function.name)?;
    Ok(format!("namespace wgsl {{\n{text}}}\nINLINE float activation(float x) {{ return wgsl::{name}(x); }}\n"))
}

//! The generated items that make a file of `shaders/` a variant: types, constants, and buffers with their accessors.

use super::ShaderFile;
use super::accessors::Buffer;
use crate::DType;
use crate::kernel::Library;
use crate::op::Step;

/// One definition in a prelude. Most give one WGSL item, and a buffer also gives its accessors.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Def {
    Alias(&'static str, Format),
    /// An alias with the first name, for the WGSL type that the second spells.
    Type(&'static str, &'static str),
    Constant(&'static str, u32),
    Flag(&'static str, bool),
    /// The flag `HAS_NAME`.
    Has(&'static str, bool),
    /// A function with the first name, which calls the function with the second. The latter's signature must be on one
    /// line.
    Forward(&'static str, &'static str),
    /// The next storage binding, `name_data`.
    Buffer(&'static str, Format, Access),
    /// A `load_name` and a `load4_name` with no buffer, which give zeros.
    Absent(&'static str, Format),
    /// `fn evaluate`, the fused expression.
    Chain(Vec<Step>),
    /// The fused expression as `shaders/elementwise_vectors.wgsl` needs it.
    VectorChain(Vec<Step>),
    /// F16 and BF16 are converted by `shaders/hardware_halves.wgsl`, and stored without atomics.
    HardwareHalves,
    /// A file whose items replace those of the same names in the variant's other files, and in files that are linked
    /// later.
    Link(&'static ShaderFile),
}

/// Which accessors a shader uses for a buffer. Positions count elements.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    /// `load_name(at)`.
    Read,
    /// `load4_name(at, stride, count)`: a vec4 of `count` elements that are `stride` apart, filled up with zeros.
    ReadStrided,
    /// `load4_name` as a single vector load. `at` must be a multiple of 4, `stride` 1, and `count` 0 or at least 4.
    ReadVector,
    /// `load_pack_name(at, stride)`, the raw bits of `width` elements, of which `element_exactly_name(pack, k)` and
    /// `element_quickly_name` decode one. The latter may change which NaN an element is.
    ReadPack { width: u8, spacing: Spacing },
    /// `store_name(at, value)` and `load_name(at)`. Narrow elements share a word, so they go through atomics, unless
    /// they have 16 bits and the variant has [`Def::HardwareHalves`].
    Write,
    /// `store4_name(at, elements)`, where `at` is a multiple of 4. It may change which NaN an F16 or a BF16 is.
    /// `store_words_name(at, words)` stores the same elements already encoded, from the last words of a vec4.
    WriteVector,
    /// `store8_name(at, low, high)` and `store_words_name`, the same for eight narrow elements.
    WriteVec8,
    /// `encode_name(value)`, for a shader that stores whole words of narrow elements in `name_data` itself.
    WriteWords,
    /// Only `name_data`, an array of `atomic<u32>`.
    Atomic,
}

/// How the elements of a pack lie in their buffer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Spacing {
    /// They are adjacent, from a multiple of their number, and so take one load.
    Aligned,
    /// They are all the same element.
    Repeated,
    Strided,
}

/// How a shader interprets a buffer's elements.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    Value(DType),
    /// 16 bits in a `u32`, not decoded.
    HalfBits,
    /// F16 that is only read, as WGSL's `f16`, which is an optional feature.
    NativeF16,
    /// As [`Self::NativeF16`], but a load gives the `f16` itself.
    UnwidenedF16,
}

impl From<DType> for Format {
    fn from(dtype: DType) -> Self {
        Self::Value(dtype)
    }
}

impl Format {
    /// The format for an op that only moves elements. It keeps every bit, and needs no `f64`.
    pub fn bits(dtype: DType) -> Self {
        match dtype.size() {
            1 => DType::U8.into(),
            2 => Self::HalfBits,
            4 => DType::U32.into(),
            _ => DType::I64.into(),
        }
    }

    pub fn widened(self) -> Self {
        match self {
            Self::Value(dtype) => dtype.widened().into(),
            Self::HalfBits => DType::U32.into(),
            Self::NativeF16 | Self::UnwidenedF16 => DType::F32.into(),
        }
    }

    /// The type that shaders compute in.
    pub fn wgsl(self) -> &'static str {
        match self {
            Self::Value(DType::F32 | DType::F16 | DType::BF16) | Self::NativeF16 => "f32",
            Self::UnwidenedF16 => "f16",
            Self::Value(DType::F64) => "f64",
            Self::Value(DType::I32 | DType::I8) => "i32",
            Self::Value(DType::U32 | DType::U8) | Self::HalfBits => "u32",
            Self::Value(DType::I64) => "vec2<u32>",
            Self::Value(DType::Bool) => "bool",
        }
    }
}

impl Def {
    pub(super) fn needs_f64(&self) -> bool {
        match self {
            Self::Alias(_, format) | Self::Buffer(_, format, _) | Self::Absent(_, format) => {
                *format == DType::F64.into()
            }
            Self::Chain(steps) | Self::VectorChain(steps) => steps.iter().any(|step| step.dtype() == DType::F64),
            _ => false,
        }
    }

    /// Whether the definition converts or stores elements of 16 bits.
    pub(in crate::op) fn has_halves(&self) -> bool {
        match self {
            Self::Buffer(_, Format::HalfBits, access) => *access == Access::Write,
            Self::Buffer(_, format, _) => matches!(format, Format::Value(DType::F16 | DType::BF16)),
            Self::Chain(steps) | Self::VectorChain(steps) => steps.iter().any(|step| step.dtype().size() == 2),
            _ => false,
        }
    }
}

/// The prelude's text, and the names of its bindings.
pub(super) fn generate(defs: &[Def], libraries: &[&Library]) -> (String, Vec<String>) {
    let mut text = String::from("@group(0) @binding(0) var<uniform> params: Params;\n");
    let mut bindings = vec![String::from("params")];
    for def in defs {
        text += &match *def {
            Def::Alias(name, format) => format!("alias {name} = {};", format.wgsl()),
            Def::Type(name, text) => format!("alias {name} = {text};"),
            Def::Constant(name, value) => format!("const {name} = {value}u;"),
            Def::Flag(name, value) => format!("const {name} = {value};"),
            Def::Has(name, value) => format!("const HAS_{} = {value};", name.to_uppercase()),
            Def::Forward(name, target) => forward(name, target, libraries),
            Def::Absent(name, format) => format!(
                "fn load_{name}(at: u32) -> {0} {{ return {0}(); }}\n\
                 fn load4_{name}(at: u32, stride: u32, count: u32) -> vec4<{0}> {{ return vec4<{0}>(); }}",
                format.wgsl()
            ),
            Def::Chain(ref steps) => Step::to_wgsl(steps),
            Def::VectorChain(ref steps) => Step::to_vector_wgsl(steps),
            Def::Link(_) | Def::HardwareHalves => continue,
            Def::Buffer(name, format, access) => {
                bindings.push(format!("{name}_data"));
                Buffer { name, format, access, stores_halves: defs.contains(&Def::HardwareHalves) }
                    .text(bindings.len() - 1)
            }
        };
        text.push('\n');
    }
    (text, bindings)
}

/// The text of a function `name` that has the signature of `target`, and calls it.
fn forward(name: &str, target: &str, libraries: &[&Library]) -> String {
    let declaration = libraries.iter().find_map(|library| library.get(target)).map_or("", |item| item.declaration());
    let signature =
        declaration.split('{').next().and_then(|head| head.split_once(target)).map_or("()", |(_, rest)| rest);
    let before_colons = signature.split(':').take(signature.matches(':').count());
    let arguments: Vec<&str> = before_colons.filter_map(|part| part.rsplit(['(', ' ']).next()).collect();
    let keyword = if signature.contains("->") { "return " } else { "" };
    format!("fn {name}{signature}{{ {keyword}{target}({}); }}", arguments.join(", "))
}

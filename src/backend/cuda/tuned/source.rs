//! The files of `kernels/`, and the bounded set of ways in which each is specialised.

use crate::DType::{self, BF16, F16, F32};
use crate::Result;
use crate::backend::cuda::emit;
use crate::op::{Chain, Function, Limits, Spec};

macro_rules! text {
    ($name:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name))
    };
}

const ALIKE: &[[DType; 2]] = &[[F32, F32], [F16, F16], [BF16, BF16]];
const NARROW_WEIGHTS: &[[DType; 2]] = &[[F32, F32], [F16, F16], [BF16, BF16], [F32, F16], [F32, BF16]];
const WIDE_RESULTS: &[[DType; 2]] = &[[F32, F32], [F16, F16], [BF16, BF16], [F16, F32], [BF16, F32]];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::backend::cuda) enum File {
    MatmulTiles,
    MatmulFinish,
    GemvAlong,
    GemvAcross,
    Reduce,
    Softmax,
    Norm,
    AttentionTiles,
    AttentionDecode,
}

/// What a file is, and what it may be given.
pub(in crate::backend::cuda) struct Recipe {
    pub kernel: &'static str,
    /// The size of a block.
    pub threads: u32,
    pub header: &'static str,
    pub text: &'static str,
    /// The element types `A` and `B`.
    pub types: &'static [[DType; 2]],
    /// The name of one more definition, if it has one, and its values.
    pub choice: Option<(&'static str, &'static [usize])>,
    pub has_epilogue: bool,
}

impl File {
    pub fn recipe(self) -> Recipe {
        let product = |kernel, threads, text, types, choice| Recipe {
            kernel,
            threads,
            header: text!("epilogue.cuh"),
            text,
            types,
            choice,
            has_epilogue: true,
        };
        let rows = |kernel, text, types, choice| Recipe {
            header: text!("rows.cuh"),
            has_epilogue: false,
            ..product(kernel, 256, text, types, choice)
        };
        let attention = |kernel, threads, text| Recipe {
            header: text!("attention.cuh"),
            has_epilogue: false,
            ..product(kernel, threads, text, ALIKE, Some(("HEAD", &[32, 64, 128])))
        };
        let vectors = Some(("VECTORS", &[1, 4][..]));
        match self {
            Self::MatmulTiles => {
                product("matmul_tiles", 256, text!("matmul_tiles.cu"), NARROW_WEIGHTS, Some(("TILE", &[64, 128])))
            }
            Self::MatmulFinish => product("matmul_finish", 256, text!("matmul_finish.cu"), &[[F32, F32]], None),
            Self::GemvAlong => product("gemv_along", 128, text!("gemv_along.cu"), NARROW_WEIGHTS, vectors),
            Self::GemvAcross => product("gemv_across", 256, text!("gemv_across.cu"), NARROW_WEIGHTS, vectors),
            Self::Reduce => rows("reduce_rows", text!("reduce_rows.cu"), ALIKE, Some(("FOLD", &[0, 1, 2, 3]))),
            Self::Softmax => rows("softmax_rows", text!("softmax_rows.cu"), ALIKE, None),
            Self::Norm => rows("norm_rows", text!("norm_rows.cu"), WIDE_RESULTS, None),
            Self::AttentionTiles => attention("attention_tiles", 128, text!("attention_tiles.cu")),
            Self::AttentionDecode => attention("attention_decode", 256, text!("attention_decode.cu")),
        }
    }

    /// `None` for types that it does not take. `choice` is 0 for a file that has none.
    pub fn specialised(self, types: [DType; 2], choice: usize) -> Option<Specialisation> {
        let recipe = self.recipe();
        let choices = recipe.choice.map_or(&[0][..], |(_, values)| values);
        (recipe.types.contains(&types) && choices.contains(&choice)).then_some(Specialisation {
            file: self,
            types,
            choice,
            activation: None,
        })
    }
}

/// All that decides a tuned kernel's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::backend::cuda) struct Specialisation {
    pub file: File,
    types: [DType; 2],
    choice: usize,
    activation: Option<&'static Function>,
}

impl Specialisation {
    /// Every one. A heavy activation stands for the others, which differ only in a function of one value.
    #[cfg(test)]
    pub fn all() -> Vec<Self> {
        use File::*;
        let products = [MatmulTiles, MatmulFinish, GemvAlong, GemvAcross];
        let others = [Reduce, Softmax, Norm, AttentionTiles, AttentionDecode];
        let mut all = Vec::new();
        for file in products.into_iter().chain(others) {
            let recipe = file.recipe();
            for &choice in recipe.choice.map_or(&[0][..], |(_, values)| values) {
                all.extend(recipe.types.iter().filter_map(|&types| file.specialised(types, choice)));
                if recipe.has_epilogue {
                    let gelu = Some(Function::known("gelu", F32));
                    all.extend(file.specialised([F32; 2], choice).map(|it| it.with_activation(gelu)));
                }
            }
        }
        all
    }

    pub fn with_activation(self, activation: Option<&'static Function>) -> Self {
        Self { activation, ..self }
    }

    pub fn source(&self) -> Result<String> {
        let (recipe, [a, b]) = (self.file.recipe(), self.types);
        let mut head = format!("#define A {a}\n#define B {b}\n");
        if let Some((name, _)) = recipe.choice {
            head += &format!("#define {name} {}\n", self.choice);
        }
        let activation = match self.activation {
            Some(function) => translated(function)?,
            None if recipe.has_epilogue => "INLINE float activation(float x) { return x; }\n".into(),
            None => String::new(),
        };
        Ok([&head, text!("common.cuh"), &activation, recipe.header, recipe.text].join("\n"))
    }
}

/// A unary function of the scalar library as `activation`, taken from a shader that calls it.
fn translated(function: &'static Function) -> Result<String> {
    let scalar = Spec::dense(F32, Default::default());
    let mut chain = Chain::copy(F32);
    chain.push_call(function, &[0]);
    let plan = chain.into_op(vec![scalar.clone()], scalar).lower(&Limits::NONE);
    let shader = plan.launches[0].variant.shader()?;
    let (text, name) = emit::translate_function(&shader, function.name)?;
    Ok(format!("namespace wgsl {{\n{text}}}\nINLINE float activation(float x) {{ return wgsl::{name}(x); }}\n"))
}

//! The table that maps a scalar function of `shaders/scalar/` to the CPU's faster way of computing it.
//!
//! Fused chains, the epilogue of products and the interpreter all look functions up here. A function without a row
//! is interpreted from its WGSL. Most new fast forms take one row, `Exact` or `Transcendental`, and no other change.

use std::f64::consts::LOG10_2;

use super::chain::Operation::{self, *};
use super::math::{self, SliceFunction, SliceFunctionFor, map_elements, map_vectors, scalar};
use super::matmul::Activation;
use crate::backend::cpu::elementary::log2;
use crate::backend::cpu::isa::Isa;

/// How the CPU computes a scalar function of `f32` values, where a Bool is 0 or 1.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) enum FastForm {
    /// One operation that the chain machine does in registers.
    Op(Operation),
    /// This and `Clamp` each take two such operations.
    Rsqrt,
    Clamp,
    /// Only for the constant exponents 2, 3 and 4.
    Pow,
    /// A function of one operand that gives the shader's bits, and whose result needs no rounding to a half type.
    Exact(SliceFunctionFor),
    /// An approximation that differs from the shader's in the last bits. The interpreter calls it in place of the
    /// WGSL, so that a result does not depend on which path ran the chain.
    Transcendental(SliceFunctionFor),
}

/// Makes the table a `match`, which compiles to a few integer comparisons. The lookup is on the path of small ops.
macro_rules! table {
    ($($($name:literal)|+ => $form:expr $(, $activation:path)?;)*) => {
        #[cfg(test)]
        const NAMES: &[&str] = &[$($($name),+),*];

        #[inline]
        fn look_up(name: &str) -> Option<(FastForm, Option<Activation>)> {
            use FastForm::*;
            match name {
                $($($name)|+ => Some(($form, None$(.or(Some($activation)))?)),)*
                _ => None,
            }
        }
    };
}

// A row has the WGSL function's names, its fast form, and the activation that a product's epilogue can apply for it.
table! {
    "add_float" => Op(Add);
    "sub_float" => Op(Sub);
    "mul_float" => Op(Mul);
    "div_float" => Op(Div);
    "neg_float" => Op(Neg);
    "abs_float" => Op(Abs);
    "relu_float" => Op(Relu), Activation::Relu;
    "leaky_relu_float" => Op(LeakyRelu);
    "sqrt_float" => Op(Sqrt);
    "rsqrt_float" => Rsqrt;
    "recip_float" => Op(Recip);
    "pow_float" => Pow;
    "minimum_float" | "and_bool" => Op(Minimum);
    "maximum_float" | "or_bool" => Op(Maximum);
    "clamp_float" => Clamp;
    "lt_float" => Op(Compare([1, 0, 0, 0]));
    "le_float" => Op(Compare([1, 1, 0, 0]));
    "eq_float" | "eq_bool" => Op(Compare([0, 1, 0, 0]));
    "ge_float" => Op(Compare([0, 1, 1, 0]));
    "gt_float" => Op(Compare([0, 0, 1, 0]));
    "ne_float" | "ne_bool" | "xor_bool" => Op(Compare([1, 0, 1, 1]));
    "floor_float" => Exact(map_elements!(|x| x.floor()));
    "ceil_float" => Exact(map_elements!(|x| x.ceil()));
    "trunc_float" => Exact(map_elements!(|x| x.trunc()));
    "round_float" => Exact(map_elements!(|x| x.round_ties_even()));
    "is_nan_float" => Exact(map_elements!(|x| if x.is_nan() { 1.0 } else { 0.0 }));
    "is_inf_float" => Exact(map_elements!(|x| if x.is_infinite() { 1.0 } else { 0.0 }));
    "not_bool" => Exact(map_elements!(|x| 1.0 - x));
    "exp_float" => Transcendental(map_vectors!(math::exp));
    "tanh_float" => Transcendental(map_vectors!(math::tanh));
    "erf_float" => Transcendental(map_vectors!(math::erf));
    "sigmoid_float" => Transcendental(map_vectors!(math::sigmoid));
    "gelu_float" => Transcendental(map_vectors!(math::gelu)), Activation::Gelu;
    "gelu_tanh_float" => Transcendental(map_vectors!(math::gelu_tanh)), Activation::GeluTanh;
    "silu_float" => Transcendental(map_vectors!(math::silu)), Activation::Silu;
    "log_float" => Transcendental(map_elements!(|x| scalar::log(x)));
    "log2_float" => Transcendental(map_elements!(|x| log2(x.into()) as f32));
    "log10_float" => Transcendental(map_elements!(|x| (LOG10_2 * log2(x.into())) as f32));
    "log1p_float" => Transcendental(map_elements!(|x| scalar::log1p(x.into()) as f32));
    "expm1_float" => Transcendental(map_elements!(|x| scalar::expm1(x.into()) as f32));
    "softplus_float" => Transcendental(map_elements!(|x| scalar::softplus(x.into()) as f32));
    "sin_float" => Transcendental(scalar::sine_or_cosine::<false>);
    "cos_float" => Transcendental(scalar::sine_or_cosine::<true>);
}

impl FastForm {
    /// The fast form of the WGSL function with this name, if it has one.
    #[inline]
    pub(super) fn named(name: &str) -> Option<Self> {
        Some(look_up(name)?.0)
    }

    /// What the interpreter calls in place of the WGSL function with this name, if anything.
    pub fn transcendental(name: &str, isa: Isa) -> Option<SliceFunction> {
        if let Self::Transcendental(function_for) = Self::named(name)? { Some(function_for(isa)) } else { None }
    }
}

impl Activation {
    /// The activation that computes the WGSL function with this name, if a product's epilogue has one.
    pub fn named(name: &str) -> Option<Self> {
        look_up(name)?.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::op::Function;

    #[test]
    fn each_row_names_a_function_of_the_shader_library_with_as_many_operands() {
        use FastForm::*;
        for &name in NAMES {
            let (op, class) = name.rsplit_once('_').unwrap();
            let dtype = if class == "bool" { DType::Bool } else { DType::F32 };
            assert_eq!(Function::known(op, dtype).name, name);
            let operands = match FastForm::named(name).unwrap() {
                Op(Neg | Abs | Relu | Sqrt | Recip) | Rsqrt | Exact(_) | Transcendental(_) => 1,
                Op(_) | Pow => 2,
                Clamp => 3,
            };
            assert_eq!(Function::ops()[op], operands, "{name}");
        }
        assert!(FastForm::named("tan_float").is_none());
    }
}

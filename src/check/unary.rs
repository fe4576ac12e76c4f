//! The table of the elementwise ops of one operand. `wgtensor check` uses only their names, and `tests/ops` also uses
//! their reference functions.

use crate::{Result, Tensor};

/// Passes the rows to the macro `$user`. The trigonometric references are `libm`'s, since MinGW's are too inaccurate.
#[doc(hidden)]
#[macro_export]
macro_rules! unary_table {
    ($user:ident) => {
        $user! {
            neg => reference(|x| -x).integers(|i, _| i.wrapping_neg());
            abs => reference(f64::abs).integers(|i, _| i.wrapping_abs());
            sign => reference(|x| if x == 0.0 { 0.0 } else { x.signum() }).integers(|i, _| i.signum()).scale(|_| 0.0);
            sqrt => reference(f64::sqrt);
            rsqrt => reference(|x| x.sqrt().recip());
            recip => reference(f64::recip);
            exp => reference(f64::exp);
            expm1 => reference(f64::exp_m1);
            log => reference(f64::ln);
            log2 => reference(f64::log2);
            log10 => reference(f64::log10);
            log1p => reference(f64::ln_1p);
            sin => reference(libm::sin);
            cos => reference(libm::cos);
            tan => reference(libm::tan);
            asin => reference(f64::asin);
            acos => reference(f64::acos);
            atan => reference(f64::atan);
            sinh => reference(f64::sinh);
            cosh => reference(f64::cosh);
            tanh => reference(f64::tanh);
            erf => reference(libm::erf);
            floor => reference(f64::floor).integers(|i, _| i);
            ceil => reference(f64::ceil).integers(|i, _| i);
            round => reference(f64::round_ties_even).integers(|i, _| i);
            trunc => reference(f64::trunc).integers(|i, _| i);
            relu => reference(|x| if x < 0.0 { 0.0 } else { x }).integers(|i, _| i.max(0)).scale(|_| 0.0);
            gelu => reference(|x| 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2)).scale(up_to_one);
            gelu_tanh => reference(gelu_tanh).scale(up_to_one);
            silu => reference(|x| x * sigmoid(x)).scale(up_to_one);
            sigmoid => reference(sigmoid);
            softplus => reference(|x| x.max(0.0) + (-x.abs()).exp().ln_1p());
            is_nan => reference(|x| x.is_nan() as u8 as f64).integers(|_, _| 0).gives_bool();
            is_inf => reference(|x| x.is_infinite() as u8 as f64).integers(|_, _| 0).gives_bool();
            not => reference(|_| unreachable!()).integers(|i, dtype| if dtype == DType::Bool { 1 - i } else { !i });
        }
    };
}

macro_rules! methods {
    ($($op:ident => $reference:expr;)*) => { &[$((stringify!($op), Tensor::$op)),*] };
}

pub type Unary = (&'static str, fn(&Tensor) -> Result<Tensor>);

pub const UNARY: &[Unary] = unary_table!(methods);

//! Float arithmetic that is as inexact as WGSL allows. Tests run shaders with it to see what a GPU might compute.
//!
//! Subnormal operands and results are flushed to zero, and `fma` rounds twice. A quotient is up to 2.5 ulp off and an
//! inverse square root up to 2, always as far as that allows. A divisor whose reciprocal is subnormal divides as a
//! product with zero. Sums and products still round to nearest, as on every GPU, except that a product
//! of cooperative matrices rounds toward zero, as NVIDIA's matrix units do.

use super::lane_op::{LaneOp, Rule, lane_op};
use super::operators::OpRef;
use crate::kernel::ScalarType;

/// The ops of one precision that differ from IEEE 754's. WGSL defines `sqrt` and `%` in terms of them.
pub(super) struct LooseOps {
    /// Replaces a subnormal by the zero of the same sign.
    pub flush: OpRef,
    pub divide: OpRef,
    pub inverse_sqrt: OpRef,
    pub is_finite: fn(bits: u64) -> bool,
}

impl LooseOps {
    pub fn of(kind: ScalarType) -> Option<Self> {
        match kind {
            ScalarType::F32 => Some(single::ops()),
            ScalarType::F64 => Some(double::ops()),
            _ => None,
        }
    }
}

macro_rules! precision {
    ($module:ident, $T:ty) => {
        mod $module {
            use super::*;

            pub fn ops() -> LooseOps {
                LooseOps {
                    flush: lane_op!(|a: $T| -> $T { if a.is_subnormal() { <$T>::copysign(0.0, a) } else { a } }),
                    divide: lane_op!(|a: $T, b: $T| -> $T { divide(a, b) }),
                    inverse_sqrt: lane_op!(|a: $T| -> $T { inverse_sqrt(a) }),
                    is_finite: |bits| <$T>::from_bits(bits as _).is_finite(),
                }
            }

            #[inline(never)]
            pub fn divide(a: $T, b: $T) -> $T {
                if b.recip().is_subnormal() { a * <$T>::copysign(0.0, b) } else { moved(a / b, 2, a) }
            }

            /// `1 / sqrt(a)` rounds twice and may be 1.5 ulp off. One Newton step brings that to about 0.5 ulp, so that
            /// the deliberate error of 1 ulp stays within WGSL's limit of 2.
            #[inline(never)]
            pub fn inverse_sqrt(a: $T) -> $T {
                let rough = a.sqrt().recip();
                if !rough.is_normal() {
                    return rough;
                }
                let root = a * rough;
                let shortfall = (-root).mul_add(rough, 1.0) - a.mul_add(rough, -root) * rough;
                moved(shortfall.mul_add(0.5 * rough, rough), 1, a)
            }

            /// Moves `value` by `ulps`, up or down according to a hash of `seed`. It never moves up across a power of
            /// two, where an ulp doubles and the error would pass the limit.
            fn moved(value: $T, ulps: u8, seed: $T) -> $T {
                if !value.is_normal() {
                    return value;
                }
                let (bits, exponent) = (value.to_bits(), <$T>::INFINITY.to_bits());
                let [up, down] = [bits.wrapping_add(ulps.into()), bits.wrapping_sub(ulps.into())];
                let goes_up = (bits.count_ones() + seed.to_bits().count_ones()).is_multiple_of(2);
                <$T>::from_bits(if goes_up && up & exponent == bits & exponent { up } else { down })
            }
        }
    };
}

precision!(single, f32);
precision!(double, f64);

#[cfg(test)]
mod tests {
    use super::single::{divide, inverse_sqrt};

    #[test]
    fn errors_go_both_ways_and_stay_within_what_wgsl_allows() {
        let range = |error: &dyn Fn(f32) -> (f32, f64)| {
            let errors = (1..50_000).map(|k| error(k as f32 * 0.37)).map(|(found, exact)| {
                (f64::from(found) - exact) / exact.log2().floor().exp2() / f64::from(f32::EPSILON)
            });
            errors.fold([0.0_f64; 2], |[down, up], error| [down.max(-error), up.max(error)])
        };
        let quotients = range(&|x| (divide(7.0, x), 7.0 / f64::from(x)));
        assert!(quotients.iter().all(|ulps| (2.4..=2.5).contains(ulps)), "{quotients:?}");
        let roots = range(&|x| (inverse_sqrt(x), f64::from(x).sqrt().recip()));
        assert!(roots.iter().all(|ulps| (1.4..=2.0).contains(ulps)), "{roots:?}");
    }
}

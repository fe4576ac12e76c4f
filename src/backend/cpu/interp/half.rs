//! Conversions between `f32` and the bits of an f16. Unlike those of the `half` crate, they vectorise.

use super::lane_op::{LaneOp, Rule, lane_op};
use super::operators::OpRef;

/// Rounds to the nearest f16. A register holds an f16 as the `f32` of the same value.
pub(super) static ROUND_TO_HALF: OpRef = lane_op!(|a: f32| -> f32 { round_to_half(a) });
pub(super) static TO_HALF: OpRef = lane_op!(|a: f32| -> u32 { to_half(a) });
/// Converts the f16 in the low 16 bits, and ignores the others.
pub(super) static FROM_HALF: OpRef = lane_op!(|a: u32| -> f32 { from_half(a) });

#[inline(always)]
pub(crate) fn round_to_half(value: f32) -> f32 {
    from_half(to_half(value))
}

/// The bits of the nearest f16, with ties to even.
#[inline(always)]
pub(crate) fn to_half(value: f32) -> u32 {
    let magnitude = value.abs().to_bits();
    let half = match magnitude {
        // A NaN keeps the top of its payload, and at least one bit so that it stays a NaN.
        0x7f80_0001.. => 0x7c00 | (magnitude >> 13 & 0x3ff).max(1),
        // 65,536 and more is infinity.
        0x4780_0000.. => 0x7c00,
        // From 2^-14 the result is normal: rebias the exponent from 127 to 15, and round 13 bits away.
        0x3880_0000.. => (magnitude - 0x3800_0000 + 0xfff + (magnitude >> 13 & 1)) >> 13,
        // In a sum with 0.5, the last bit of an `f32` is worth the least subnormal f16, so the addition does the
        // rounding.
        _ => (value.abs() + 0.5).to_bits() - 0.5_f32.to_bits(),
    };
    value.to_bits() >> 16 & 0x8000 | half
}

/// The exact value of the f16 in the low 16 bits.
#[inline(always)]
fn from_half(half: u32) -> f32 {
    let magnitude = match half & 0x7fff {
        special @ 0x7c00.. => special << 13 | 0x7f80_0000,
        normal @ 0x400.. => (normal << 13) + 0x3800_0000,
        subnormal => (subnormal as i32 as f32 / 16_777_216.0).to_bits(),
    };
    f32::from_bits((half & 0x8000) << 16 | magnitude)
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn f16_conversions_are_exact_at_every_value_and_every_tie() {
        for bits in 0..=u16::MAX {
            let (value, exact) = (from_half(bits.into()), f16::from_bits(bits).to_f32());
            assert!(value.to_bits() == exact.to_bits() || value.is_nan() && exact.is_nan(), "{bits:#x}");
            assert_eq!(to_half(value), u32::from(bits));
            let tie = ((value + from_half(u32::from(bits) + 1)) / 2.0).clamp(-65_520.0, 65_520.0).to_bits();
            for near in [tie.wrapping_sub(1), tie, tie.wrapping_add(1)].map(f32::from_bits) {
                assert!(near.is_nan() || to_half(near) == u32::from(f16::from_f32(near).to_bits()), "{near}");
            }
        }
    }
}

//! The tile kernels for NEON.

use std::arch::aarch64::*;

use super::tile::tile_kernel;

tile_kernel! {
    #[target_feature(enable = "neon")]
    F64: 4 vectors of 2 lanes, k_group 1;
    splat(word: f64) -> float64x2_t = vdupq_n_f64(word);
    widen(cells: float64x2_t) = cells;
    add_product(sums: float64x2_t, left, right) = vfmaq_f64(sums, left, right);
    add = vaddq_f64;
}

tile_kernel! {
    #[target_feature(enable = "neon")]
    I32: 4 vectors of 4 lanes, k_group 1;
    splat(word: i32) -> int32x4_t = vdupq_n_s32(word);
    widen(cells: int32x4_t) = cells;
    add_product(sums: int32x4_t, left, right) = vmlaq_s32(sums, left, right);
    add = vaddq_s32;
}

// A product of two signed bytes fits 16 bits, and pairs of those are added in 32.
tile_kernel! {
    #[target_feature(enable = "neon")]
    BYTES: 4 vectors of 4 lanes, k_group 2;
    splat(word: i16) -> int8x8_t = vreinterpret_s8_s16(vdup_n_s16(word));
    widen(cells: int8x8_t) = cells;
    add_product(sums: int32x4_t, left, right) = vpadalq_s16(sums, vmull_s8(left, right));
    add = vaddq_s32;
}

tile_kernel! {
    #[target_feature(enable = "neon,dotprod")]
    DOT_BYTES: 4 vectors of 4 lanes, k_group 4;
    splat(word: i32) -> int8x16_t = vreinterpretq_s8_s32(vdupq_n_s32(word));
    widen(cells: int8x16_t) = cells;
    add_product(sums: int32x4_t, left, right) = add_dots(sums, left, right);
    add = vaddq_s32;
}

/// `vdotq_s32`, which is not yet stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn add_dots(mut sums: int32x4_t, left: int8x16_t, right: int8x16_t) -> int32x4_t {
    // SAFETY: the function's features have the instruction, which touches only these registers.
    unsafe {
        std::arch::asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums,
            in(vreg) left,
            in(vreg) right,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

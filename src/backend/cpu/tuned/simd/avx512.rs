//! The [`Vector`] of sixteen lanes, for x86-64 with AVX-512.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{MAX_LANES, Table, Vector, arithmetic, intrinsics, read, write};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(__m512);

arithmetic!(Avx512: _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    1_u32.wrapping_shl(count as u32).wrapping_sub(1) as __mmask16
}

#[inline]
#[target_feature(enable = "avx512f")]
fn pinned(mut value: __m512) -> __m512 {
    // SAFETY: the assembly is only a comment, so it leaves the register and all other state as they are.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

impl Vector for Avx512 {
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const HAS_TABLES: bool = true;
    type Mask = __mmask16;

    #[inline(always)]
    fn enabled<R>(work: impl FnOnce() -> R) -> R {
        // SAFETY: `with_vector` names this type only for an `Isa` whose detection found each feature that
        // `with_avx512` enables.
        unsafe { crate::backend::cpu::isa::with_avx512(work) }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        unsafe fn load(from: *const f32) -> Self { Self(read(from)) }
        unsafe fn load_f16(from: *const f16) -> Self { Self(_mm512_cvtph_ps(read(from))) }
        unsafe fn load_bf16(from: *const bf16) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(read(from)))))
        }
        unsafe fn store(self, to: *mut f32) { write(to, self.0) }
        unsafe fn store_f16(self, to: *mut f16) {
            write(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
        unsafe fn load_first(from: *const f32, count: usize) -> Self {
            Self(_mm512_maskz_loadu_ps(first_lanes(count), from))
        }
        unsafe fn load_lanes(from: *const f32, mask: u32) -> Self {
            Self(_mm512_maskz_loadu_ps(mask as __mmask16, from))
        }
        unsafe fn store_first(self, to: *mut f32, count: usize) {
            _mm512_mask_storeu_ps(to, first_lanes(count), self.0)
        }

        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(_mm512_fmadd_ps(self.0, factor.0, addend.0))
        }
        fn at_least(self, floor: Self) -> Self { Self(_mm512_max_ps(floor.0, self.0)) }
        fn at_most(self, ceiling: Self) -> Self { Self(_mm512_min_ps(ceiling.0, self.0)) }
        fn maximum(self, other: Self) -> Self {
            Self(_mm512_mask_max_ps(self.0, _mm512_cmp_ps_mask::<_CMP_ORD_Q>(self.0, self.0), self.0, other.0))
        }
        fn minimum(self, other: Self) -> Self {
            Self(_mm512_mask_min_ps(self.0, _mm512_cmp_ps_mask::<_CMP_ORD_Q>(self.0, self.0), self.0, other.0))
        }
        fn abs(self) -> Self { Self(_mm512_abs_ps(self.0)) }
        fn with_sign_of(self, other: Self) -> Self {
            Self(_mm512_or_ps(self.0, _mm512_and_ps(other.0, _mm512_set1_ps(-0.0))))
        }
        fn scale(self, exponent: Self) -> Self { Self(_mm512_scalef_ps(self.0, exponent.0)) }
        fn pinned(self) -> Self { Self(pinned(self.0)) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn or(self, other: Self) -> Self { Self(_mm512_or_ps(self.0, other.0)) }
        fn xor(self, other: Self) -> Self { Self(_mm512_xor_ps(self.0, other.0)) }
        fn exp2_by(self, of_fraction: impl FnOnce(Self) -> Self) -> Self {
            // `reduce` gives `self - floor(self)`, and `scalef` multiplies by `2^floor(self)`.
            of_fraction(Self(_mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0))).scale(self)
        }

        fn equals(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0) }
        fn less_than(self, other: Self) -> __mmask16 {
            _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0)
        }
        fn select(mask: __mmask16, on_true: Self, on_false: Self) -> Self {
            Self(_mm512_mask_blend_ps(mask, on_false.0, on_true.0))
        }
        fn all(mask: __mmask16) -> bool { mask == !0 }

        fn look_up(self, table: &Table) -> Self {
            let (low, high) = (read(table.0.as_ptr()), read(table.0.as_ptr().wrapping_add(16)));
            Self(_mm512_permutex2var_ps(low, _mm512_castps_si512(self.0), high))
        }

        fn sum(self) -> f32 {
            let halves = _mm256_add_ps(_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps::<1>(self.0));
            super::avx2::Avx2(halves).sum()
        }

        fn exchange(self, distance: usize) -> Self {
            Self(match distance {
                1 => _mm512_permute_ps::<0xB1>(self.0),
                2 => _mm512_permute_ps::<0x4E>(self.0),
                4 => _mm512_shuffle_f32x4::<0xB1>(self.0, self.0),
                _ => _mm512_shuffle_f32x4::<0x4E>(self.0, self.0),
            })
        }

        fn evens(self, next: Self) -> Self {
            let lanes = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            Self(_mm512_permutex2var_ps(self.0, lanes, next.0))
        }

        fn transpose(rows: &mut [Self; MAX_LANES]) {
            // Transpose the 4×4 blocks within each 128-bit quarter, and then the 4×4 matrix of those blocks.
            let mut squares = [rows[0].0; 16];
            for group in 0..4 {
                let at = 4 * group;
                let low = _mm512_unpacklo_ps(rows[at].0, rows[at + 1].0);
                let high = _mm512_unpackhi_ps(rows[at].0, rows[at + 1].0);
                let next_low = _mm512_unpacklo_ps(rows[at + 2].0, rows[at + 3].0);
                let next_high = _mm512_unpackhi_ps(rows[at + 2].0, rows[at + 3].0);
                squares[at] = _mm512_shuffle_ps::<0x44>(low, next_low);
                squares[at + 1] = _mm512_shuffle_ps::<0xEE>(low, next_low);
                squares[at + 2] = _mm512_shuffle_ps::<0x44>(high, next_high);
                squares[at + 3] = _mm512_shuffle_ps::<0xEE>(high, next_high);
            }
            for at in 0..4 {
                let even = _mm512_shuffle_f32x4::<0x88>(squares[at], squares[at + 4]);
                let odd = _mm512_shuffle_f32x4::<0xDD>(squares[at], squares[at + 4]);
                let next_even = _mm512_shuffle_f32x4::<0x88>(squares[at + 8], squares[at + 12]);
                let next_odd = _mm512_shuffle_f32x4::<0xDD>(squares[at + 8], squares[at + 12]);
                rows[at].0 = _mm512_shuffle_f32x4::<0x88>(even, next_even);
                rows[at + 4].0 = _mm512_shuffle_f32x4::<0x88>(odd, next_odd);
                rows[at + 8].0 = _mm512_shuffle_f32x4::<0xDD>(even, next_even);
                rows[at + 12].0 = _mm512_shuffle_f32x4::<0xDD>(odd, next_odd);
            }
        }

        unsafe fn store_streaming(self, to: *mut f32) { _mm512_stream_ps(to, self.0) }
        fn finish_streaming() { _mm_sfence() }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

//! The [`Vector`] of eight lanes, for x86-64 with AVX2, FMA and F16C.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{MAX_LANES, Vector, arithmetic, intrinsics, read, write};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(pub(super) __m256);

arithmetic!(Avx2: _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);

intrinsics! {
    fn first_lanes(count: usize) -> __m256i {
        _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
    }
    fn power_of_two(exponent: __m256i) -> Avx2 {
        let biased = _mm256_add_epi32(exponent, _mm256_set1_epi32(127));
        Avx2(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(biased)))
    }
}

#[inline]
#[target_feature(enable = "avx")]
fn pinned(mut value: __m256) -> __m256 {
    // SAFETY: the assembly is only a comment, so it leaves the register and all other state as they are.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

impl Vector for Avx2 {
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    type Mask = __m256;

    #[inline(always)]
    fn enabled<R>(work: impl FnOnce() -> R) -> R {
        // SAFETY: `with_vector` names this type only for an `Isa` whose detection found AVX2, FMA and F16C.
        unsafe { crate::backend::cpu::isa::with_avx2(work) }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        unsafe fn load(from: *const f32) -> Self { Self(read(from)) }
        unsafe fn load_f16(from: *const f16) -> Self { Self(_mm256_cvtph_ps(read(from))) }
        unsafe fn load_bf16(from: *const bf16) -> Self {
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(read(from)))))
        }
        unsafe fn store(self, to: *mut f32) { write(to, self.0) }
        unsafe fn store_f16(self, to: *mut f16) {
            write(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
        unsafe fn load_first(from: *const f32, count: usize) -> Self {
            Self(_mm256_maskload_ps(from, first_lanes(count)))
        }
        unsafe fn load_lanes(from: *const f32, mask: u32) -> Self {
            let to_sign = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
            Self(_mm256_maskload_ps(from, _mm256_sllv_epi32(_mm256_set1_epi32(mask as i32), to_sign)))
        }
        unsafe fn store_first(self, to: *mut f32, count: usize) {
            // A masked store is microcoded on AMD's CPUs.
            if count == Self::LANES {
                self.store(to)
            } else {
                _mm256_maskstore_ps(to, first_lanes(count), self.0)
            }
        }

        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(_mm256_fmadd_ps(self.0, factor.0, addend.0))
        }
        fn at_least(self, floor: Self) -> Self { Self(_mm256_max_ps(floor.0, self.0)) }
        fn at_most(self, ceiling: Self) -> Self { Self(_mm256_min_ps(ceiling.0, self.0)) }
        fn maximum(self, other: Self) -> Self {
            Self(_mm256_or_ps(_mm256_max_ps(self.0, other.0), _mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0)))
        }
        fn minimum(self, other: Self) -> Self {
            Self(_mm256_or_ps(_mm256_min_ps(self.0, other.0), _mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0)))
        }
        fn abs(self) -> Self { Self(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0)) }
        fn with_sign_of(self, other: Self) -> Self {
            Self(_mm256_or_ps(self.0, _mm256_and_ps(other.0, _mm256_set1_ps(-0.0))))
        }
        fn scale(self, exponent: Self) -> Self {
            let whole = _mm256_cvtps_epi32(exponent.0);
            let half = _mm256_srai_epi32::<1>(whole);
            self * power_of_two(half) * power_of_two(_mm256_sub_epi32(whole, half))
        }
        fn pinned(self) -> Self { Self(pinned(self.0)) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn or(self, other: Self) -> Self { Self(_mm256_or_ps(self.0, other.0)) }
        fn xor(self, other: Self) -> Self { Self(_mm256_xor_ps(self.0, other.0)) }

        fn equals(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0) }
        fn less_than(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0) }
        fn all(mask: __m256) -> bool { _mm256_movemask_ps(mask) == 0xff }
        fn select(mask: __m256, on_true: Self, on_false: Self) -> Self {
            Self(_mm256_blendv_ps(on_false.0, on_true.0, mask))
        }

        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }

        fn exchange(self, distance: usize) -> Self {
            Self(match distance {
                1 => _mm256_permute_ps::<0xB1>(self.0),
                2 => _mm256_permute_ps::<0x4E>(self.0),
                _ => _mm256_permute2f128_ps::<1>(self.0, self.0),
            })
        }

        fn evens(self, next: Self) -> Self {
            let pairs = _mm256_castps_pd(_mm256_shuffle_ps::<0x88>(self.0, next.0));
            Self(_mm256_castpd_ps(_mm256_permute4x64_pd::<0xD8>(pairs)))
        }

        fn transpose(rows: &mut [Self; MAX_LANES]) {
            // Transpose the 4×4 blocks within each 128-bit half, and then swap the halves across the diagonal.
            let mut squares = [rows[0].0; 8];
            for group in 0..2 {
                let at = 4 * group;
                let low = _mm256_unpacklo_ps(rows[at].0, rows[at + 1].0);
                let high = _mm256_unpackhi_ps(rows[at].0, rows[at + 1].0);
                let next_low = _mm256_unpacklo_ps(rows[at + 2].0, rows[at + 3].0);
                let next_high = _mm256_unpackhi_ps(rows[at + 2].0, rows[at + 3].0);
                squares[at] = _mm256_shuffle_ps::<0x44>(low, next_low);
                squares[at + 1] = _mm256_shuffle_ps::<0xEE>(low, next_low);
                squares[at + 2] = _mm256_shuffle_ps::<0x44>(high, next_high);
                squares[at + 3] = _mm256_shuffle_ps::<0xEE>(high, next_high);
            }
            for at in 0..4 {
                rows[at].0 = _mm256_permute2f128_ps::<0x20>(squares[at], squares[at + 4]);
                rows[at + 4].0 = _mm256_permute2f128_ps::<0x31>(squares[at], squares[at + 4]);
            }
        }

        unsafe fn store_streaming(self, to: *mut f32) { _mm256_stream_ps(to, self.0) }
        fn finish_streaming() { _mm_sfence() }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

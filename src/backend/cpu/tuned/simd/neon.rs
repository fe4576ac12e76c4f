//! The [`Vector`] of four lanes, for AArch64 with NEON.

use std::arch::aarch64::*;

use half::{bf16, f16};

use super::{MAX_LANES, Vector, arithmetic, intrinsics, read, write};

#[derive(Clone, Copy)]
pub(crate) struct Neon(float32x4_t);

arithmetic!(Neon: vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

#[inline(never)]
#[target_feature(enable = "neon")]
fn call<R>(work: impl FnOnce() -> R) -> R {
    work()
}

intrinsics! {
    fn power_of_two(exponent: int32x4_t) -> Neon {
        Neon(vreinterpretq_f32_s32(vshlq_n_s32::<23>(vaddq_s32(exponent, vdupq_n_s32(127)))))
    }
}

impl Vector for Neon {
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 4;
    type Mask = uint32x4_t;

    #[inline(always)]
    fn enabled<R>(work: impl FnOnce() -> R) -> R {
        // SAFETY: `with_vector` names this type only for an `Isa` whose detection found NEON.
        unsafe { call(work) }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(vdupq_n_f32(value)) }
        unsafe fn load(from: *const f32) -> Self { Self(read(from)) }
        unsafe fn load_f16(from: *const f16) -> Self {
            let (halves, widened): (uint16x4_t, float32x4_t);
            halves = read(from);
            std::arch::asm!(
                "fcvtl {0:v}.4s, {1:v}.4h",
                lateout(vreg) widened,
                in(vreg) halves,
                options(pure, nomem, nostack),
            );
            Self(widened)
        }
        unsafe fn load_bf16(from: *const bf16) -> Self {
            Self(vreinterpretq_f32_u32(vshll_n_u16::<16>(read(from))))
        }
        unsafe fn store(self, to: *mut f32) { write(to, self.0) }
        unsafe fn store_f16(self, to: *mut f16) {
            let halves: uint16x4_t;
            std::arch::asm!(
                "fcvtn {0:v}.4h, {1:v}.4s",
                lateout(vreg) halves,
                in(vreg) self.0,
                options(pure, nomem, nostack),
            );
            write(to.cast(), halves)
        }

        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(vfmaq_f32(addend.0, self.0, factor.0))
        }
        fn at_least(self, floor: Self) -> Self { Self::select(self.less_than(floor), floor, self) }
        fn at_most(self, ceiling: Self) -> Self { Self::select(ceiling.less_than(self), ceiling, self) }
        fn maximum(self, other: Self) -> Self { Self(vmaxq_f32(self.0, other.0)) }
        fn minimum(self, other: Self) -> Self { Self(vminq_f32(self.0, other.0)) }
        fn abs(self) -> Self { Self(vabsq_f32(self.0)) }
        fn with_sign_of(self, other: Self) -> Self { Self(vbslq_f32(vdupq_n_u32(1 << 31), other.0, self.0)) }
        fn scale(self, exponent: Self) -> Self {
            let whole = vcvtq_s32_f32(exponent.0);
            let half = vshrq_n_s32::<1>(whole);
            self * power_of_two(half) * power_of_two(vsubq_s32(whole, half))
        }
        fn sqrt(self) -> Self { Self(vsqrtq_f32(self.0)) }
        fn or(self, other: Self) -> Self {
            Self(vreinterpretq_f32_u32(vorrq_u32(vreinterpretq_u32_f32(self.0), vreinterpretq_u32_f32(other.0))))
        }
        fn xor(self, other: Self) -> Self {
            Self(vreinterpretq_f32_u32(veorq_u32(vreinterpretq_u32_f32(self.0), vreinterpretq_u32_f32(other.0))))
        }

        fn equals(self, other: Self) -> uint32x4_t { vceqq_f32(self.0, other.0) }
        fn less_than(self, other: Self) -> uint32x4_t { vcltq_f32(self.0, other.0) }
        fn all(mask: uint32x4_t) -> bool { vminvq_u32(mask) != 0 }
        fn select(mask: uint32x4_t, on_true: Self, on_false: Self) -> Self {
            Self(vbslq_f32(mask, on_true.0, on_false.0))
        }

        fn sum(self) -> f32 { vaddvq_f32(self.0) }

        fn exchange(self, distance: usize) -> Self {
            Self(if distance == 1 { vrev64q_f32(self.0) } else { vextq_f32::<2>(self.0, self.0) })
        }

        fn evens(self, next: Self) -> Self { Self(vuzp1q_f32(self.0, next.0)) }

        fn transpose(rows: &mut [Self; MAX_LANES]) {
            let (low, high) = (vzip1q_f32(rows[0].0, rows[2].0), vzip2q_f32(rows[0].0, rows[2].0));
            let (next_low, next_high) = (vzip1q_f32(rows[1].0, rows[3].0), vzip2q_f32(rows[1].0, rows[3].0));
            rows[0].0 = vzip1q_f32(low, next_low);
            rows[1].0 = vzip2q_f32(low, next_low);
            rows[2].0 = vzip1q_f32(high, next_high);
            rows[3].0 = vzip2q_f32(high, next_high);
        }
    }
}

//! WGSL's `f16`, without CUDA's headers: its bits in a struct that turns into a `float` to compute, and back.

use super::unit::Unit;

const CONVERSIONS: &str = r#"#ifdef __CUDACC_RTC__
__device__ inline unsigned to_half(float a) { unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(a)); return h; }
__device__ inline float from_half(unsigned a) { float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"((unsigned short)a)); return f; }
#else
__device__ inline unsigned to_half(float a) {
    const unsigned sign = __float_as_uint(a) >> 16 & 0x8000u, size = __float_as_uint(a) & 0x7fffffffu;
    if (size >= 0x477ff000u) return sign | (a != a ? 0x7e00u : 0x7c00u);
    if (size < 0x38800000u) return sign | (__float_as_uint(fabsf(a) + 0.5f) & 0x7ffu);
    return sign | (size - 0x38000000u + 0xfffu + (size >> 13 & 1u)) >> 13;
}
__device__ inline float from_half(unsigned a) {
    const unsigned size = __float_as_uint(__uint_as_float((a & 0x7fffu) << 13) * 0x1p112f);
    return __uint_as_float((a & 0x8000u) << 16 | ((a & 0x7c00u) == 0x7c00u ? 0x7f800000u : 0u) | size);
}
#endif"#;

/// `__shared__` needs the trivial constructor, and a constant in device memory the `constexpr` one.
const TYPE: &str = "struct Bits {};
struct f16 {
    unsigned short bits;
    f16() = default;
    __device__ constexpr f16(Bits, unsigned a) : bits((unsigned short)a) {}
    __device__ f16(float a) : bits((unsigned short)to_half(a)) {}
    __device__ operator float() const { return from_half(bits); }
};";

/// The `f16` that has the low 16 bits of `word`.
pub(super) fn from_bits(word: &str) -> String {
    format!("f16(Bits{{}}, {word})")
}

/// Whether anything in memory may be an `f16`, so that layouts count in 16 bits.
pub(super) fn is_stored_in(module: &naga::Module) -> bool {
    module.types.iter().any(|(_, ty)| ty.inner.scalar() == Some(naga::Scalar::F16))
}

impl Unit<'_> {
    /// Defines `to_half` and `from_half`, between a `float` and the bits of an `f16`.
    pub fn define_half_conversions(&mut self) {
        self.define(CONVERSIONS);
    }

    pub fn define_half(&mut self) {
        self.define(CONVERSIONS);
        self.define(TYPE);
    }
}

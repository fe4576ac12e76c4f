// Conversions between a float and the bits of an f16, without CUDA's headers, for the tuned kernels and for translated
// shaders. `to_half` rounds to nearest even, and `from_half` reads only the low 16 bits of its argument.
#ifdef __CUDACC_RTC__
__device__ inline unsigned to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
__device__ inline float from_half(unsigned bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}
#else
// The mock driver compiles kernels as host C++, which has no PTX.
__device__ inline unsigned to_half(float value) {
    const unsigned bits = __float_as_uint(value), sign = bits >> 16 & 0x8000u, magnitude = bits & 0x7fffffffu;
    // A NaN, or 65520 and above, which round to infinity.
    if (magnitude >= 0x477ff000u) return sign | (magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u);
    // Below 2^-14 the result is subnormal. The last place of 0.5f is an f16 subnormal's, so adding it does the rounding.
    if (magnitude < 0x38800000u) return sign | (__float_as_uint(__uint_as_float(magnitude) + 0.5f) & 0x7ffu);
    // Change the exponent's bias from 127 to 15, and round off the 13 low bits.
    return sign | (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
}
__device__ inline float from_half(unsigned bits) {
    // Multiplying by 2^(127 - 15) changes the exponent's bias, and normalises a subnormal.
    const float magnitude = __uint_as_float((bits & 0x7fffu) << 13) * 0x1p112f;
    const unsigned not_finite = (bits & 0x7c00u) == 0x7c00u ? 0x7f800000u : 0u;
    return __uint_as_float(__float_as_uint(magnitude) | not_finite | (bits & 0x8000u) << 16);
}
#endif

// Each rounds two floats to nearest even, and packs them in a word. A NaN stays a NaN, of any sign and payload.
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
__device__ inline unsigned to_half_pair(float low, float high) {
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}
__device__ inline unsigned to_bfloat_pair(float low, float high) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}
#else
__device__ inline unsigned to_half_pair(float low, float high) { return to_half(low) | to_half(high) << 16; }
__device__ inline unsigned to_bfloat_pair(float low, float high) {
    const auto rounded = [](float value) {
        const unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
    };
    return rounded(low) | rounded(high) << 16;
}
#endif

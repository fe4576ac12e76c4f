// `float_ratio` of `shaders/scalar/division.wgsl`: a / b, rounded to nearest, for a from -1e30 to 1e30 and b from 1 to
// 1e30. If a is below 1e-30 in magnitude, b must be a power of two. A zero result may have either sign.
//
// The steps are those of CUDA's own division. That also tests for operands outside this range, and its branch keeps the
// compiler from interleaving the work for neighbouring elements.
__device__ inline float modest_ratio(float a, float b) {
#ifdef __CUDACC_RTC__
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
#else
    // The mock driver compiles kernels as host C++, which has no PTX.
    float inverse = 1.0f / b;
#endif
    inverse = fmaf(inverse, fmaf(-b, inverse, 1.0f), inverse);
    const float guess = a * inverse;
    return fmaf(inverse, fmaf(-b, guess, a), guess);
}

__device__ inline double modest_ratio(double a, double b) { return a / b; }

// What NVRTC predefines, put before every source. It is parsed once a compile, so it only
// declares: driver/intrinsics.h and the C library have the bodies.

#define __global__
#define __device__
#define __host__
#define __constant__ const
#define __forceinline__ inline
#define __restrict__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
// A module runs one block at a time, and the driver takes its zeroed data for shared memory.
#define __shared__ static

typedef unsigned long size_t;

struct uint3 { unsigned x, y, z; };
extern "C" const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

struct __align__(8) float2 { float x, y; };
struct __align__(16) float4 { float x, y, z, w; };
struct __align__(8) uint2 { unsigned x, y; };
struct __align__(16) uint4 { unsigned x, y, z, w; };
struct __align__(16) double2 { double x, y; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline double2 make_double2(double x, double y) { return {x, y}; }

template <class T> T __ldg(const T* address) { return *address; }

#define __float_as_uint(...) __builtin_bit_cast(unsigned, float(__VA_ARGS__))
#define __float_as_int(...) __builtin_bit_cast(int, float(__VA_ARGS__))
#define __uint_as_float(...) __builtin_bit_cast(float, unsigned(__VA_ARGS__))
#define __int_as_float(...) __builtin_bit_cast(float, int(__VA_ARGS__))
#define __double_as_longlong(...) __builtin_bit_cast(long long, double(__VA_ARGS__))
#define __longlong_as_double(...) __builtin_bit_cast(double, (long long)(__VA_ARGS__))

// An overload whose body is the driver's function of another name.
#define STANDIN_AS(name) __asm__("standin_" #name)

#define __syncthreads() standin_sync_block(__LINE__)
extern "C" void standin_sync_block(int line);
void __syncwarp(unsigned mask = ~0u) STANDIN_AS(sync_warp);
unsigned __ballot_sync(unsigned mask, int vote) STANDIN_AS(sync_ballot);
#define STANDIN_SHUFFLE(name, way)                                                      \
    int name(unsigned, int, int, int = 32) STANDIN_AS(sync_##way##_u32);                \
    unsigned name(unsigned, unsigned, int, int = 32) STANDIN_AS(sync_##way##_u32);      \
    float name(unsigned, float, int, int = 32) STANDIN_AS(sync_##way##_f32);            \
    double name(unsigned, double, int, int = 32) STANDIN_AS(sync_##way##_f64);
STANDIN_SHUFFLE(__shfl_sync, index)
STANDIN_SHUFFLE(__shfl_xor_sync, xor)
STANDIN_SHUFFLE(__shfl_up_sync, up)
STANDIN_SHUFFLE(__shfl_down_sync, down)
#define __threadfence() __asm__ volatile("" ::: "memory")
#define __threadfence_block() __threadfence()

#define STANDIN_ATOMIC(name)                   \
    int name(int*, int) STANDIN_AS(name##_i32); \
    unsigned name(unsigned*, unsigned) STANDIN_AS(name##_u32);
STANDIN_ATOMIC(atomicAdd) STANDIN_ATOMIC(atomicSub) STANDIN_ATOMIC(atomicExch)
STANDIN_ATOMIC(atomicAnd) STANDIN_ATOMIC(atomicOr) STANDIN_ATOMIC(atomicXor)
STANDIN_ATOMIC(atomicMin) STANDIN_ATOMIC(atomicMax)
float atomicAdd(float*, float) STANDIN_AS(atomicAdd_f32);
int atomicCAS(int*, int, int) STANDIN_AS(atomicCAS);
unsigned atomicCAS(unsigned*, unsigned, unsigned) STANDIN_AS(atomicCAS);

#define STANDIN_ORDER(T)                             \
    inline T min(T a, T b) { return b < a ? b : a; } \
    inline T max(T a, T b) { return a < b ? b : a; }
STANDIN_ORDER(int) STANDIN_ORDER(unsigned) STANDIN_ORDER(long long) STANDIN_ORDER(unsigned long long)

int __clz(int) STANDIN_AS(clz);
int __ffs(int) STANDIN_AS(ffs);
int __popc(unsigned) STANDIN_AS(popc);
unsigned __brev(unsigned) STANDIN_AS(brev);
unsigned __umulhi(unsigned, unsigned) STANDIN_AS(umulhi);
double __hiloint2double(int high, int low) STANDIN_AS(hiloint2double);
int __double2hiint(double) STANDIN_AS(double2hiint);
int __double2loint(double) STANDIN_AS(double2loint);
float rsqrtf(float) STANDIN_AS(rsqrtf);
float rsqrt(float) STANDIN_AS(rsqrtf);
double rsqrt(double) STANDIN_AS(rsqrt);
float __expf(float) __asm__("expf");
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dsub_rn(double a, double b) { return a - b; }

#define STANDIN_MATH(name, narrow, wide) \
    extern "C" float name##f narrow;     \
    extern "C" double name wide;         \
    float name narrow __asm__(#name "f");
#define STANDIN_1(name) STANDIN_MATH(name, (float), (double))
#define STANDIN_2(name) STANDIN_MATH(name, (float, float), (double, double))
STANDIN_1(sqrt) STANDIN_1(fabs) STANDIN_1(floor) STANDIN_1(ceil) STANDIN_1(trunc) STANDIN_1(rint)
STANDIN_1(round) STANDIN_1(exp) STANDIN_1(exp2) STANDIN_1(expm1) STANDIN_1(log) STANDIN_1(log2)
STANDIN_1(log1p) STANDIN_1(sin) STANDIN_1(cos) STANDIN_1(tan) STANDIN_1(asin) STANDIN_1(acos)
STANDIN_1(atan) STANDIN_1(sinh) STANDIN_1(cosh) STANDIN_1(tanh) STANDIN_1(asinh) STANDIN_1(acosh)
STANDIN_1(atanh) STANDIN_1(erf) STANDIN_1(erfc) STANDIN_1(nearbyint)
STANDIN_2(pow) STANDIN_2(atan2) STANDIN_2(fmod) STANDIN_2(fmin) STANDIN_2(fmax) STANDIN_2(copysign)
STANDIN_MATH(fma, (float, float, float), (double, double, double))
STANDIN_MATH(ldexp, (float, int), (double, int))
STANDIN_MATH(frexp, (float, int*), (double, int*))
STANDIN_MATH(modf, (float, float*), (double, double*))
float min(float, float) __asm__("fminf");
float max(float, float) __asm__("fmaxf");
double min(double, double) __asm__("fmin");
double max(double, double) __asm__("fmax");
extern "C" int abs(int);

// What the driver learns of a kernel; the layout is that of `Entry` in driver/loader.h.
struct standin_entry {
    void (*call)(void**);
    unsigned most_threads, count;
    int parameters[64];
};
template <class T> constexpr int standin_parameter = sizeof(T);
template <class T> constexpr int standin_parameter<T*> = -1;
template <int...> struct standin_indices;
template <auto kernel, class Type, class Indices> struct standin_caller;
template <auto kernel, class... A, int... I>
struct standin_caller<kernel, void(A...), standin_indices<I...>> {
    __attribute__((no_sanitize("undefined"))) static void call(void** values) { kernel(*(A*)values[I]...); }
};
template <auto kernel, class... A>
constexpr standin_entry standin_describe(void (*)(A...), unsigned most_threads = 1024, unsigned = 0) {
    using Caller = standin_caller<kernel, void(A...), standin_indices<__integer_pack(sizeof...(A))...>>;
    return {Caller::call, most_threads, sizeof...(A), {standin_parameter<A>...}};
}

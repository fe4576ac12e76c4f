// The types and functions that NVRTC predefines. The mock puts this before every source, so to keep compilation fast it
// holds mostly declarations: driver/intrinsics.h and the C library have the bodies.

#define __global__
#define __device__
#define __host__
#define __constant__ const
#define __forceinline__ inline
#define __restrict__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
// A module runs one block at a time, so a static can be shared memory. The driver treats all of .bss as that.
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
#define MOCK_AS(name) __asm__("mock_" #name)

#define __syncthreads() mock_sync_block(__LINE__)
extern "C" void mock_sync_block(int line);
void __syncwarp(unsigned mask = ~0u) MOCK_AS(sync_warp);
unsigned __ballot_sync(unsigned mask, int vote) MOCK_AS(sync_ballot);
#define MOCK_SHUFFLE(name, way)                                                      \
    int name(unsigned, int, int, int = 32) MOCK_AS(sync_##way##_u32);                \
    unsigned name(unsigned, unsigned, int, int = 32) MOCK_AS(sync_##way##_u32);      \
    float name(unsigned, float, int, int = 32) MOCK_AS(sync_##way##_f32);            \
    double name(unsigned, double, int, int = 32) MOCK_AS(sync_##way##_f64);
MOCK_SHUFFLE(__shfl_sync, index)
MOCK_SHUFFLE(__shfl_xor_sync, xor)
MOCK_SHUFFLE(__shfl_up_sync, up)
MOCK_SHUFFLE(__shfl_down_sync, down)
#define __threadfence() __asm__ volatile("" ::: "memory")
#define __threadfence_block() __threadfence()

// What kernels/mma.cuh calls in place of its PTX.
extern "C" {
void mock_sync_mma_f16(float* sums, const unsigned* a, unsigned b0, unsigned b1);
void mock_sync_mma_bf16(float* sums, const unsigned* a, unsigned b0, unsigned b1);
void mock_sync_mma_tf32(float* sums, const unsigned* a, unsigned b0, unsigned b1);
void mock_sync_load_matrices(unsigned* words, const void* row);
void mock_sync_load_matrices_transposed(unsigned* words, const void* row);
void mock_sync_copy_async(void* shared, const void* global, bool is_inside);
void mock_sync_commit_copies();
void mock_sync_wait_for_copies(unsigned pending);
void* mock_dynamic_shared();
}

#define MOCK_ATOMIC(name)                   \
    int name(int*, int) MOCK_AS(name##_i32); \
    unsigned name(unsigned*, unsigned) MOCK_AS(name##_u32);
MOCK_ATOMIC(atomicAdd) MOCK_ATOMIC(atomicSub) MOCK_ATOMIC(atomicExch)
MOCK_ATOMIC(atomicAnd) MOCK_ATOMIC(atomicOr) MOCK_ATOMIC(atomicXor)
MOCK_ATOMIC(atomicMin) MOCK_ATOMIC(atomicMax)
float atomicAdd(float*, float) MOCK_AS(atomicAdd_f32);
int atomicCAS(int*, int, int) MOCK_AS(atomicCAS);
unsigned atomicCAS(unsigned*, unsigned, unsigned) MOCK_AS(atomicCAS);

#define MOCK_ORDER(T)                             \
    inline T min(T a, T b) { return b < a ? b : a; } \
    inline T max(T a, T b) { return a < b ? b : a; }
MOCK_ORDER(int) MOCK_ORDER(unsigned) MOCK_ORDER(long long) MOCK_ORDER(unsigned long long)

int __clz(int) MOCK_AS(clz);
int __ffs(int) MOCK_AS(ffs);
int __popc(unsigned) MOCK_AS(popc);
unsigned __brev(unsigned) MOCK_AS(brev);
unsigned __umulhi(unsigned, unsigned) MOCK_AS(umulhi);
double __hiloint2double(int high, int low) MOCK_AS(hiloint2double);
int __double2hiint(double) MOCK_AS(double2hiint);
int __double2loint(double) MOCK_AS(double2loint);
float rsqrtf(float) MOCK_AS(rsqrtf);
float rsqrt(float) MOCK_AS(rsqrtf);
double rsqrt(double) MOCK_AS(rsqrt);
float __expf(float) __asm__("expf");
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dsub_rn(double a, double b) { return a - b; }

#define MOCK_MATH(name, narrow, wide) \
    extern "C" float name##f narrow;     \
    extern "C" double name wide;         \
    float name narrow __asm__(#name "f");
#define MOCK_1(name) MOCK_MATH(name, (float), (double))
#define MOCK_2(name) MOCK_MATH(name, (float, float), (double, double))
MOCK_1(sqrt) MOCK_1(fabs) MOCK_1(floor) MOCK_1(ceil) MOCK_1(trunc) MOCK_1(rint)
MOCK_1(round) MOCK_1(exp) MOCK_1(exp2) MOCK_1(expm1) MOCK_1(log) MOCK_1(log2)
MOCK_1(log1p) MOCK_1(sin) MOCK_1(cos) MOCK_1(tan) MOCK_1(asin) MOCK_1(acos)
MOCK_1(atan) MOCK_1(sinh) MOCK_1(cosh) MOCK_1(tanh) MOCK_1(asinh) MOCK_1(acosh)
MOCK_1(atanh) MOCK_1(erf) MOCK_1(erfc) MOCK_1(nearbyint)
MOCK_2(pow) MOCK_2(atan2) MOCK_2(fmod) MOCK_2(fmin) MOCK_2(fmax) MOCK_2(copysign)
MOCK_MATH(fma, (float, float, float), (double, double, double))
MOCK_MATH(ldexp, (float, int), (double, int))
MOCK_MATH(frexp, (float, int*), (double, int*))
MOCK_MATH(modf, (float, float*), (double, double*))
float min(float, float) __asm__("fminf");
float max(float, float) __asm__("fmaxf");
double min(double, double) __asm__("fmin");
double max(double, double) __asm__("fmax");
extern "C" int abs(int);

// What the driver learns of a kernel; the layout is that of `Entry` in driver/loader.h.
struct mock_entry {
    void (*call)(void**);
    unsigned max_threads, count;
    int parameters[64];
};
template <class T> constexpr int mock_parameter = sizeof(T);
template <class T> constexpr int mock_parameter<T*> = -1;
template <int...> struct mock_indices;
template <auto kernel, class Type, class Indices> struct mock_caller;
template <auto kernel, class... A, int... I>
struct mock_caller<kernel, void(A...), mock_indices<I...>> {
    __attribute__((no_sanitize("undefined"))) static void call(void** values) { kernel(*(A*)values[I]...); }
};
template <auto kernel, class... A>
constexpr mock_entry mock_describe(void (*)(A...), unsigned max_threads = 1024, unsigned = 0) {
    using Caller = mock_caller<kernel, void(A...), mock_indices<__integer_pack(sizeof...(A))...>>;
    return {Caller::call, max_threads, sizeof...(A), {mock_parameter<A>...}};
}

// A mock of libcublas: column-major GEMM, queued on the mock driver's streams.

#include <dlfcn.h>

#include <cmath>
#include <functional>

#include "common.h"

namespace {

enum Status { SUCCESS = 0, NOT_INITIALIZED = 1, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum Type { F32 = 0, F64 = 1, F16 = 2, BF16 = 14 };
enum Compute { C16F = 64, C32F = 68, C32F_PEDANTIC = 69, C64F = 70, C64F_PEDANTIC = 71, C32F_FAST_TF32 = 77 };
enum Math { TF32_TENSOR_OP_MATH = 3, DISALLOW_REDUCED_PRECISION_REDUCTION = 16 };

struct Handle {
    static constexpr uint64_t LIVE = 0x73616c627563;
    uint64_t state;
    int device, major;
    void* stream = nullptr;
    int math = 0;
    std::atomic<int> callers{0};
};

template <class Function> Function* from_driver(const char* name) {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    return reinterpret_cast<Function*>(driver ? dlsym(driver, name) : nullptr);
}

// Gets the current device from the mock driver, which also injects faults and requires a current context.
int current_device(const char* call, int* position, int* major) {
    static auto* query = from_driver<int(const char*, int*, int*)>("mock_current_device");
    current_call = call;
    if (!query) return NOT_INITIALIZED;
    int code = query(call, position, major);
    bool is_from_driver = code >= 700 && code < 800;
    return is_from_driver ? EXECUTION_FAILED : code;
}

// Validates a handle and counts its callers, for the duration of one call.
struct Use {
    Handle* handle;
    int status;

    Use(const char* call, Handle* handle) : handle(handle) {
        int device, major;
        status = current_device(call, &device, &major);
        REQUIRE(handle && handle->state == Handle::LIVE, "%p is not a live handle", handle);
        REQUIRE(status || device == handle->device,
                "the handle belongs to device %d, but the context of device %d is current", handle->device, device);
        handle->callers++;
    }
    ~Use() { handle->callers--; }
};

#define ENTER(call)          \
    Use use(#call, handle); \
    TRY(use.status)

size_t size_of(int type) { return type == F64 ? 8 : type == F32 ? 4 : 2; }

const char* name_of(int type) { return type == F64 ? "f64" : type == F32 ? "f32" : type == F16 ? "f16" : "bf16"; }

// Rounds to the nearest float whose last `dropped` bits are 0, ties to even.
float round_off_bits(float value, int dropped) {
    if (std::isnan(value)) return NAN;
    uint32_t bits = __builtin_bit_cast(uint32_t, value), unit = 1u << dropped;
    return __builtin_bit_cast(float, (bits + unit / 2 - 1 + (bits >> dropped & 1)) & -unit);
}

double load(const void* base, int type, int64_t index) {
    if (type == F64) return static_cast<const double*>(base)[index];
    if (type == F32) return static_cast<const float*>(base)[index];
    uint32_t bits = static_cast<const uint16_t*>(base)[index];
    if (type == BF16) return __builtin_bit_cast(float, bits << 16);
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                 : std::ldexp(exponent ? fraction + 1024 : fraction * 2, exponent - 25);
    return bits >> 15 ? -size : size;
}

uint16_t f16_bits(float value) {
    uint16_t sign = std::signbit(value) << 15;
    float size = std::fabs(value);
    if (!(size < 65520)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
    int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
    return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent))));
}

void store(void* base, int type, int64_t index, double value) {
    if (type == F64) static_cast<double*>(base)[index] = value;
    if (type == F32) static_cast<float*>(base)[index] = value;
    if (type == F16) static_cast<uint16_t*>(base)[index] = f16_bits(value);
    if (type == BF16) static_cast<uint16_t*>(base)[index] = __builtin_bit_cast(uint32_t, round_off_bits(value, 16)) >> 16;
}

double rounded_to(int type, double value) {
    uint16_t room[4];
    store(room, type, 0, value);
    return load(room, type, 0);
}

// A batch of matrices, with the rows and columns that they have after `op`.
struct Matrices {
    const char* name;
    const void* base;
    int type, op, rows, columns, leading;
    int64_t stride;

    int64_t index(int batch, int64_t row, int64_t column) const {
        return batch * stride + (op ? column + row * leading : row + column * leading);
    }

    const char* start() const { return static_cast<const char*>(base); }
    const char* end(int batches) const { return start() + (index(batches - 1, rows - 1, columns - 1) + 1) * size_of(type); }

    void check(int batches) const {
        static auto* require_memory = from_driver<void(const char*, size_t, const char*)>("mock_require_memory");
        REQUIRE(op >= 0 && op <= 2, "%d is not an operation on %s", op, name);
        int stored_rows = op ? columns : rows;
        REQUIRE(leading >= std::max(1, stored_rows), "the leading dimension of %s is %d, but it has %d rows", name,
                leading, stored_rows);
        if (rows == 0 || columns == 0 || batches == 0) return;
        REQUIRE(stride >= 0, "the stride of %s is negative", name);
        REQUIRE(reinterpret_cast<uintptr_t>(base) % size_of(type) == 0, "%s is not aligned to its type", name);
        require_memory(start(), end(batches) - start(), name);
    }
};

struct Gemm {
    Matrices a, b, c;
    int batches;
    double alpha = 0, beta = 0;
    bool is_tf32 = false, splits_in_halves = false;

    template <class T> T input(const Matrices& matrices, int batch, int row, int column) const {
        double value = load(matrices.base, matrices.type, matrices.index(batch, row, column));
        return is_tf32 ? round_off_bits(value, 13) : value;
    }

    template <class T> void add_products(std::vector<T>& sums, const std::vector<T>& left, int batch, int column,
                                         int from, int to) const {
        size_t m = sums.size();
        for (int i = from; i < to; i++) {
            T factor = input<T>(b, batch, i, column);
            for (size_t row = 0; row < m; row++) sums[row] += left[i * m + row] * factor;
        }
    }

    template <class T> void run() const {
        size_t m = c.rows;
        int k = a.columns;
        std::vector<T> left(m * k), sums;
        for (int batch = 0; batch < batches; batch++) {
            for (size_t i = 0; i < left.size(); i++) left[i] = input<T>(a, batch, i % m, i / m);
            for (int column = 0; column < c.columns; column++) {
                sums.assign(m, 0);
                add_products(sums, left, batch, column, 0, k / 2);
                for (T& sum : sums) sum = splits_in_halves ? rounded_to(c.type, sum) : sum;
                add_products(sums, left, batch, column, k / 2, k);
                for (size_t row = 0; row < m; row++) {
                    int64_t at = c.index(batch, row, column);
                    // C need not be valid when beta is 0.
                    T kept = beta == 0 ? 0 : T(beta) * T(load(c.base, c.type, at));
                    store(const_cast<void*>(c.base), c.type, at, T(alpha) * sums[row] + kept);
                }
            }
        }
    }

    void check() const {
        REQUIRE(c.rows >= 0 && c.columns >= 0 && a.columns >= 0 && batches >= 0, "a size is negative");
        for (auto* matrices : {&a, &b, &c}) matrices->check(batches);
        if (c.rows == 0 || c.columns == 0 || batches == 0) return;
        bool follow = c.stride > c.index(0, c.rows - 1, c.columns - 1);
        bool interleave = c.stride >= c.rows && c.index(batches - 1, c.rows, 0) <= c.leading;
        REQUIRE(batches == 1 || follow || interleave, "the matrices of C overlap");
        for (auto* matrices : {&a, &b}) {
            bool is_apart = matrices->end(batches) <= c.start() || c.end(batches) <= matrices->start();
            REQUIRE(a.columns == 0 || is_apart, "C overlaps %s", matrices->name);
        }
    }
};

bool is_supported(const Gemm& gemm, int compute, int major) {
    int in = gemm.a.type, out = gemm.c.type;
    if (gemm.b.type != in || (in == BF16 && major < 8)) return false;
    switch (compute) {
        case C16F: broken("the mock does not accumulate in f16");
        case C32F:
        case C32F_PEDANTIC: return (in == F32 || in == F16 || in == BF16) && (out == in || out == F32);
        case C32F_FAST_TF32: return in == F32 && out == F32;
        case C64F:
        case C64F_PEDANTIC: return in == F64 && out == F64;
        default: return false;
    }
}

int multiply(Handle& handle, Gemm gemm, const void* alpha, const void* beta, int compute, int algorithm) {
    static auto* enqueue = from_driver<void(void*, const std::function<void()>&)>("mock_enqueue");
    REQUIRE(alpha && beta, "alpha or beta is null");
    REQUIRE((algorithm >= -1 && algorithm <= 23) || (algorithm >= 99 && algorithm <= 115), "%d is no algorithm", algorithm);
    if (!is_supported(gemm, compute, handle.major)) return NOT_SUPPORTED;
    gemm.check();
    bool is_wide = gemm.c.type == F64;
    gemm.alpha = load(alpha, is_wide ? F64 : F32, 0);
    gemm.beta = load(beta, is_wide ? F64 : F32, 0);
    bool may_use_tf32 = compute == C32F_FAST_TF32 || (compute == C32F && (handle.math & 15) == TF32_TENSOR_OP_MATH);
    gemm.is_tf32 = may_use_tf32 && gemm.a.type == F32 && handle.major >= 8;
    // Unless the math mode forbids it, the real cuBLAS may use split-K with partial sums in the output's type.
    gemm.splits_in_halves = size_of(gemm.c.type) == 2 && compute == C32F && gemm.a.columns >= 256 &&
                            !(handle.math & DISALLOW_REDUCED_PRECISION_REDUCTION);
    record("device=%d type=%s output=%s compute=%s m=%d n=%d k=%d batches=%d", handle.device, name_of(gemm.a.type),
           name_of(gemm.c.type), is_wide ? "f64" : gemm.is_tf32 ? "tf32" : "f32", gemm.c.rows, gemm.c.columns,
           gemm.a.columns, gemm.batches);
    enqueue(handle.stream, [=] { is_wide ? gemm.run<double>() : gemm.run<float>(); });
    return SUCCESS;
}

void require_sole_caller(const Handle& handle) {
    REQUIRE(handle.callers == 1, "the handle is changed while another thread uses it");
}

}  // namespace

EXPORT int cublasCreate_v2(Handle** handle) {
    int device, major;
    TRY(current_device("cublasCreate", &device, &major));
    record("device=%d", device);
    *handle = new Handle{Handle::LIVE, device, major};
    return SUCCESS;
}

EXPORT int cublasDestroy_v2(Handle* handle) {
    ENTER(cublasDestroy);
    record("device=%d", handle->device);
    require_sole_caller(*handle);
    // The handle is kept, so that a later use is caught.
    handle->state = 0;
    return SUCCESS;
}

EXPORT int cublasSetStream_v2(Handle* handle, void* stream) {
    ENTER(cublasSetStream);
    require_sole_caller(*handle);
    handle->stream = stream;
    return SUCCESS;
}

EXPORT int cublasSetMathMode(Handle* handle, int mode) {
    ENTER(cublasSetMathMode);
    require_sole_caller(*handle);
    REQUIRE((mode & ~DISALLOW_REDUCED_PRECISION_REDUCTION & ~3) == 0, "%d is not a math mode", mode);
    handle->math = mode;
    return SUCCESS;
}

EXPORT int cublasGemmEx(Handle* handle, int op_a, int op_b, int m, int n, int k, const void* alpha, const void* a,
                        int type_a, int lda, const void* b, int type_b, int ldb, const void* beta, void* c, int type_c,
                        int ldc, int compute, int algorithm) {
    ENTER(cublasGemmEx);
    Gemm gemm{{"A", a, type_a, op_a, m, k, lda, 0}, {"B", b, type_b, op_b, k, n, ldb, 0}, {"C", c, type_c, 0, m, n, ldc, 0}, 1};
    return multiply(*handle, gemm, alpha, beta, compute, algorithm);
}

EXPORT int cublasGemmStridedBatchedEx(Handle* handle, int op_a, int op_b, int m, int n, int k, const void* alpha,
                                      const void* a, int type_a, int lda, long long stride_a, const void* b, int type_b,
                                      int ldb, long long stride_b, const void* beta, void* c, int type_c, int ldc,
                                      long long stride_c, int batches, int compute, int algorithm) {
    ENTER(cublasGemmStridedBatchedEx);
    Gemm gemm{{"A", a, type_a, op_a, m, k, lda, stride_a},
              {"B", b, type_b, op_b, k, n, ldb, stride_b},
              {"C", c, type_c, 0, m, n, ldc, stride_c},
              batches};
    return multiply(*handle, gemm, alpha, beta, compute, algorithm);
}

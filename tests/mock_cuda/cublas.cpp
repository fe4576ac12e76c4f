// A mock of libcublasLt: column-major GEMM with a bias and an addend, queued on the mock driver's streams.

#include <dlfcn.h>

#include <cmath>
#include <functional>
#include <map>

#include "common.h"

namespace {

enum Status { SUCCESS = 0, NOT_INITIALIZED = 1, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum Type { F32 = 0, F64 = 1, F16 = 2, BF16 = 14 };
enum Compute { C16F = 64, C32F = 68, C32F_PEDANTIC = 69, C64F = 70, C64F_PEDANTIC = 71, C32F_FAST_TF32 = 77 };
enum OperationAttribute { TRANSA = 3, TRANSB = 4, EPILOGUE = 7, BIAS_POINTER = 8 };
enum Epilogue { DEFAULT = 1, BIAS = 4 };
enum LayoutAttribute { BATCH_COUNT = 5, BATCH_STRIDE = 6 };
enum PreferenceAttribute { MAX_WORKSPACE = 1, REDUCTION_MASK = 3, ALIGNMENT_OF = 5 };
enum Reduction { INPLACE = 1, COMPUTE_TYPE = 2, OUTPUT_TYPE = 4 };

struct Handle {
    static constexpr uint64_t LIVE = 0x73616c627563;
    uint64_t state;
    int device, major;
    std::atomic<int> callers{0};
};

// A descriptor's attributes, with their sizes in bytes and their defaults. The mock knows only those that we set.
struct Attributes {
    struct Value {
        size_t bytes;
        int64_t number;
    };
    std::map<int, Value> values;

    int64_t operator[](int attribute) const { return values.at(attribute).number; }

    int set(int attribute, const void* value, size_t bytes) {
        REQUIRE(values.count(attribute), "the mock has no attribute %d", attribute);
        if (bytes != values[attribute].bytes) return INVALID_VALUE;
        values[attribute].number = bytes == 4 ? *static_cast<const int32_t*>(value) : *static_cast<const int64_t*>(value);
        return SUCCESS;
    }
};

struct Operation {
    int compute, scale;
    Attributes attributes{{{TRANSA, {4, 0}}, {TRANSB, {4, 0}}, {EPILOGUE, {4, DEFAULT}}, {BIAS_POINTER, {8, 0}}}};
};

struct Layout {
    int type, rows, columns, leading;
    Attributes attributes{{{BATCH_COUNT, {4, 1}}, {BATCH_STRIDE, {8, 0}}}};
};

struct Preference {
    Attributes attributes{{{MAX_WORKSPACE, {8, 0}},
                           {REDUCTION_MASK, {4, INPLACE | COMPUTE_TYPE | OUTPUT_TYPE}},
                           {ALIGNMENT_OF, {4, 256}},
                           {ALIGNMENT_OF + 1, {4, 256}},
                           {ALIGNMENT_OF + 2, {4, 256}},
                           {ALIGNMENT_OF + 3, {4, 256}}}};
};

// What the heuristic chose. It has the size of `cublasLtMatmulAlgo_t`.
struct Algorithm {
    // The alignments of A, B, C and D that it relies on.
    uint64_t alignments[4] = {1, 1, 1, 1};
    uint64_t workspace_bytes = 0, splits_in_halves = 0, unused[2] = {};
};

struct HeuristicResult {
    Algorithm algorithm;
    size_t workspace_bytes;
    int status;
    float waves;
    int reserved[4];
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

void require_memory(const void* start, size_t bytes, const char* name) {
    static auto* require = from_driver<void(const void*, size_t, const char*)>("mock_require_memory");
    require(start, bytes, name);
}

// A batch of matrices, with the rows and columns that they have after `op`.
struct Matrices {
    const char* name;
    const void* base;
    int type, op, rows, columns, leading;
    int64_t stride;

    Matrices(const char* name, const void* base, const Layout& layout, int op = 0)
        : name(name), base(base), type(layout.type), op(op), rows(op ? layout.columns : layout.rows),
          columns(op ? layout.rows : layout.columns), leading(layout.leading), stride(layout.attributes[BATCH_STRIDE]) {}

    int64_t index(int batch, int64_t row, int64_t column) const {
        return batch * stride + (op ? column + row * leading : row + column * leading);
    }

    const char* start() const { return static_cast<const char*>(base); }
    const char* end(int batches) const { return start() + (index(batches - 1, rows - 1, columns - 1) + 1) * size_of(type); }

    void check(int batches) const {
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
    // C is the result, which is D in cuBLASLt's terms.
    Matrices a, b, addend, c;
    int batches;
    const void* bias;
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

    // As on a real card, a half-precision product that is not aligned to 16 bytes is rounded before its epilogue.
    bool rounds_twice() const {
        uintptr_t bits = reinterpret_cast<uintptr_t>(bias) | 2 * (a.columns | c.rows);
        for (auto* matrices : {&a, &b, &addend, &c}) bits |= reinterpret_cast<uintptr_t>(matrices->base) | 2 * matrices->leading;
        return size_of(c.type) == 2 && bits % 16;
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
                    // The addend need not be valid when beta is 0.
                    T added = beta == 0 ? 0 : T(beta) * T(load(addend.base, addend.type, addend.index(batch, row, column)));
                    T product = rounds_twice() ? rounded_to(c.type, sums[row]) : sums[row];
                    T result = T(alpha) * product + added + (bias ? T(load(bias, c.type, row)) : 0);
                    store(const_cast<void*>(c.base), c.type, at, result);
                }
            }
        }
    }

    void check() const {
        REQUIRE(c.rows >= 0 && c.columns >= 0 && a.columns >= 0 && batches >= 0, "a size is negative");
        REQUIRE(a.rows == c.rows && a.columns == b.rows && b.columns == c.columns, "the sizes of A, B and D differ");
        REQUIRE(addend.rows == c.rows && addend.columns == c.columns, "the sizes of C and D differ");
        for (auto* matrices : {&a, &b, &addend, &c}) matrices->check(batches);
        if (bias) require_memory(bias, c.rows * size_of(c.type), "the bias");
        if (c.rows == 0 || c.columns == 0 || batches == 0) return;
        bool follow = c.stride > c.index(0, c.rows - 1, c.columns - 1);
        bool interleave = c.stride >= c.rows && c.index(batches - 1, c.rows, 0) <= c.leading;
        REQUIRE(batches == 1 || follow || interleave, "the matrices of D overlap");
        for (auto* matrices : {&a, &b}) {
            bool is_apart = matrices->end(batches) <= c.start() || c.end(batches) <= matrices->start();
            REQUIRE(a.columns == 0 || is_apart, "D overlaps %s", matrices->name);
        }
    }
};

bool is_supported(const Gemm& gemm, int compute, int major) {
    int in = gemm.a.type, out = gemm.c.type;
    if (gemm.b.type != in || gemm.addend.type != out || (in == BF16 && major < 8)) return false;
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

Gemm describe(const Operation& operation, const void* const (&bases)[4], const Layout* const (&layouts)[4]) {
    auto& attributes = operation.attributes;
    int batches = layouts[3]->attributes[BATCH_COUNT];
    for (auto* layout : layouts) REQUIRE(layout->attributes[BATCH_COUNT] == batches, "the batch counts differ");
    REQUIRE(operation.scale == (layouts[0]->type == F64 ? F64 : F32), "alpha and beta do not have the compute type");
    REQUIRE(attributes[EPILOGUE] == DEFAULT || attributes[EPILOGUE] == BIAS, "the mock has no activations");
    REQUIRE(attributes[EPILOGUE] == DEFAULT || attributes[BIAS_POINTER], "the bias is null");
    return {{"A", bases[0], *layouts[0], int(attributes[TRANSA])},
            {"B", bases[1], *layouts[1], int(attributes[TRANSB])},
            {"C", bases[2], *layouts[2]},
            {"D", bases[3], *layouts[3]},
            batches,
            attributes[EPILOGUE] == BIAS ? reinterpret_cast<const void*>(attributes[BIAS_POINTER]) : nullptr};
}

}  // namespace

EXPORT int cublasLtCreate(Handle** handle) {
    int device, major;
    TRY(current_device("cublasLtCreate", &device, &major));
    record("device=%d", device);
    *handle = new Handle{Handle::LIVE, device, major};
    return SUCCESS;
}

EXPORT int cublasLtDestroy(Handle* handle) {
    ENTER(cublasLtDestroy);
    record("device=%d", handle->device);
    REQUIRE(handle->callers == 1, "the handle is destroyed while another thread uses it");
    // The handle is kept, so that a later use is caught.
    handle->state = 0;
    return SUCCESS;
}

#define DESCRIPTOR(name, Type)                                                                      \
    EXPORT int name##SetAttribute(Type* descriptor, int attribute, const void* value, size_t bytes) { \
        current_call = #name "SetAttribute";                                                        \
        return descriptor->attributes.set(attribute, value, bytes);                                 \
    }                                                                                               \
    EXPORT int name##Destroy(Type* descriptor) {                                                    \
        delete descriptor;                                                                          \
        return SUCCESS;                                                                             \
    }

DESCRIPTOR(cublasLtMatmulDesc, Operation)
DESCRIPTOR(cublasLtMatrixLayout, Layout)
DESCRIPTOR(cublasLtMatmulPreference, Preference)

EXPORT int cublasLtMatmulDescCreate(Operation** operation, int compute, int scale) {
    *operation = new Operation{compute, scale};
    return SUCCESS;
}

EXPORT int cublasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t rows, uint64_t columns, int64_t leading) {
    *layout = new Layout{type, int(rows), int(columns), int(leading)};
    return SUCCESS;
}

EXPORT int cublasLtMatmulPreferenceCreate(Preference** preference) {
    *preference = new Preference;
    return SUCCESS;
}

// The algorithm takes all that the preference allows: it relies on each alignment, and a long inner axis gets split-K,
// whose partial sums are in the result's type unless the reduction mask forbids that, and otherwise in a workspace.
EXPORT int cublasLtMatmulAlgoGetHeuristic(Handle* handle, Operation* operation, Layout* a, Layout* b, Layout* c, Layout* d,
                                          Preference* preference, int wanted, HeuristicResult* results, int* count) {
    ENTER(cublasLtMatmulAlgoGetHeuristic);
    REQUIRE(wanted > 0, "no algorithm is asked for");
    Gemm gemm = describe(*operation, {}, {a, b, c, d});
    *count = 0;
    if (!is_supported(gemm, operation->compute, handle->major)) return NOT_SUPPORTED;
    record("device=%d", handle->device);
    Algorithm algorithm;
    auto& allowed = preference->attributes;
    for (int i = 0; i < 4; i++) algorithm.alignments[i] = allowed[ALIGNMENT_OF + i];
    if (gemm.a.columns >= 256) {
        algorithm.splits_in_halves = size_of(gemm.c.type) == 2 && allowed[REDUCTION_MASK] & (INPLACE | OUTPUT_TYPE);
        algorithm.workspace_bytes = std::min<int64_t>(allowed[MAX_WORKSPACE], 1000);
    }
    results[(*count)++] = {algorithm, algorithm.workspace_bytes};
    return SUCCESS;
}

EXPORT int cublasLtMatmul(Handle* handle, Operation* operation, const void* alpha, const void* a, Layout* a_layout,
                          const void* b, Layout* b_layout, const void* beta, const void* c, Layout* c_layout, void* d,
                          Layout* d_layout, const Algorithm* chosen, void* workspace, size_t workspace_bytes, void* stream) {
    static auto* enqueue = from_driver<void(void*, const std::function<void()>&)>("mock_enqueue");
    ENTER(cublasLtMatmul);
    REQUIRE(alpha && beta, "alpha or beta is null");
    Gemm gemm = describe(*operation, {a, b, c, d}, {a_layout, b_layout, c_layout, d_layout});
    if (!is_supported(gemm, operation->compute, handle->major)) return NOT_SUPPORTED;
    gemm.check();

    Algorithm algorithm = chosen ? *chosen : Algorithm{};
    auto is_aligned = [](const void* address, uint64_t bytes) { return reinterpret_cast<uintptr_t>(address) % bytes == 0; };
    const void* bases[] = {a, b, c, d};
    for (int i = 0; i < 4; i++) REQUIRE(is_aligned(bases[i], algorithm.alignments[i]), "%c is misaligned", "ABCD"[i]);
    REQUIRE(is_aligned(gemm.bias, algorithm.alignments[3]), "the bias is misaligned");
    REQUIRE(workspace_bytes >= algorithm.workspace_bytes, "the workspace is too small for the algorithm");
    if (workspace_bytes) require_memory(workspace, workspace_bytes, "the workspace");

    bool is_wide = gemm.c.type == F64;
    gemm.alpha = load(alpha, operation->scale, 0);
    gemm.beta = load(beta, operation->scale, 0);
    gemm.is_tf32 = operation->compute == C32F_FAST_TF32 && handle->major >= 8;
    gemm.splits_in_halves = algorithm.splits_in_halves;
    const char* epilogues[] = {"none", "bias", "residual", "bias+residual"};
    record("device=%d type=%s output=%s compute=%s m=%d n=%d k=%d batches=%d epilogue=%s", handle->device,
           name_of(gemm.a.type), name_of(gemm.c.type), is_wide ? "f64" : gemm.is_tf32 ? "tf32" : "f32", gemm.c.rows,
           gemm.c.columns, gemm.a.columns, gemm.batches, epilogues[bool(gemm.bias) + 2 * (gemm.beta != 0)]);
    enqueue(stream, [=] {
        if (workspace_bytes) memset(workspace, 0xff, workspace_bytes);
        is_wide ? gemm.run<double>() : gemm.run<float>();
    });
    return SUCCESS;
}

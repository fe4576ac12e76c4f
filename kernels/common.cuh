// What every tuned kernel shares: element types, wide loads and stores, and addressing.
//
// The library puts `#define` lines, this file and the kernel's other headers before a kernel's file. Positions count
// elements, and a negative step wraps around. Contraction is off, so every fused multiply-add is written out.

#define INLINE __device__ __forceinline__

constexpr unsigned WARP = 32, ALL_LANES = 0xffffffffu;

INLINE float infinity() { return __uint_as_float(0x7f800000u); }

// How many of `size` items lie at or after `start`.
INLINE unsigned remaining(unsigned size, unsigned start) { return size - min(start, size); }

struct F32 {
    unsigned bits;
    static INLINE float decode(unsigned bits) { return __uint_as_float(bits); }
    static INLINE unsigned encode(float value) { return __float_as_uint(value); }
};

struct F16 {
    unsigned short bits;
#ifdef __CUDACC_RTC__
    static INLINE float decode(unsigned bits) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
        return value;
    }
    static INLINE unsigned encode(float value) {
        unsigned short bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
    }
#else
    static INLINE float decode(unsigned bits) {
        const float size = __uint_as_float((bits & 0x7fffu) << 13) * 0x1p112f;
        const unsigned special = (bits & 0x7c00u) == 0x7c00u ? 0x7f800000u : 0u;
        return __uint_as_float(__float_as_uint(size) | special | (bits & 0x8000u) << 16);
    }
    static INLINE unsigned encode(float value) {
        const unsigned bits = __float_as_uint(value), sign = bits >> 16 & 0x8000u, size = bits & 0x7fffffffu;
        if (size >= 0x477ff000u) return sign | (size > 0x7f800000u ? 0x7e00u : 0x7c00u);
        // Adding a half leaves a subnormal's rounded digits at the end of the sum.
        if (size < 0x38800000u) return sign | (__float_as_uint(__uint_as_float(size) + 0.5f) & 0x7ffu);
        return sign | (size - 0x38000000u + 0xfffu + (size >> 13 & 1u)) >> 13;
    }
#endif
};

struct BF16 {
    unsigned short bits;
    static INLINE float decode(unsigned bits) { return __uint_as_float(bits << 16); }
    static INLINE unsigned encode(float value) {
        const unsigned bits = __float_as_uint(value);
        return value != value ? bits >> 16 | 0x40u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
    }
};

// The elements in 128 bits.
template <class T> constexpr int WIDE = 16 / sizeof(T);

// N elements as they lie in memory. They are decoded when used, so that nothing waits for the load before then.
template <class T, int N> struct Pack {
    static constexpr int PER_WORD = 4 / sizeof(T), WORDS = N / PER_WORD;
    unsigned words[WORDS];

    INLINE float operator[](int k) const { return T::decode(words[k / PER_WORD] >> (k % PER_WORD * 16)); }
    INLINE void insert(int k, unsigned bits) { words[k / PER_WORD] |= bits << (k % PER_WORD * 16); }
};

// `count` elements that are `step` apart, and zeros for the rest of N.
// `aligned` promises a step of 1, and a position that is a multiple of N or of WIDE<T>.
template <int N, class T>
INLINE Pack<T, N> load(const T* data, unsigned at, unsigned step, unsigned count, bool aligned) {
    Pack<T, N> pack = {};
    if (aligned && count >= N) {
        if constexpr (Pack<T, N>::WORDS == 2) {
            const uint2 two = *(const uint2*)(data + at);
            pack = {{two.x, two.y}};
        } else {
#pragma unroll
            for (int k = 0; k < Pack<T, N>::WORDS; k += 4) {
                const uint4 four = ((const uint4*)(data + at))[k / 4];
                pack.words[k] = four.x, pack.words[k + 1] = four.y, pack.words[k + 2] = four.z, pack.words[k + 3] = four.w;
            }
        }
    } else {
#pragma unroll
        for (int k = 0; k < N; k++) {
            if (k < count) pack.insert(k, data[at + k * step].bits);
        }
    }
    return pack;
}

// The first `count` of N values, rounded, to adjacent elements.
template <int N, class T> INLINE void store(T* data, unsigned at, unsigned count, const float (&values)[N]) {
    if (count >= N && at % (N < WIDE<T> ? N : WIDE<T>) == 0) {
        Pack<T, N> pack = {};
#pragma unroll
        for (int k = 0; k < N; k++) pack.insert(k, T::encode(values[k]));
        if constexpr (Pack<T, N>::WORDS == 2) {
            *(uint2*)(data + at) = make_uint2(pack.words[0], pack.words[1]);
        } else {
#pragma unroll
            for (int k = 0; k < Pack<T, N>::WORDS; k += 4) {
                ((uint4*)(data + at))[k / 4] = make_uint4(pack.words[k], pack.words[k + 1], pack.words[k + 2], pack.words[k + 3]);
            }
        }
    } else {
#pragma unroll
        for (int k = 0; k < N; k++) {
            if (k < count) data[at + k].bits = T::encode(values[k]);
        }
    }
}

// For operands that are touched too seldom to be worth a specialisation.
enum Type : unsigned { ABSENT, TYPE_F32, TYPE_F16, TYPE_BF16 };

INLINE float load_any(const void* data, Type type, unsigned at) {
    if (type == TYPE_F32) return F32::decode(((const F32*)data)[at].bits);
    const unsigned bits = ((const F16*)data)[at].bits;
    return type == TYPE_F16 ? F16::decode(bits) : BF16::decode(bits);
}

template <int N> INLINE void store_any(void* data, Type type, unsigned at, unsigned count, const float (&values)[N]) {
    if (type == TYPE_F32) store((F32*)data, at, count, values);
    else if (type == TYPE_F16) store((F16*)data, at, count, values);
    else store((BF16*)data, at, count, values);
}

// Up to four views of one shape, outermost axis first.
struct Walk {
    unsigned origin[4], rank;
    struct { unsigned size, steps[4]; } axes[8];
};

// Where a row-major position lies in each view.
INLINE uint4 locate(const Walk& walk, unsigned position) {
    uint4 at = make_uint4(walk.origin[0], walk.origin[1], walk.origin[2], walk.origin[3]);
#pragma unroll 1
    for (unsigned axis = walk.rank; axis-- > 0;) {
        const unsigned outer = axis > 0 ? position / walk.axes[axis].size : 0;
        const unsigned index = position - outer * walk.axes[axis].size;
        at.x += index * walk.axes[axis].steps[0], at.y += index * walk.axes[axis].steps[1];
        at.z += index * walk.axes[axis].steps[2], at.w += index * walk.axes[axis].steps[3];
        position = outer;
    }
    return at;
}

// A matrix as `count` lines of `len` elements. Loads run along a line or across lines, as it lies in memory.
struct Lines {
    unsigned count, len, line_step, inner_step, along_inner, aligned;
};

// N elements of a line, with zeros outside the matrix.
template <int N, class T>
INLINE Pack<T, N> load_along(const T* data, const Lines& lines, unsigned start, unsigned line, unsigned inner) {
    const unsigned count = line < lines.count ? remaining(lines.len, inner) : 0;
    const unsigned at = start + line * lines.line_step + inner * lines.inner_step;
    return load<N>(data, at, lines.inner_step, count, lines.aligned && lines.along_inner);
}

// One element of each of N lines, with zeros outside the matrix.
template <int N, class T>
INLINE Pack<T, N> load_across(const T* data, const Lines& lines, unsigned start, unsigned line, unsigned inner) {
    const unsigned count = inner < lines.len ? remaining(lines.count, line) : 0;
    const unsigned at = start + line * lines.line_step + inner * lines.inner_step;
    return load<N>(data, at, lines.line_step, count, lines.aligned && !lines.along_inner);
}

// The sum over each aligned run of LANES lanes, in all of them.
template <int LANES> INLINE float lanes_sum(float value) {
#pragma unroll
    for (int reach = LANES / 2; reach > 0; reach /= 2) value += __shfl_xor_sync(ALL_LANES, value, reach);
    return value;
}

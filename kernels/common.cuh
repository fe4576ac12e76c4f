// What every tuned kernel shares: element types, vector loads and stores, and addressing.
//
// The host (`src/backend/cuda/tuned/source.rs`) puts `#define` lines, `half.cuh`, this file and one more header before
// each kernel's file. It always defines the element types A and B, and THREADS, the size of a block. A kernel's first
// parameter, `first_block`, is added to `blockIdx.x`, so that a grid can be cut into several launches.
//
// Positions and strides count elements. They are unsigned, and a negative stride works by wrapping around. The
// compiler's contraction is off, so every fused multiply-add is written out as `fmaf`.

#define INLINE __device__ __forceinline__

constexpr unsigned WARP = 32, ALL_LANES = 0xffffffffu;

INLINE float infinity() { return __uint_as_float(0x7f800000u); }

// How many of `size` items lie at or after `start`.
INLINE unsigned remaining(unsigned size, unsigned start) { return size - min(start, size); }

// A divisor, with the multiplier and shift that divide any number below 2^31 by it (Granlund and Montgomery, 1994).
struct Divisor {
    unsigned value, multiplier, shift;

    // Replaces `number` with the quotient, and returns the remainder.
    INLINE unsigned take(unsigned& number) const {
        const unsigned whole = number;
        number = (__umulhi(whole, multiplier) + whole) >> shift;
        return whole - number * value;
    }
};

// An element type is its bits in memory, and their conversions to and from float.
struct F32 {
    unsigned bits;
    static INLINE float decode(unsigned bits) { return __uint_as_float(bits); }
    static INLINE unsigned encode(float value) { return __float_as_uint(value); }
};

struct F16 {
    unsigned short bits;
    static INLINE float decode(unsigned bits) { return from_half(bits); }
    static INLINE unsigned encode(float value) { return to_half(value); }
    static INLINE unsigned encode_pair(float low, float high) { return to_half_pair(low, high); }
};

struct BF16 {
    unsigned short bits;
    static INLINE float decode(unsigned bits) { return __uint_as_float(bits << 16); }
    static INLINE unsigned encode(float value) {
        // Round to nearest even. A NaN gets its quiet bit set, so that truncation cannot turn it into an infinity.
        const unsigned bits = __float_as_uint(value);
        return value != value ? bits >> 16 | 0x40u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
    }
    static INLINE unsigned encode_pair(float low, float high) { return to_bfloat_pair(low, high); }
};

// The number of elements in a 128-bit load.
template <class T> constexpr int WIDE = 16 / sizeof(T);

// N elements, still encoded. They are decoded when they are used, so the thread does not wait for the load until then.
template <class T, int N> struct Pack {
    static constexpr int PER_WORD = 4 / sizeof(T), WORDS = N / PER_WORD;
    unsigned words[WORDS];

    INLINE float operator[](int k) const { return T::decode(words[k / PER_WORD] >> (k % PER_WORD * 16)); }
    INLINE void insert(int k, unsigned bits) { words[k / PER_WORD] |= bits << (k % PER_WORD * 16); }
};

// Loads up to `count` elements that are `stride` apart, and fills the rest of the pack with zeros. `aligned` promises a
// stride of 1, and a position that is a multiple of N or of WIDE<T>, which allows vector loads.
template <int N, class T>
INLINE Pack<T, N> load(const T* data, unsigned at, unsigned stride, unsigned count, bool aligned) {
    Pack<T, N> pack = {};
    if (aligned && count >= N) {
        if constexpr (Pack<T, N>::WORDS == 2) {
            const uint2 two = *(const uint2*)(data + at);
            pack = {{two.x, two.y}};
        } else {
#pragma unroll
            for (int k = 0; k < Pack<T, N>::WORDS; k += 4) {
                const uint4 vec4 = ((const uint4*)(data + at))[k / 4];
                pack.words[k] = vec4.x, pack.words[k + 1] = vec4.y, pack.words[k + 2] = vec4.z, pack.words[k + 3] = vec4.w;
            }
        }
    } else {
#pragma unroll
        for (int k = 0; k < N; k++) {
            if (k < count) pack.insert(k, data[at + k * stride].bits);
        }
    }
    return pack;
}

// Starts to bring the memory at `address` into the L2 cache. The mock driver has no PTX, and no cache.
INLINE void prefetch(const void* address) {
#ifdef __CUDACC_RTC__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Rounds the first `count` of N values, and stores them to adjacent elements.
template <int N, class T> INLINE void store(T* data, unsigned at, unsigned count, const float (&values)[N]) {
    if (count >= N && at % (N < WIDE<T> ? N : WIDE<T>) == 0) {
        Pack<T, N> pack = {};
#pragma unroll
        for (int k = 0; k < Pack<T, N>::WORDS; k++) {
            if constexpr (sizeof(T) == 2) pack.words[k] = T::encode_pair(values[2 * k], values[2 * k + 1]);
            else pack.words[k] = T::encode(values[k]);
        }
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

// An element type that is chosen at run time, for operands that are accessed too seldom to be worth a specialisation.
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

// The layouts of up to four views of one shape, outermost axis first. It mirrors `Walk` in `src/layout`.
struct Walk {
    unsigned origin[4], rank;
    struct { unsigned size, strides[4]; } axes[8];
};

// The position in each view's buffer of the element with this row-major index.
INLINE uint4 locate(const Walk& walk, unsigned position) {
    uint4 at = make_uint4(walk.origin[0], walk.origin[1], walk.origin[2], walk.origin[3]);
#pragma unroll 1
    for (unsigned axis = walk.rank; axis-- > 0;) {
        const unsigned outer = axis > 0 ? position / walk.axes[axis].size : 0;
        const unsigned index = position - outer * walk.axes[axis].size;
        at.x += index * walk.axes[axis].strides[0], at.y += index * walk.axes[axis].strides[1];
        at.z += index * walk.axes[axis].strides[2], at.w += index * walk.axes[axis].strides[3];
        position = outer;
    }
    return at;
}

// A matrix as `count` lines of `len` elements. Vector loads run along a line if `along_inner` is set and across lines
// otherwise, and are allowed only if `aligned` is set.
struct Lines {
    unsigned count, len, line_stride, inner_stride, along_inner, aligned;
};

// N elements of a line, with zeros outside the matrix.
template <int N, class T>
INLINE Pack<T, N> load_along(const T* data, const Lines& lines, unsigned start, unsigned line, unsigned inner) {
    const unsigned count = line < lines.count ? remaining(lines.len, inner) : 0;
    const unsigned at = start + line * lines.line_stride + inner * lines.inner_stride;
    return load<N>(data, at, lines.inner_stride, count, lines.aligned && lines.along_inner);
}

// One element of each of N lines, with zeros outside the matrix.
template <int N, class T>
INLINE Pack<T, N> load_across(const T* data, const Lines& lines, unsigned start, unsigned line, unsigned inner) {
    const unsigned count = inner < lines.len ? remaining(lines.count, line) : 0;
    const unsigned at = start + line * lines.line_stride + inner * lines.inner_stride;
    return load<N>(data, at, lines.line_stride, count, lines.aligned && !lines.along_inner);
}

// Sums over each aligned group of LANES lanes with a butterfly of shuffles, so every lane of the group gets the sum.
template <int LANES> INLINE float lanes_sum(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// WGSL's cooperative matrices. A warp holds one in the layout that `mma.sync` uses, whatever its type.
//
// Call a row of a matrix a line, or a column if it is the right factor. With `group = lane / 4` and `member = lane % 4`,
// a lane's elements come in pairs, and pair `p` is in line `group + p % 2 * 8`, at `2 * member + p / 2 * 8` and the next
// position. A matrix of side 8 has only the first pair.
//
// Expects: `mma.cuh`. Products of f16 use the matrix units, unless WITHOUT_MATRIX_UNITS is defined.

template <class T> struct __align__(2 * sizeof(T)) ElementPair { T at[2]; };

template <class T, int SIDE, bool IS_RIGHT> struct Fragments {
    typedef T Element;
    static constexpr int PAIRS = SIDE * SIDE / 64;
    ElementPair<T> pairs[PAIRS];
};

// Where a matrix starts in an array of `count` items, and the items between its rows, or between its columns.
template <class Item> struct MatrixPlace {
    Item* items;
    unsigned count, first, stride;
    bool is_row_major;
};

// Calls `visit(pair, address, step)` for each of the lane's pairs, whose two elements are `step` apart in memory. It
// does nothing unless the whole matrix is inside the array.
template <class T, int SIDE, bool IS_RIGHT, class Item, class Visit>
INLINE void each_pair(Fragments<T, SIDE, IS_RIGHT>& matrix, MatrixPlace<Item> place, Visit visit) {
    constexpr unsigned ITEM_LEN = sizeof(Item) / sizeof(T);
    if (place.first + (SIDE - 1ull) * place.stride + SIDE / ITEM_LEN > place.count) return;
    const unsigned long long stride = 1ull * place.stride * ITEM_LEN;
    const bool is_along_lines = place.is_row_major != IS_RIGHT;
#pragma unroll
    for (int p = 0; p < SIDE * SIDE / 64; p++) {
        const unsigned line = threadIdx.x % WARP / 4 + p % 2 * 8, position = threadIdx.x % 4 * 2 + p / 2 * 8;
        const unsigned long long offset = is_along_lines ? line * stride + position : position * stride + line;
        visit(matrix.pairs[p], (T*)(place.items + place.first) + offset, is_along_lines ? 1 : stride);
    }
}

// Whether a pair can move with one instruction.
template <class T> INLINE bool is_whole_pair(const T* address, unsigned long long step) {
    return step == 1 && (unsigned long long)address % sizeof(ElementPair<T>) == 0;
}

template <class M, class Item> INLINE M load_fragments(MatrixPlace<Item> place) {
    typedef typename M::Element T;
    M matrix = {};
    each_pair(matrix, place, [](ElementPair<T>& pair, const T* address, unsigned long long step) {
        if (is_whole_pair(address, step)) pair = *(const ElementPair<T>*)address;
        else pair = {{address[0], address[step]}};
    });
    return matrix;
}

template <class M, class Item> INLINE void store_fragments(M matrix, MatrixPlace<Item> place) {
    typedef typename M::Element T;
    each_pair(matrix, place, [](const ElementPair<T>& pair, T* address, unsigned long long step) {
        if (is_whole_pair(address, step)) *(ElementPair<T>*)address = pair;
        else address[0] = pair.at[0], address[step] = pair.at[1];
    });
}

// A matrix whose every element is `value`.
template <class M> INLINE M splat_fragments(typename M::Element value) {
    M matrix;
#pragma unroll
    for (int p = 0; p < M::PAIRS; p++) matrix.pairs[p] = {{value, value}};
    return matrix;
}

template <class M, class Op> INLINE M map_fragments(M a, M b, Op op) {
#pragma unroll
    for (int k = 0; k < 2 * M::PAIRS; k++) a.pairs[k / 2].at[k % 2] = op(a.pairs[k / 2].at[k % 2], b.pairs[k / 2].at[k % 2]);
    return a;
}

// sums += a * b in plain arithmetic. For each step along the depth, a lane fetches the factors of its own sums.
template <class T, int SIDE>
INLINE void accumulate(float (&sums)[SIDE / 8][4], Fragments<T, SIDE, false> a, Fragments<T, SIDE, true> b) {
    const unsigned group = threadIdx.x % WARP / 4, member = threadIdx.x % 4;
#pragma unroll
    for (int k = 0; k < SIDE; k++) {
        float left[SIDE / 8];
#pragma unroll
        for (int i = 0; i < SIDE / 8; i++) {
            left[i] = __shfl_sync(ALL_LANES, float(a.pairs[k / 8 * 2 + i].at[k % 2]), int(group * 4 + k % 8 / 2));
        }
#pragma unroll
        for (int j = 0; j < SIDE / 4; j++) {
            const unsigned owner = (2 * member + j % 2) * 4 + k % 8 / 2;
            const float right = __shfl_sync(ALL_LANES, float(b.pairs[k / 8 * 2 + j / 2].at[k % 2]), int(owner));
#pragma unroll
            for (int i = 0; i < SIDE / 8; i++) sums[j / 2][2 * i + j % 2] = fmaf(left[i], right, sums[j / 2][2 * i + j % 2]);
        }
    }
}

#ifndef WITHOUT_MATRIX_UNITS
// The same on the matrix units, 8 columns at a time. A matrix of side 8 is padded with zeros.
template <int SIDE> INLINE void accumulate(float (&sums)[SIDE / 8][4], Fragments<f16, SIDE, false> a, Fragments<f16, SIDE, true> b) {
    unsigned left[4] = {}, right[4] = {};
#pragma unroll
    for (int p = 0; p < SIDE * SIDE / 64; p++) {
        left[p] = a.pairs[p].at[0].bits | unsigned(a.pairs[p].at[1].bits) << 16;
        right[p] = b.pairs[p].at[0].bits | unsigned(b.pairs[p].at[1].bits) << 16;
    }
#pragma unroll
    for (int j = 0; j < SIDE / 8; j++) mma<F16>(sums[j], left, right[j], right[j + 2]);
}
#endif

// a * b + c, summed in f32. All of the warp's lanes must call it together.
template <class T, class Sum, int SIDE>
INLINE Fragments<Sum, SIDE, false> multiply_fragments(Fragments<T, SIDE, false> a, Fragments<T, SIDE, true> b, Fragments<Sum, SIDE, false> c) {
    float sums[SIDE / 8][4] = {};
#pragma unroll
    for (int k = 0; k < SIDE * SIDE / 32; k++) sums[k / 4][k % 4] = c.pairs[k / 2].at[k % 2];
    accumulate(sums, a, b);
#pragma unroll
    for (int k = 0; k < SIDE * SIDE / 32; k++) c.pairs[k / 2].at[k % 2] = sums[k / 4][k % 4];
    return c;
}

// The matrix units (tensor cores), and the copies and shared memory that feed them.
//
// A warp multiplies a 16 x DEPTH matrix `a` by a DEPTH x 8 matrix `b`, and adds the product to 16 x 8 F32 sums. DEPTH is
// 32 bytes of elements: 16 halves, or 8 floats, which are read as TF32. Each lane holds a fragment of each matrix, in
// 32-bit words. With `group = lane / 4` and `member = lane % 4`, and counting along the depth in words:
//
//   a[0]: row `group`,     word `member`         b0: column `group`, word `member`
//   a[1]: row `group + 8`, word `member`         b1: column `group`, word `member + 4`
//   a[2]: row `group`,     word `member + 4`     sums[0], sums[1]: row `group`,     columns `2 * member` and the next
//   a[3]: row `group + 8`, word `member + 4`     sums[2], sums[3]: row `group + 8`, the same columns
//
// These are the layouts of `mma.m16n8k16` and `mma.m16n8k8` in the PTX manual. The units round their sums toward zero.
// F16 needs sm_75, and BF16 and TF32 need sm_80. The copies work on any architecture, and are asynchronous from sm_80.
//
// The mock driver compiles kernels as host C++, which has no PTX, so it runs the twins in its `driver/matrix.h`.
//
// Expects: `common.cuh`, and SHARED_BYTES, the dynamic shared memory that the host gives each block.

// The elements along the depth of one product.
template <class T> constexpr int MMA_DEPTH = 32 / sizeof(T);

#ifdef __CUDACC_RTC__

extern __shared__ __align__(128) unsigned char dynamic_shared_bytes[];
INLINE void* dynamic_shared_start() { return dynamic_shared_bytes; }
INLINE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

#define MMA(shape_and_types)                                                                                \
    asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

INLINE void mma_of(F16, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    MMA("m16n8k16.row.col.f32.f16.f16.f32");
#else
    // Turing's instruction has half the depth.
#pragma unroll
    for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#endif
}
INLINE void mma_of(BF16, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { MMA("m16n8k16.row.col.f32.bf16.bf16.f32"); }
INLINE void mma_of(F32, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { MMA("m16n8k8.row.col.f32.tf32.tf32.f32"); }

#define LDMATRIX(order)                                                                    \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])          \
                 : "r"(shared_address(row))                                                \
                 : "memory")

// The warp loads four matrices of 8 rows of 16 bytes from shared memory. Lane `8 * i + r` gives the address of row `r` of
// matrix `i`, which is aligned to 16 bytes. Each lane's `words[i]` becomes word `member` of row `group` of matrix `i`.
INLINE void load_matrices(unsigned (&words)[4], const void* row) { LDMATRIX(""); }
// The same, with each matrix transposed as 8 x 8 halves: a lane gets column `group` of rows `2 * member` and the next.
INLINE void load_matrices_transposed(unsigned (&words)[4], const void* row) { LDMATRIX(".trans"); }

// Rounds a float to the nearest TF32. Without this, the matrix units would cut off its 13 low bits.
INLINE unsigned to_tf32(float value) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
}

#else

INLINE void* dynamic_shared_start() { return mock_dynamic_shared(); }
INLINE void mma_of(F16, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { mock_sync_mma_f16(sums, a, b0, b1); }
INLINE void mma_of(BF16, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { mock_sync_mma_bf16(sums, a, b0, b1); }
INLINE void mma_of(F32, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { mock_sync_mma_tf32(sums, a, b0, b1); }
INLINE void load_matrices(unsigned (&words)[4], const void* row) { mock_sync_load_matrices(words, row); }
INLINE void load_matrices_transposed(unsigned (&words)[4], const void* row) { mock_sync_load_matrices_transposed(words, row); }
INLINE unsigned to_tf32(float value) { return value != value ? 0x7fffe000u : (__float_as_uint(value) + 0x1000u) & ~0x1fffu; }

#endif

// sums += a * b, for elements of type T. All of the warp's lanes must call it together.
template <class T> INLINE void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { mma_of(T{}, sums, a, b0, b1); }

// The block's dynamic shared memory, which is aligned to 128 bytes, as a T.
template <class T> INLINE T& dynamic_shared() {
    static_assert(sizeof(T) <= SHARED_BYTES, "the host gives a block too little shared memory");
    return *(T*)dynamic_shared_start();
}

// `copy_async` starts a copy of 16 aligned bytes from global to shared memory, or writes zeros and reads nothing unless
// `is_inside`. `commit_copies` makes a group of this thread's copies since the last commit, and `wait_for_copies` waits
// until only its latest PENDING groups are unfinished. Other threads see the data after a barrier that follows the wait.
#if !defined(__CUDACC_RTC__)
INLINE void copy_async(void* shared, const void* global, bool is_inside = true) { mock_sync_copy_async(shared, global, is_inside); }
INLINE void commit_copies() { mock_sync_commit_copies(); }
template <int PENDING> INLINE void wait_for_copies() { mock_sync_wait_for_copies(PENDING); }
#elif __CUDA_ARCH__ >= 800
INLINE void copy_async(void* shared, const void* global, bool is_inside = true) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global), "r"(is_inside ? 16 : 0) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
#else
INLINE void copy_async(void* shared, const void* global, bool is_inside = true) {
    *(uint4*)shared = is_inside ? *(const uint4*)global : make_uint4(0, 0, 0, 0);
}
INLINE void commit_copies() {}
template <int PENDING> INLINE void wait_for_copies() {}
#endif

// Rounds two floats to the nearest halves of type T, and packs them in a word with `low` first in memory.
template <class T> INLINE unsigned pack_pair(float low, float high) { return T::encode(low) | T::encode(high) << 16; }
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
template <> INLINE unsigned pack_pair<F16>(float low, float high) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
template <> INLINE unsigned pack_pair<BF16>(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

// Hopper's asynchronous matrix instruction, which needs the target sm_90a.
//
// Four warps multiply a 64 x 16 matrix by a 16 x TILE_COLUMNS matrix, both of halves in shared memory, and add the product
// to F32 sums. Warp `w` of the four holds rows `16 * w` onward, as matrices of 16 x 8 in the layout of `mma.cuh`.
//
// An operand lies in rows of 128 bytes, whose 16-byte chunks are XORed with the row's number modulo 8. A row runs along the
// inner axis, unless the operand is TRANSPOSED: then each row is one inner position of a panel of 64 lines.
//
// Expects: `mma.cuh`; the element type A, which is F16 or BF16; and TILE_COLUMNS, which is 64, 128 or 256. A kernel that calls
// `wgmma_from_registers` also defines the width of that product, FROM_REGISTERS_COLUMNS, as 64 or 128. Unless FORM is
// WGMMA_FORM, the file is empty.

#if FORM == WGMMA_FORM

// The descriptor of an operand that starts `offset` bytes into dynamic shared memory, with panels `panel_bytes` apart.
INLINE unsigned long long describe(unsigned offset, unsigned panel_bytes) {
#ifdef __CUDACC_RTC__
    // The swizzle follows the bits of the address, so it repeats every 1,024 bytes.
    extern __shared__ __align__(1024) unsigned char swizzled_bytes[];
    offset += shared_address(swizzled_bytes);
#endif
    // The fields count 16 bytes: the start, the distance between panels, and that between groups of 8 rows.
    constexpr unsigned long long SWIZZLE_128 = 1ull << 62, GROUP_DISTANCE = 1024ull / 16 << 32;
    return (offset / 16 | panel_bytes / 16 << 16) | GROUP_DISTANCE | SWIZZLE_128;
}

#ifdef __CUDACC_RTC__

// Each thread calls this between its writes to a slab and the barrier after which `wgmma` reads that slab.
INLINE void publish_slab() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// These two enclose a group of products.
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits until only the latest PENDING groups are unfinished.
template <int PENDING> INLINE void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving a use of the sums to before a wait.
template <int N> INLINE void pin(float (&sums)[N][4]) {
#pragma unroll
    for (int k = 0; k < 4 * N; k++) asm volatile("" : "+f"(sums[k / 4][k % 4])::"memory");
}
// Keeps it from computing a fragment after `begin_products`.
template <int N> INLINE void pin(unsigned (&fragments)[N][4]) {
#pragma unroll
    for (int k = 0; k < 4 * N; k++) asm volatile("" : "+r"(fragments[k / 4][k % 4])::"memory");
}

#define SUMS_8(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
#define SUMS_32(j) SUMS_8(j), SUMS_8(j + 1), SUMS_8(j + 2), SUMS_8(j + 3)
#define SUMS_64(j) SUMS_32(j), SUMS_32(j + 4)
#define SUMS_128(j) SUMS_64(j), SUMS_64(j + 8)
#define SUMS_256(j) SUMS_128(j), SUMS_128(j + 16)
// The operands whose numbers are `tens` followed by one digit.
#define TEN(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define OPERANDS_64 TEN() TEN(1) TEN(2) "%30, %31}, %32, %33, 1, 1, 1, %34, %35;"
#define OPERANDS_128 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, %64, %65, 1, 1, 1, %66, %67;"
#define OPERANDS_256                                                                         \
    TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) \
    "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, 1, 1, 1, %130, %131;"
// The same, with four registers in place of the first descriptor, and the second operand transposed.
#define FROM_REGISTERS_64 TEN() TEN(1) TEN(2) "%30, %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
#define FROM_REGISTERS_128 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
#define TYPES_F16 "f16.f16"
#define TYPES_BF16 "bf16.bf16"
#define WGMMA_OF(columns, unit, operands, ...)                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." TYPES_##unit " {" operands##_##columns \
                 : SUMS_##columns(0)                                                                           \
                 : __VA_ARGS__)
// This step expands the arguments before they are pasted.
#define WGMMA(columns, unit, ...) WGMMA_OF(columns, unit, __VA_ARGS__)

// Starts `sums += a * b`, for two descriptors.
template <bool A_TRANSPOSED, bool B_TRANSPOSED>
INLINE void wgmma(float (&sums)[TILE_COLUMNS / 8][4], unsigned long long a, unsigned long long b) {
    WGMMA(TILE_COLUMNS, A, OPERANDS, "l"(a), "l"(b), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED)));
}

#ifdef FROM_REGISTERS_COLUMNS
// Starts `sums += a * b`, where `a` is the warp's fragment as in `mma.cuh`, and `b` describes a transposed operand.
INLINE void wgmma_from_registers(float (&sums)[FROM_REGISTERS_COLUMNS / 8][4], const unsigned (&a)[4], unsigned long long b) {
    WGMMA(FROM_REGISTERS_COLUMNS, A, FROM_REGISTERS, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
#endif

#else

// The mock driver has no PTX, so there each thread computes its own sums at once.
INLINE void publish_slab() {}
INLINE void begin_products() {}
INLINE void commit_products() {}
template <int PENDING> INLINE void wait_for_products() {}
template <class T> INLINE void pin(T&) {}

template <bool TRANSPOSED> INLINE void read_described(float (&values)[16], unsigned long long descriptor, unsigned line) {
    const unsigned start = (descriptor & 0x3fff) * 16, panel = (descriptor >> 16 & 0x3fff) * 16, group = (descriptor >> 32 & 0x3fff) * 16;
    const char* shared = (const char*)dynamic_shared_start();
    for (unsigned inner = 0; inner < 16; inner++) {
        const unsigned row = TRANSPOSED ? inner : line, byte = TRANSPOSED ? line / 64 * panel + line % 64 * 2 : inner * 2;
        const unsigned at = start + row / 8 * group + row % 8 * 128 + byte;
        values[inner] = A::decode(((const A*)(shared + (at ^ (at >> 3 & 0x70))))->bits);
    }
}

template <bool A_TRANSPOSED, bool B_TRANSPOSED>
INLINE void wgmma(float (&sums)[TILE_COLUMNS / 8][4], unsigned long long a, unsigned long long b) {
    float rows[2][16], column[16];
    for (unsigned half = 0; half < 2; half++) {
        read_described<A_TRANSPOSED>(rows[half], a, threadIdx.x / WARP % 4 * 16 + threadIdx.x % WARP / 4 + 8 * half);
    }
    for (unsigned j = 0; j < TILE_COLUMNS / 4; j++) {
        read_described<B_TRANSPOSED>(column, b, j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2);
        for (unsigned k = 0; k < 32; k++) sums[j / 2][k / 16 * 2 + j % 2] += rows[k / 16][k % 16] * column[k % 16];
    }
}

template <int N> INLINE void wgmma_from_registers(float (&sums)[N][4], const unsigned (&a)[4], unsigned long long b) {
    float column[16];
    const float* own = column + threadIdx.x % 4 * 2;
    for (unsigned n = 0; n < N; n++) {
        read_described<true>(column, b, 8 * n + threadIdx.x % WARP / 4);
        mma<A>(sums[n], a, pack_pair<A>(own[0], own[1]), pack_pair<A>(own[8], own[9]));
    }
}

#endif
#endif

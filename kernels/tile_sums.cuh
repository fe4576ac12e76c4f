// A thread's sums in a tile kernel, and the arithmetic that adds a slab's products to them.
//
// A block's warps form a grid of WARPS_DOWN x WARPS_ACROSS over the tile. If the block has more warps than that, each
// slice of them takes its own part of every slab, which keeps a multiprocessor busy on a small tile.
//
// FORM chooses one definition of `Sums`. A slab takes STEPS steps, and in each one `read` loads `Fragments` from shared
// memory and `multiply` adds their products. At the end, `spill` writes the sums to shared memory.
//
// Expects: `slabs.cuh`; TILE_ROWS, TILE_COLUMNS, WARPS_DOWN, WARPS_ACROSS, A_ALONG and B_ALONG; and FORM, with the element
// type UNIT in which matrix units multiply.

#define PREFETCH 1
#define SPREAD 1
#define STAGED 3
#define GROUP 16
#define A_SLAB UNIT
#define B_SLAB UNIT

constexpr unsigned SLICES = THREADS / WARP / WARPS_DOWN / WARPS_ACROSS, SLICE_DEPTH = DEPTH / SLICES;
constexpr unsigned WARP_ROWS = TILE_ROWS / WARPS_DOWN, WARP_COLUMNS = TILE_COLUMNS / WARPS_ACROSS;

INLINE unsigned lane() { return threadIdx.x % WARP; }
INLINE unsigned warp_row() { return threadIdx.x / WARP / WARPS_ACROSS % WARPS_DOWN * WARP_ROWS; }
INLINE unsigned warp_column() { return threadIdx.x / WARP % WARPS_ACROSS * WARP_COLUMNS; }
INLINE unsigned warp_slice() { return SLICES > 1 ? threadIdx.x / (THREADS / SLICES) : 0; }

// One slice's sums in shared memory. The padding puts four rows on different banks.
using Spilled = float[TILE_ROWS][TILE_COLUMNS + 8];

#if FORM == FMA_FORM

// F32 multiply-adds. A warp's lanes form a grid of 4 x 8, and each lane keeps ROWS x COLUMNS sums.
struct Sums {
    static constexpr bool AL = A_ALONG && !(STAGED & 1), BL = B_ALONG && !(STAGED & 2);
    using ASlab = Slab<A_SLAB, TILE_ROWS, AL, AL ? BY_CHUNK : A_ALONG ? BY_FOUR_ROWS : UNSWIZZLED>;
    using BSlab = Slab<B_SLAB, TILE_COLUMNS, BL, BL ? BY_CHUNK : B_ALONG ? BY_FOUR_ROWS : UNSWIZZLED>;
    static constexpr unsigned KS = AL || BL ? 4 : 1;
    static constexpr unsigned ROWS = WARP_ROWS / 4, COLUMNS = WARP_COLUMNS / 8, STEPS = SLICE_DEPTH / KS;
    struct Fragments { float a[ROWS][KS], b[COLUMNS][KS]; };

    float sums[ROWS][COLUMNS] = {};

    // Each four lanes form a square. Shared memory then serves a 128-bit read in two passes, where it otherwise takes four.
    static INLINE unsigned row() { return warp_row() + ((lane() >> 1 & 1) | (lane() >> 3 & 2)) * (AL ? 1 : 4); }
    static INLINE unsigned column() { return warp_column() + ((lane() & 1) | (lane() >> 1 & 6)) * (BL ? 1 : 4); }

    // How far a lane's line `index` is from its first. LANES lanes take turns: by one line if a read runs along a line, and
    // by four if it runs across them.
    template <class S, unsigned LANES> static INLINE unsigned line(unsigned index) {
        return S::IS_ALONG ? index * LANES : index / 4 * 4 * LANES + index % 4;
    }

    template <class S, unsigned LANES, unsigned COUNT>
    static INLINE void read_lines(float (&values)[COUNT][KS], unsigned slab, unsigned first_line, unsigned step) {
        struct __align__(4 * S::SIZE) Vec4 : Pack<typename S::Element, 4> {};
        const unsigned base = slab + S::offset(first_line, warp_slice() * SLICE_DEPTH);
#pragma unroll
        for (unsigned i = 0; i < COUNT; i += 4 / KS) {
            const unsigned inner = KS * step + (S::IS_ALONG ? 0 : i % 4), index = S::IS_ALONG ? i : i / 4 * 4;
            const Vec4 vec4 = S::template past<Vec4>(base, line<S, LANES>(index), inner);
#pragma unroll
            for (unsigned k = 0; k < 4; k++) (S::IS_ALONG ? values[i][k] : values[index + k][i % 4]) = vec4[k];
        }
    }

    static INLINE void read(Fragments& fragments, unsigned stage, unsigned step) {
        read_lines<BSlab, 8>(fragments.b, stage + ASlab::BYTES, column(), step);
        read_lines<ASlab, 4>(fragments.a, stage, row(), step);
    }

    INLINE void multiply(const Fragments& fragments) {
        constexpr unsigned G = GROUP < ROWS ? GROUP : ROWS;
#pragma unroll
        for (unsigned first = 0; first < ROWS; first += G) {
#pragma unroll
            for (unsigned k = 0; k < KS; k++) {
#pragma unroll
                for (unsigned i = first; i < first + G; i++) {
#pragma unroll
                    for (unsigned turn = 0; turn < COLUMNS; turn++) {
                        // Going back and forth lets each multiply-add reuse an operand of the one before it.
                        const unsigned j = i % 2 ? COLUMNS - 1 - turn : turn;
                        sums[i][j] = fmaf(fragments.a[i][k], fragments.b[j][k], sums[i][j]);
                    }
                }
            }
        }
    }

    INLINE void spill(Spilled& tile) const {
#pragma unroll
        for (unsigned k = 0; k < ROWS * COLUMNS; k++) {
            const unsigned i = k / COLUMNS, j = k % COLUMNS;
            (volatile float&)tile[row() + line<ASlab, 4>(i)][column() + line<BSlab, 8>(j)] = sums[i][j];
        }
    }
};

#else

// Sums in the layout of the matrix units: each warp keeps DOWN x ACROSS matrices of 16 x 8.
struct MatrixSums {
    static constexpr unsigned DOWN = WARP_ROWS / 16, ACROSS = WARP_COLUMNS / 8;

    float sums[DOWN][ACROSS][4] = {};

    INLINE void spill(Spilled& tile) const {
#pragma unroll
        for (unsigned k = 0; k < DOWN * ACROSS * 2; k++) {
            const unsigned i = k / 2 / ACROSS, j = k / 2 % ACROSS, half = k % 2;
            float& pair = tile[warp_row() + lane() / 4 + 16 * i + 8 * half][warp_column() + lane() % 4 * 2 + 8 * j];
            (float2&)pair = make_float2(sums[i][j][2 * half], sums[i][j][2 * half + 1]);
        }
    }
};

#endif
#if FORM == MMA_FORM

// `mma.sync`. An operand of another type than UNIT is rounded to it as it is read.
struct Sums : MatrixSums {
    // The elements in one word of a fragment.
    static constexpr unsigned PER_WORD = 4 / sizeof(UNIT), STEPS = SLICE_DEPTH / MMA_DEPTH<UNIT>;
    template <class T, bool ALONG>
    static constexpr Swizzle SWIZZLE = sizeof(T) == 4 && ALONG == (PER_WORD == 2) ? BY_PAIR : BY_CHUNK;
    using ASlab = Slab<A_SLAB, TILE_ROWS, A_ALONG, SWIZZLE<A_SLAB, A_ALONG>>;
    using BSlab = Slab<B_SLAB, TILE_COLUMNS, B_ALONG, SWIZZLE<B_SLAB, B_ALONG>>;
    struct Fragments { unsigned a[DOWN][4], b[ACROSS / 2][4]; };

    // Reads one step of COUNT groups of 16 lines. A group is four matrices of 8 lines and 4 words. Bit LINE_BIT of a
    // matrix's number chooses its lines, and the other bit its words.
    template <class S, unsigned LINE_BIT, unsigned COUNT>
    static INLINE void read_lines(unsigned (&words)[COUNT][4], unsigned slab, unsigned first_line, unsigned step) {
        using T = typename S::Element;
        const auto line_of = [](unsigned matrix) { return (matrix >> LINE_BIT & 1) * 8; };
        const auto inner_of = [](unsigned matrix) { return (matrix >> (1 - LINE_BIT) & 1) * 4 * PER_WORD; };
        const unsigned first_inner = warp_slice() * SLICE_DEPTH, inner = step * MMA_DEPTH<UNIT>;
#pragma unroll
        for (unsigned i = 0; i < COUNT; i++) {
            // `ldmatrix` can transpose only halves.
            if constexpr (IS_SAME<T, UNIT> && (S::IS_ALONG || PER_WORD == 2)) {
                const unsigned matrix = lane() / 8, row = lane() % 8;
                const unsigned base = slab + S::offset(first_line + line_of(matrix) + (S::IS_ALONG ? row : 0),
                                                       first_inner + inner_of(matrix) + (S::IS_ALONG ? 0 : row));
                const void* start = &S::template past<uint4>(base, 16 * i, inner);
                S::IS_ALONG ? load_matrices(words[i], start) : load_matrices_transposed(words[i], start);
#pragma unroll
                for (unsigned& word : words[i]) word = PER_WORD == 1 ? to_tf32(__uint_as_float(word)) : word;
            } else {
                const unsigned base = slab + S::offset(first_line + lane() / 4, first_inner + lane() % 4 * PER_WORD);
#pragma unroll
                for (unsigned matrix = 0; matrix < 4; matrix++) {
                    words[i][matrix] = read_word<S>(base, 16 * i + line_of(matrix), inner + inner_of(matrix));
                }
            }
        }
    }

    template <class S> static INLINE unsigned read_word(unsigned base, unsigned line, unsigned inner) {
        using T = typename S::Element;
        if constexpr (PER_WORD == 1) {
            return to_tf32(T::decode(S::template past<T>(base, line, inner).bits));
        } else if constexpr (S::IS_ALONG) {
            struct __align__(2 * S::SIZE) Pair : Pack<T, 2> {};
            const Pair pair = S::template past<Pair>(base, line, inner);
            return pack_pair<UNIT>(pair[0], pair[1]);
        } else {
            return pack_pair<UNIT>(T::decode(S::template past<T>(base, line, inner).bits), T::decode(S::template past<T>(base, line, inner + 1).bits));
        }
    }

    static INLINE void read(Fragments& fragments, unsigned stage, unsigned step) {
        read_lines<ASlab, 0>(fragments.a, stage, warp_row(), step);
        read_lines<BSlab, 1>(fragments.b, stage + ASlab::BYTES, warp_column(), step);
    }

    INLINE void multiply(const Fragments& fragments) {
#pragma unroll
        for (unsigned k = 0; k < DOWN * ACROSS; k++) {
            const unsigned j = k / DOWN, i = j % 2 ? DOWN - 1 - k % DOWN : k % DOWN;
            mma<UNIT>(sums[i][j], fragments.a[i], fragments.b[j / 2][j % 2 * 2], fragments.b[j / 2][j % 2 * 2 + 1]);
        }
    }
};

#elif FORM == WGMMA_FORM

// Hopper's `wgmma`, in which each four warps multiply 64 rows by all of the tile's columns, straight from the slabs.
struct Sums : MatrixSums {
    using ASlab = Slab<UNIT, TILE_ROWS, A_ALONG, BY_CHUNK>;
    using BSlab = Slab<UNIT, TILE_COLUMNS, B_ALONG, BY_CHUNK>;
    static_assert(DOWN == 1 && SLICES == 1 && ASlab::PANEL == 128 && BSlab::PANEL == 128, "`wgmma` needs this layout");

    // Starts to multiply a slab. `wait_for_products` waits for it.
    INLINE void start(unsigned stage) {
        // The shuffle tells the compiler that the whole warp has one value, which `wgmma` needs in a uniform register.
        const unsigned first_row = __shfl_sync(ALL_LANES, warp_row() / 64 * 64, 0);
        const unsigned a = stage + ASlab::offset(first_row, 0), b = stage + ASlab::BYTES;
        begin_products();
#pragma unroll
        for (unsigned inner = 0; inner < DEPTH; inner += 16) {
            wgmma<!A_ALONG, !B_ALONG>(sums[0], describe(a + ASlab::offset(0, inner), ASlab::ROWS * 128), describe(b + BSlab::offset(0, inner), BSlab::ROWS * 128));
        }
        commit_products();
    }
};

#endif

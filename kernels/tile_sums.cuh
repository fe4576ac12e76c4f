// A thread's sums in a tile kernel, and the arithmetic that adds a slab's products to them.
//
// A block's warps form a grid of WARPS_DOWN x WARPS_ACROSS over the tile. If the block has more warps than that, each
// slice of them takes its own part of every slab, which keeps a multiprocessor busy on a small tile.
//
// FORM chooses one definition of `Sums`. A slab takes STEPS steps, and in each one `read` loads `Fragments` from shared
// memory and `multiply` adds their products. At the end, `spill` writes the sums to shared memory.
//
// Expects: `slabs.cuh` and `wgmma.cuh`; TILE_ROWS, TILE_COLUMNS, WARPS_DOWN and WARPS_ACROSS; A_ALONG and B_ALONG, which say
// whether an operand's loads run along its lines; and FORM, with UNIT_TYPE, the `Type` in which matrix units multiply.

constexpr unsigned SLICES = THREADS / WARP / WARPS_DOWN / WARPS_ACROSS, SLICE_DEPTH = DEPTH / SLICES;
constexpr unsigned WARP_ROWS = TILE_ROWS / WARPS_DOWN, WARP_COLUMNS = TILE_COLUMNS / WARPS_ACROSS;

INLINE unsigned lane() { return threadIdx.x % WARP; }
INLINE unsigned warp_row() { return threadIdx.x / WARP / WARPS_ACROSS % WARPS_DOWN * WARP_ROWS; }
INLINE unsigned warp_column() { return threadIdx.x / WARP % WARPS_ACROSS * WARP_COLUMNS; }
INLINE unsigned warp_slice() { return SLICES > 1 ? threadIdx.x / (THREADS / SLICES) : 0; }

// One slice's sums in shared memory. The padding puts four rows on different banks.
using Spilled = float[TILE_ROWS][TILE_COLUMNS + 8];

#if FORM == FMA_FORM

// F32 multiply-adds. A warp's lanes form a grid of 4 x 8, and take turns at groups of four lines. A step is one inner
// position, and adds an outer product to a lane's ROWS x COLUMNS sums.
//
// A slab's rows are always inner positions, even if the loader has to transpose. With reads along the lines, the compiler
// gets a third of the multiply-adds' operands from conflicting register banks.
struct Sums {
    using ASlab = Slab<F32, TILE_ROWS, false, A_ALONG ? BY_FOUR_ROWS : UNSWIZZLED>;
    using BSlab = Slab<F32, TILE_COLUMNS, false, B_ALONG ? BY_FOUR_ROWS : UNSWIZZLED>;
    static constexpr unsigned ROWS = WARP_ROWS / 4, COLUMNS = WARP_COLUMNS / 8, STEPS = SLICE_DEPTH;
    struct Fragments { float a[ROWS], b[COLUMNS]; };

    float sums[ROWS][COLUMNS] = {};

    // Each four lanes form a square. Shared memory then serves a 128-bit read in two passes, where it otherwise takes four.
    static INLINE unsigned row() { return warp_row() + 4 * ((lane() >> 1 & 1) | (lane() >> 3 & 2)); }
    static INLINE unsigned column() { return warp_column() + 4 * ((lane() & 1) | (lane() >> 1 & 6)); }
    // How far a lane's line `index` is from its first, if LANES lanes take turns.
    template <unsigned LANES> static INLINE unsigned line(unsigned index) { return index / 4 * 4 * LANES + index % 4; }

    template <class S, unsigned LANES, unsigned COUNT>
    static INLINE void read_lines(float (&values)[COUNT], unsigned slab, unsigned first_line, unsigned step) {
        const unsigned base = slab + S::offset(first_line, warp_slice() * SLICE_DEPTH);
#pragma unroll
        for (unsigned i = 0; i < COUNT; i += 4) {
            const float4 vec4 = S::template past<float4>(base, line<LANES>(i), step);
            values[i] = vec4.x, values[i + 1] = vec4.y, values[i + 2] = vec4.z, values[i + 3] = vec4.w;
        }
    }

    static INLINE void read(Fragments& fragments, unsigned stage, unsigned step) {
        read_lines<BSlab, 8>(fragments.b, stage + ASlab::BYTES, column(), step);
        read_lines<ASlab, 4>(fragments.a, stage, row(), step);
    }

    INLINE void multiply(const Fragments& fragments) {
#pragma unroll
        for (unsigned k = 0; k < ROWS * COLUMNS; k++) {
            // Going back and forth lets each multiply-add reuse an operand of the one before it.
            const unsigned i = k / COLUMNS, j = i % 2 ? COLUMNS - 1 - k % COLUMNS : k % COLUMNS;
            sums[i][j] = fmaf(fragments.a[i], fragments.b[j], sums[i][j]);
        }
    }

    INLINE void spill(Spilled& tile) const {
        // `volatile` keeps these stores scalar. Vector stores need adjacent registers, which puts each sum in the same
        // register bank as one of its factors.
#pragma unroll
        for (unsigned k = 0; k < ROWS * COLUMNS; k++) {
            const unsigned i = k / COLUMNS, j = k % COLUMNS;
            (volatile float&)tile[row() + line<4>(i)][column() + line<8>(j)] = sums[i][j];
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

template <unsigned CODE> struct TypeOf { using Element = F32; };
template <> struct TypeOf<TYPE_F16> { using Element = F16; };
template <> struct TypeOf<TYPE_BF16> { using Element = BF16; };
using Unit = TypeOf<UNIT_TYPE>::Element;

// `mma.sync`. A slab has its operand's type and order, so it can be copied. A float is rounded to the unit's type as it is read.
struct Sums : MatrixSums {
    // The elements in one word of a fragment.
    static constexpr unsigned PER_WORD = 4 / sizeof(Unit), STEPS = SLICE_DEPTH / MMA_DEPTH<Unit>;
    template <class T, bool ALONG>
    static constexpr Swizzle SWIZZLE = sizeof(T) == 4 && ALONG == (PER_WORD == 2) ? BY_PAIR : BY_CHUNK;
    using ASlab = Slab<A, TILE_ROWS, A_ALONG, SWIZZLE<A, A_ALONG>>;
    using BSlab = Slab<B, TILE_COLUMNS, B_ALONG, SWIZZLE<B, B_ALONG>>;
    struct Fragments { unsigned a[DOWN][4], b[ACROSS / 2][4]; };

    // Reads one step of COUNT groups of 16 lines. A group is four matrices of 8 lines and 4 words. Bit LINE_BIT of a
    // matrix's number chooses its lines, and the other bit its words.
    template <class S, unsigned LINE_BIT, unsigned COUNT>
    static INLINE void read_lines(unsigned (&words)[COUNT][4], unsigned slab, unsigned first_line, unsigned step) {
        using T = typename S::Element;
        const auto line_of = [](unsigned matrix) { return (matrix >> LINE_BIT & 1) * 8; };
        const auto inner_of = [](unsigned matrix) { return (matrix >> (1 - LINE_BIT) & 1) * 4 * PER_WORD; };
        const unsigned first_inner = warp_slice() * SLICE_DEPTH, inner = step * MMA_DEPTH<Unit>;
#pragma unroll
        for (unsigned i = 0; i < COUNT; i++) {
            // `ldmatrix` can transpose only halves.
            if constexpr (IS_SAME<T, Unit> && (S::IS_ALONG || PER_WORD == 2)) {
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
            return pack_pair<Unit>(pair[0], pair[1]);
        } else {
            const T low = S::template past<T>(base, line, inner), high = S::template past<T>(base, line, inner + 1);
            return pack_pair<Unit>(T::decode(low.bits), T::decode(high.bits));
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
            mma<Unit>(sums[i][j], fragments.a[i], fragments.b[j / 2][j % 2 * 2], fragments.b[j / 2][j % 2 * 2 + 1]);
        }
    }
};

#elif FORM == WGMMA_FORM

// Hopper's `wgmma`, in which each four warps multiply 64 rows by all of the tile's columns, straight from the slabs.
struct Sums : MatrixSums {
    using ASlab = Slab<A, TILE_ROWS, A_ALONG, BY_CHUNK>;
    using BSlab = Slab<B, TILE_COLUMNS, B_ALONG, BY_CHUNK>;
    static_assert(DOWN == 1 && SLICES == 1 && ASlab::PANEL == 128 && BSlab::PANEL == 128, "`wgmma` needs this layout");

    // Starts to multiply a slab. `wait_for_products` waits for it.
    INLINE void start(unsigned stage) {
        // The shuffle tells the compiler that the whole warp has one value, which `wgmma` needs in a uniform register.
        const unsigned first_row = __shfl_sync(ALL_LANES, warp_row() / 64 * 64, 0);
        const unsigned a = stage + ASlab::offset(first_row, 0), b = stage + ASlab::BYTES;
        begin_products();
#pragma unroll
        for (unsigned inner = 0; inner < DEPTH; inner += 16) {
            wgmma<!A_ALONG, !B_ALONG>(sums[0], describe(a + ASlab::offset(0, inner), ASlab::ROWS * 128),
                                      describe(b + BSlab::offset(0, inner), BSlab::ROWS * 128));
        }
        commit_products();
    }
};

#endif

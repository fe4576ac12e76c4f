// The operands of a tile kernel: their slabs in shared memory, and the loader that fills those from a matrix.
//
// An operand is a set of lines that run along the inner axis: the rows of the left operand, or the columns of the right.
// A slab holds DEPTH inner positions of each line of a tile. The arithmetic chooses its element type and its layout.
//
// Expects: `mma.cuh`, DEPTH, STAGES and THREADS. All sizes are powers of two.

// The values of FORM, which says what instruction multiplies the slabs.
#define FMA_FORM 0
#define MMA_FORM 1
#define WGMMA_FORM 2

template <class T> INLINE T& shared_at(unsigned offset) { return *(T*)((char*)dynamic_shared_start() + offset); }

// How the 16-byte chunks of a slab's rows are permuted, so that a warp's reads fall on different banks.
enum Swizzle {
    UNSWIZZLED,
    // For reads of one chunk from each of eight rows. With rows of 128 bytes, it is the layout that `wgmma` reads.
    BY_CHUNK,
    // For reads of two adjacent chunks from each of four rows.
    BY_PAIR,
    // For writes of a few floats to every fourth row, as a transposing loader makes them.
    BY_FOUR_ROWS,
};

// The layout of a slab. Its rows are lines if ALONG, and otherwise inner positions. Rows of more than 128 bytes are cut
// into panels of that width.
template <class T, unsigned LINES, bool ALONG, Swizzle SWIZZLE> struct Slab {
    using Element = T;
    static constexpr bool IS_ALONG = ALONG;
    static constexpr unsigned SIZE = sizeof(T), ROWS = ALONG ? LINES : DEPTH, COLUMNS = ALONG ? DEPTH : LINES;
    static constexpr unsigned BYTES = LINES * DEPTH * SIZE, PANEL = COLUMNS * SIZE < 128 ? COLUMNS * SIZE : 128;

    // The offset in bytes of an element.
    static INLINE unsigned offset(unsigned line, unsigned inner) {
        const unsigned row = ALONG ? line : inner, byte = (ALONG ? inner : line) * SIZE;
        unsigned twist = 0;
        if (SWIZZLE == BY_CHUNK) twist = row * PANEL / 128 * 16;
        if (SWIZZLE == BY_PAIR) twist = row * 32;
        if (SWIZZLE == BY_FOUR_ROWS) twist = row / 4 * (DEPTH < 32 ? 512 / DEPTH : 16);
        return byte / PANEL * ROWS * PANEL + row * PANEL + (byte ^ twist) % PANEL;
    }

    // The element that is `line` and `inner` past the one at `base`. The two must be constants that share no bit with
    // that element's own line and inner position. The address then costs one XOR, and the instruction adds the rest.
    template <class Value> static INLINE Value& past(unsigned base, unsigned line, unsigned inner) {
        const unsigned step = offset(line, inner), twist = SWIZZLE == UNSWIZZLED ? 0 : step & (PANEL - 16);
        return *(Value*)(&shared_at<char>(base ^ twist) + (step - twist));
    }
};

template <class T, class U> constexpr bool IS_SAME = false;
template <class T> constexpr bool IS_SAME<T, T> = true;

// One thread's share of a slab's elements in global memory: COPIES chunks of 16 bytes, which run along lines if ALONG, and
// otherwise across them. ALIGNED promises that a chunk's elements are adjacent, aligned, and all inside or all outside.
template <class T, unsigned LINES, bool ALONG, bool ALIGNED> struct Share {
    using Element = T;
    static constexpr bool IS_ALONG = ALONG, IS_ALIGNED = ALIGNED;
    static constexpr unsigned WIDTH = 16 / sizeof(T), CHUNKS = (ALONG ? DEPTH : LINES) / WIDTH, ROWS = ALONG ? LINES : DEPTH;
    static constexpr unsigned STEP = THREADS / CHUNKS, COPIES = (ROWS + STEP - 1) / STEP;

    // A small slab has fewer chunks than the block has threads.
    static INLINE bool is_empty() { return STEP > ROWS && threadIdx.x / CHUNKS >= ROWS; }
    // Where the first chunk starts.
    static INLINE unsigned first_line() { return ALONG ? threadIdx.x / CHUNKS : threadIdx.x % CHUNKS * WIDTH; }
    static INLINE unsigned first_inner() { return ALONG ? threadIdx.x % CHUNKS * WIDTH : threadIdx.x / CHUNKS; }
    // How far an element of a chunk is from there.
    static INLINE unsigned line(unsigned copy, unsigned element) { return ALONG ? copy * STEP : element; }
    static INLINE unsigned inner(unsigned copy, unsigned element) { return ALONG ? element : copy * STEP; }
};

// Where an element of an operand is. One that is not inside reads as zero.
struct Place {
    unsigned at;
    bool is_inside;
};

// Fills one thread's share of each slab S. `source.place(copy, first, element)` finds an element of one of its chunks, in
// the slab that starts at the inner position `first`.
//
// Chunks that are already in the slab's form are copied asynchronously, from sm_80 on. Others pass through registers,
// where they may be gathered, converted or transposed. They are fetched a slab early, so the thread seldom waits.
template <class S, class Source> struct Loader {
    using Mine = typename Source::Mine;
    using T = typename Mine::Element;
    using U = typename S::Element;
    static constexpr unsigned WIDTH = Mine::WIDTH;
    static constexpr bool IS_COPIED = __CUDA_ARCH__ >= 800 && Mine::IS_ALIGNED && IS_SAME<T, U> && Mine::IS_ALONG == S::IS_ALONG;

    const Source& source;
    Pack<T, WIDTH> chunks[Mine::COPIES];
    // Gathered elements have a register each, since packing them would wait for their loads.
    unsigned elements[Mine::COPIES][WIDTH];

    INLINE Loader(const Source& source, unsigned first) : source(source) {
        if (!IS_COPIED && !Mine::is_empty()) fetch(first);
    }

    // Does part `part` of PARTS of filling the slab at offset `slab`. Slabs must be filled in order.
    //
    // Copies are spread over the parts, unless the slab is the very next one to be read. Registers are emptied in the
    // first part: on an H200, doing that just before the barrier made large F32 tiles 5 to 15% slower.
    template <unsigned PARTS> INLINE void fill(unsigned slab, unsigned first, unsigned part) {
        if (Mine::is_empty()) return;
        const unsigned base = slab + S::offset(Mine::first_line(), Mine::first_inner());
#pragma unroll
        for (unsigned copy = 0; copy < Mine::COPIES; copy++) {
            if constexpr (IS_COPIED) {
                if (part != (STAGES > 2 ? copy * PARTS / Mine::COPIES : 0)) continue;
                const Place place = source.place(copy, first, 0);
                copy_async(&S::template past<uint4>(base, Mine::line(copy, 0), Mine::inner(copy, 0)), source.data + place.at, place.is_inside);
            } else if (part == 0) {
                put(base, copy);
            }
        }
        if (!IS_COPIED && part == 0) fetch(first + DEPTH);
    }

    INLINE void fetch(unsigned first) {
#pragma unroll
        for (unsigned k = 0; k < Mine::COPIES * (Mine::IS_ALIGNED ? 1 : WIDTH); k++) {
            const unsigned copy = k % Mine::COPIES, element = k / Mine::COPIES;
            const Place place = source.place(copy, first, element);
            if constexpr (Mine::IS_ALIGNED) chunks[copy] = load<WIDTH>(source.data, place.at, 1, place.is_inside ? WIDTH : 0, true);
            else elements[copy][element] = place.is_inside ? source.data[place.at].bits : 0;
        }
    }

    INLINE float value(unsigned copy, unsigned element) const { return Mine::IS_ALIGNED ? chunks[copy][element] : T::decode(elements[copy][element]); }

    INLINE void put(unsigned base, unsigned copy) const {
        // Each store takes this many words. Only a slab of floats is ever converted or transposed.
        constexpr unsigned PER_WORD = 4 / S::SIZE, WORDS = Mine::IS_ALONG == S::IS_ALONG ? 4 : 1;
        struct __align__(4 * WORDS) Words { unsigned words[WORDS]; };
#pragma unroll
        for (unsigned first = 0; first < WIDTH; first += WORDS * PER_WORD) {
            Words stored;
#pragma unroll
            for (unsigned k = 0, element = first; k < WORDS; k++, element += PER_WORD) {
                if constexpr (PER_WORD == 1) stored.words[k] = __float_as_uint(value(copy, element));
                else if constexpr (Mine::IS_ALIGNED) stored.words[k] = chunks[copy].words[k];
                else stored.words[k] = elements[copy][element] | elements[copy][element + 1] << 16;
            }
            S::template past<Words>(base, Mine::line(copy, first), Mine::inner(copy, first)) = stored;
        }
    }
};

// The source of a tile's slabs in a matrix with any strides.
template <class Part> struct MatrixSource {
    using Mine = Part;
    const typename Mine::Element* data;
    unsigned start, line_stride, inner_stride;
    // How many lines, and how many inner positions, lie at or after those of this thread's first chunk.
    unsigned lines, len;

    // The matrix starts at `origin`, and its inner axis is cut off at `end`.
    INLINE MatrixSource(const typename Mine::Element* data, const Lines& matrix, unsigned origin, unsigned first_line, unsigned end)
        : data(data),
          start(origin + (first_line + Mine::first_line()) * matrix.line_stride + Mine::first_inner() * matrix.inner_stride),
          line_stride(Mine::IS_ALIGNED && !Mine::IS_ALONG ? 1 : matrix.line_stride),
          inner_stride(Mine::IS_ALIGNED && Mine::IS_ALONG ? 1 : matrix.inner_stride),
          lines(remaining(matrix.count, first_line + Mine::first_line())),
          len(remaining(end, Mine::first_inner())) {}

    INLINE Place place(unsigned copy, unsigned first, unsigned element) const {
        const unsigned line = Mine::line(copy, element), inner = first + Mine::inner(copy, element);
        return {start + line * line_stride + inner * inner_stride, bool((line < lines) & (inner < len))};
    }
};

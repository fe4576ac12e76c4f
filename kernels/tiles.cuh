// The tiled GEMM that matmul and convolution share. A block computes one tile of one matrix, over one split of the inner
// axis, in three steps:
//
// 1. It multiplies slabs, which pass through a ring of STAGES stages in shared memory, so later ones load meanwhile.
// 2. It spills its sums to shared memory, and adds up those of its slices. With split-K it writes them to global memory,
//    and the last block of a tile to finish adds up all of the splits in order, so the result repeats bit for bit.
// 3. It applies the epilogue, and stores 16 bytes from each thread at a time.
//
// Expects: `tile_sums.cuh` and `epilogue.cuh`; and A_ALIGNED and B_ALIGNED, as `Share` describes them.

// A matrix's tiles are numbered down bands of this many, so that the blocks that run together share lines in the L2 cache.
constexpr unsigned BAND = 8;

// How a product is divided among blocks.
struct TileGrid {
    // With split-K, room for an F32 tile from each block, and a count for each tile, which is zero between launches.
    float4* partials;
    unsigned* arrivals;
    // The splits of a tile, the tiles of a matrix, those of a whole band, and the height of the last band.
    Divisor splits, tiles, band_tiles, last_band_height;
    unsigned whole_bands, split_len;
};

// Where the result goes, and its epilogue. The result has the element type A.
struct TileOutput {
    A* out;
    const void *bias, *residual;
    Type bias_type, residual_type;
    unsigned activates, activates_last;
    // Whether the rows of the result and of the residual consist of aligned chunks of 16 bytes, of type A.
    unsigned aligned;
    unsigned rows, columns, row_stride;
    unsigned bias_start, bias_stride, bias_matrix_stride, residual_row_stride, residual_column_stride;
};

// What one block computes.
struct Job {
    unsigned block, tile, matrix, first_row, first_column;
    // The split of the inner axis.
    unsigned first, end;
    // Where the matrix starts in the left operand, the right operand, the residual and the result.
    uint4 starts;

    INLINE Job(unsigned block, const TileGrid& grid, const Walk& batch, unsigned len) : block(block), tile(block) {
        first = grid.splits.take(tile) * grid.split_len;
        end = min(first + grid.split_len, len);
        matrix = tile;
        unsigned band = grid.tiles.take(matrix), in_band = grid.band_tiles.take(band), row = in_band % BAND;
        if (band < grid.whole_bands) in_band /= BAND;
        else row = grid.last_band_height.take(in_band);
        first_row = (band * BAND + row) * TILE_ROWS, first_column = in_band * TILE_COLUMNS;
        starts = locate(batch, matrix);
    }
};

using ASlab = Sums::ASlab;
using BSlab = Sums::BSlab;
using AShare = Share<A, TILE_ROWS, A_ALONG, A_ALIGNED>;
using BShare = Share<B, TILE_COLUMNS, B_ALONG, B_ALIGNED>;
constexpr unsigned STAGE_BYTES = ASlab::BYTES + BSlab::BYTES;
// Shared memory holds the stages, and later the spilled sums in their place. The block's `Job` comes after both.
constexpr unsigned JOB_OFFSET = SHARED_BYTES - sizeof(Job);
static_assert(STAGES * STAGE_BYTES <= JOB_OFFSET && SLICES * sizeof(Spilled) <= JOB_OFFSET, "too little shared memory");

INLINE unsigned next_stage(unsigned stage) { return stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; }

// Step 1.
template <class ASource> INLINE void multiply_slabs(Sums& sums, const ASource& a, const MatrixSource<BShare>& b, const Job& job) {
    // How many slabs are loaded ahead of the one that is multiplied. `wgmma` may still be reading the one before that.
    constexpr unsigned LAG = FORM == WGMMA_FORM && STAGES > 3, AHEAD = STAGES - 1 - LAG;
    unsigned loaded = job.first, written = 0, stage = 0;
#if FORM == WGMMA_FORM
    constexpr unsigned PARTS = 1;
#else
    // The loads of one slab are spread over the steps of another, up to the barrier.
    constexpr unsigned PARTS = Sums::STEPS - 1;
    static_assert(Sums::STEPS % 2 == 0, "the two sets of fragments must be back in place after a slab");
#endif
    Loader<ASlab, ASource> a_loader(a, job.first);
    Loader<BSlab, MatrixSource<BShare>> b_loader(b, job.first);
    // Loads past the end of the split read nothing, and cost less than a branch around them.
    const auto load = [&](unsigned part) {
        a_loader.template fill<PARTS>(written, loaded, part);
        b_loader.template fill<PARTS>(written + ASlab::BYTES, loaded, part);
        if (part + 1 < PARTS) return;
        commit_copies();
        loaded += DEPTH, written = next_stage(written);
    };
    // After this barrier the next slab is whole, and no thread still reads the stage that is loaded next.
    const auto await_slab = [] {
        wait_for_copies<AHEAD - 1>();
#if FORM == WGMMA_FORM
        publish_slab();
#endif
        __syncthreads();
    };

#pragma unroll 1
    for (unsigned slab = 0; slab < AHEAD; slab++) {
#pragma unroll
        for (unsigned part = 0; part < PARTS; part++) load(part);
    }
#if FORM == WGMMA_FORM
    pin(sums.sums[0]);
#pragma unroll 1
    for (unsigned inner = job.first; inner < job.end; inner += DEPTH, stage = next_stage(stage)) {
        await_slab();
        sums.start(stage);
        load(0);
        wait_for_products<LAG>();
    }
    wait_for_products<0>();
    pin(sums.sums[0]);
#else
    // Each step reads the fragments of the next one, which may be in the next slab.
    Sums::Fragments fragments[2];
    await_slab();
    Sums::read(fragments[0], stage, 0);
#pragma unroll 1
    for (unsigned inner = job.first; inner < job.end; inner += DEPTH) {
#pragma unroll
        for (unsigned step = 0; step < Sums::STEPS; step++) {
            const unsigned read = (step + 1) % Sums::STEPS;
            if (read == 0) await_slab();
            Sums::read(fragments[read % 2], stage, read);
            if (read == Sums::STEPS - 1) stage = next_stage(stage);
            if (step < PARTS) load(step);
            sums.multiply(fragments[step % 2]);
        }
    }
#endif
    wait_for_copies<0>();
    __syncthreads();
}

INLINE void add(float4& sum, float4 term) { sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w; }

// Step 2. It leaves the tile's whole sums in the first slice's place, or returns false if another block will have them.
INLINE bool add_up(Spilled* slices, const TileGrid& grid, const Job& job) {
    constexpr unsigned VEC4S = TILE_ROWS * TILE_COLUMNS / 4, MINE = VEC4S / THREADS, AT_ONCE = MINE < 4 ? MINE : 4;
    const auto vec4 = [&](unsigned slice, unsigned at) -> float4& { return (float4&)slices[slice][4 * at / TILE_COLUMNS][4 * at % TILE_COLUMNS]; };
    const unsigned splits = grid.splits.value;
    if (SLICES == 1 && splits == 1) return true;
#pragma unroll 2
    for (unsigned at = threadIdx.x; at < VEC4S; at += THREADS) {
        float4 sum = vec4(0, at);
#pragma unroll
        for (unsigned slice = 1; slice < SLICES; slice++) add(sum, vec4(slice, at));
        if (splits == 1) vec4(0, at) = sum;
        else grid.partials[job.block * VEC4S + at] = sum;
    }
    __syncthreads();
    if (splits == 1) return true;

    // The first fence publishes the whole block's sums, since it follows the barrier. The second makes those of the other
    // blocks visible. The flag lies in the padding of the first row.
    float& is_last = slices[0][0][TILE_COLUMNS];
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicAdd(&grid.arrivals[job.tile], 1u) == splits - 1;
        __threadfence();
        if (is_last) grid.arrivals[job.tile] = 0;
    }
    __syncthreads();
    if (!is_last) return false;
#pragma unroll 1
    for (unsigned at = threadIdx.x; at < VEC4S; at += AT_ONCE * THREADS) {
        // Several splits are read at once, because the loads' latency is most of the cost.
        constexpr unsigned BATCH = 16 / AT_ONCE < 8 ? 16 / AT_ONCE : 8;
        const float4* partials = grid.partials + job.tile * splits * VEC4S + at;
        float4 totals[AT_ONCE] = {};
#pragma unroll 1
        for (unsigned first = 0; first < splits; first += BATCH, partials += BATCH * VEC4S) {
            float4 terms[BATCH * AT_ONCE] = {};
#pragma unroll
            for (unsigned k = 0; k < BATCH * AT_ONCE; k++) {
                if (first + k / AT_ONCE < splits) terms[k] = partials[k / AT_ONCE * VEC4S + k % AT_ONCE * THREADS];
            }
#pragma unroll
            for (unsigned k = 0; k < BATCH * AT_ONCE; k++) add(totals[k % AT_ONCE], terms[k]);
        }
#pragma unroll
        for (unsigned k = 0; k < AT_ONCE; k++) vec4(0, at + k * THREADS) = totals[k];
    }
    __syncthreads();
    return true;
}

// Step 3. Each thread takes WIDTH adjacent columns, and reads the residual of AT_ONCE rows before it uses any.
template <unsigned WIDTH, unsigned MOST_AT_ONCE> INLINE void store_tile(const Spilled& tile, const TileOutput& output, const Job& job) {
    constexpr unsigned ACROSS = TILE_COLUMNS / WIDTH, STEP = THREADS / ACROSS, MINE = (TILE_ROWS + STEP - 1) / STEP;
    constexpr unsigned AT_ONCE = MINE < MOST_AT_ONCE ? MINE : MOST_AT_ONCE;
    struct __align__(WIDTH * sizeof(A)) Chunk { A elements[WIDTH]; };
    struct __align__(WIDTH < 4 ? 4 : 16) Floats { float values[WIDTH]; };
    const unsigned tile_column = threadIdx.x % ACROSS * WIDTH, column = job.first_column + tile_column;
    const unsigned rows = min(output.rows - job.first_row, unsigned(TILE_ROWS));
    if (column >= output.columns) return;

    // Adding -0 changes no value, not even the sign of a zero.
    float biases[WIDTH];
#pragma unroll
    for (unsigned k = 0; k < WIDTH; k++) {
        const unsigned at = output.bias_start + job.matrix * output.bias_matrix_stride + (column + k) * output.bias_stride;
        biases[k] = output.bias_type == ABSENT ? -0.0f : load_any(output.bias, output.bias_type, at);
    }
    const unsigned out = job.starts.w + job.first_row * output.row_stride + column;
    const unsigned residual = job.starts.z + job.first_row * output.residual_row_stride + column * output.residual_column_stride;
#pragma unroll 1
    for (unsigned first = threadIdx.x / ACROSS; first < rows; first += AT_ONCE * STEP) {
        // A missing residual is -0 too. Only a lone column's residual may have another type than A.
        Chunk chunks[AT_ONCE];
        float lone = -0.0f;
#pragma unroll
        for (unsigned i = 0, row = first; i < AT_ONCE; i++, row += STEP) {
#pragma unroll
            for (A& element : chunks[i].elements) element.bits = 1u << (8 * sizeof(A) - 1);
            if (output.residual_type == ABSENT || row >= rows) continue;
            const unsigned at = residual + row * output.residual_row_stride;
            if (WIDTH == 1) lone = load_any(output.residual, output.residual_type, at);
            else chunks[i] = (const Chunk&)((const A*)output.residual)[at];
        }
#pragma unroll
        for (unsigned i = 0, row = first; i < AT_ONCE; i++, row += STEP) {
            if (row >= rows) break;
            const Floats sums = (const Floats&)tile[row][tile_column];
#pragma unroll
            for (unsigned k = 0; k < WIDTH; k++) {
                const float added = WIDTH == 1 ? lone : A::decode(chunks[i].elements[k].bits);
                chunks[i].elements[k].bits = A::encode(finish(sums.values[k] + biases[k], added, output.activates, output.activates_last));
            }
            (Chunk&)output.out[out + row * output.row_stride] = chunks[i];
        }
    }
}

template <class ASource>
INLINE void compute_tile(const ASource& a, const B* b_data, const Lines& b, const TileGrid& grid, const TileOutput& output, const Job& job) {
    // The job waits in shared memory, since the main loop has no registers to spare.
    Job& kept = shared_at<Job>(JOB_OFFSET);
    if (threadIdx.x == 0) kept = job;
    Sums sums;
    multiply_slabs(sums, a, MatrixSource<BShare>(b_data, b, job.starts.y, job.first_column, job.end), job);
    Spilled* slices = &shared_at<Spilled>(0);
    sums.spill(slices[warp_slice()]);
    __syncthreads();
    const Job done = kept;
    if (!add_up(slices, grid, done)) return;
    if (output.aligned) store_tile<16 / sizeof(A), 4>(slices[0], output, done);
    else store_tile<1, 1>(slices[0], output, done);
}

// Fused attention on Hopper's asynchronous matrix instruction.
//
// Each four warps take 64 rows, and wait for each product. Two blocks share a multiprocessor, so that the units work for
// one while the other computes its softmax. On an H200 that beat overlapping the two within one block by a quarter.
//
// Expects: `attention_units.cuh`, `wgmma.cuh` and their definitions; aligned operands of a half type; 16 rows for each
// warp; and a HEAD of 64 or 128.

// COUNT lines in the layout of `wgmma.cuh`, as panels of 64 elements of each line.
template <int COUNT> struct SwizzledTile {
    using Element = A;
    static constexpr unsigned LINES = COUNT, PANEL_BYTES = COUNT * 128;
    uint4 at[HEAD / 64][COUNT][8];

    INLINE void* chunk(unsigned line, unsigned inner) { return &at[inner / 64][line][(inner / 8 ^ line) % 8]; }

    INLINE unsigned long long descriptor() const { return describe((const char*)at - (const char*)dynamic_shared_start(), PANEL_BYTES); }
    // What to add to that, to start at this line and element. The start counts 16 bytes.
    static INLINE unsigned offset(unsigned line, unsigned inner) { return (inner / 64 * PANEL_BYTES + line * 128 + inner % 64 * 2) / 16; }
};

union Shared {
    struct {
        SwizzledTile<ROWS> queries;
        SwizzledTile<KEYS> keys[2], values[2];
    } tiles;
    Staged<1> staged;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attention_wgmma(unsigned first_block, const Attention op) {
    Shared& shared = dynamic_shared<Shared>();
    auto& tiles = shared.tiles;
    const Job job(op, first_block + blockIdx.x);
    FragmentSoftmax softmax(job);
    // The shuffle shows the compiler that the warp agrees on this, so the descriptors stay in uniform registers.
    const unsigned first_row = __shfl_sync(ALL_LANES, threadIdx.x / (4 * WARP) * 64, 0);
    float results[HEAD / 8][4] = {}, sums[2] = {};
    if (job.first_key < job.end_key) {
        load_queries(tiles.queries, job);
        load_keys(tiles.keys[0], job, job.first_key);
        load_values(tiles.values[0], job, job.first_key);
    }
    for (unsigned step = 0, key = job.first_key; key < job.end_key; step++, key += KEYS) {
        softmax.begin_step(key);
        float products[1][KEYS / 8][4] = {};
        pin(products[0]);
        commit_copies();
        wait_for_copies<0>();
        publish_slab();
        __syncthreads();
        const auto queries = tiles.queries.descriptor() + tiles.queries.offset(first_row, 0), keys = tiles.keys[step % 2].descriptor();
        begin_products();
#pragma unroll
        for (int inner = 0; inner < HEAD; inner += 16) {
            wgmma<false, false>(products[0], queries + tiles.queries.offset(0, inner), keys + tiles.keys[0].offset(0, inner));
        }
        commit_products();
        if (key + KEYS < job.end_key) {
            load_keys(tiles.keys[(step + 1) % 2], job, key + KEYS);
            load_values(tiles.values[(step + 1) % 2], job, key + KEYS);
        }
        wait_for_products<0>();
        pin(products[0]);

        softmax.score(products, key, [&](int i, float factor) {
            sums[i] *= factor;
#pragma unroll
            for (int n = 0; n < HEAD / 8; n++) results[n][2 * i] *= factor, results[n][2 * i + 1] *= factor;
        });
        unsigned weights[KEYS / 16][4];
#pragma unroll
        for (int n = 0; n < KEYS / 4; n++) {
            const float low = softmax.shifted_weight(n % 2, n / 2 * 2), high = softmax.shifted_weight(n % 2, n / 2 * 2 + 1);
            sums[n % 2] += low + high;
            weights[n / 4][n % 4] = pack_pair<A>(low, high);
        }

        const auto values = tiles.values[step % 2].descriptor();
        pin(results);
        pin(weights);
        begin_products();
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) wgmma_from_registers(results, weights[k], values + tiles.values[0].offset(16 * k, 0));
        commit_products();
        wait_for_products<0>();
        pin(results);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2; i++) softmax.stage(shared.staged, i, results, butterfly_sum<1, 2>(sums[i]));
    shared.staged.finish(job);
}

// Combines the partial results of attention whose keys were split among blocks.
//
// A block takes one row. Its warps take the splits in turn, and rescale each to the greatest of their maxima.
//
// Expects: `attention.cuh` and its definitions, with one for ROWS.

constexpr int COLUMNS = HEAD / WARP;

extern "C" __global__ void __launch_bounds__(THREADS) attention_merge(unsigned first_block, const Attention op, unsigned splits) {
    auto& staged = dynamic_shared<Staged<WARPS>>();
    const Job job(op, first_block + blockIdx.x);
    const unsigned lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const float* partials = op.partials + (job.matrix * op.rows + job.first_row) * splits * PARTIAL_LEN;

    // The loads of this many splits are in flight at once.
    constexpr int BATCH = 8;
    float results[COLUMNS] = {}, sum = 0, row_max = -infinity();
    for (unsigned first = warp; first < splits; first += BATCH * WARPS) {
        float values[BATCH][COLUMNS], new_max = row_max;
        float2 totals[BATCH];
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            const float* partial = partials + (first + j * WARPS) * PARTIAL_LEN;
            const bool is_inside = first + j * WARPS < splits;
            totals[j] = is_inside ? *(const float2*)(partial + HEAD) : make_float2(-infinity(), 0);
#pragma unroll
            for (int n = 0; n < COLUMNS; n++) values[j][n] = is_inside ? partial[n * WARP + lane] : 0;
        }
#pragma unroll
        for (int j = 0; j < BATCH; j++) new_max = fmaxf(new_max, totals[j].x);
        const float rescale = job.weight(row_max, new_max);
        sum *= rescale, row_max = new_max;
#pragma unroll
        for (int n = 0; n < COLUMNS; n++) results[n] *= rescale;
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            const float factor = job.weight(totals[j].x, new_max);
            sum = fmaf(totals[j].y, factor, sum);
#pragma unroll
            for (int n = 0; n < COLUMNS; n++) results[n] = fmaf(values[j][n], factor, results[n]);
        }
    }
#pragma unroll
    for (int n = 0; n < COLUMNS; n++) staged.at[warp][0].results[n * WARP + lane] = results[n];
    if (lane == 0) staged.at[warp][0].row_max = row_max, staged.at[warp][0].sum = sum;
    staged.finish(job);
}

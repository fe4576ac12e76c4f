// GEMV: the product of a few vectors and a matrix whose lines are contiguous, as a linear layer's weights are.
//
// A team takes one line of one split of the inner axis. It reads the line once, in 128-bit loads.
//
// Expects: the element types A of the vectors and B of the matrix; VECTORS, the most vectors that there may be;
// IN_FLIGHT, the loads that a thread issues before it uses the first; `teams.cuh` and `epilogue.cuh`.

constexpr int N = WIDE<B>;

// Without the second bound, the compiler delays loads to save registers.
extern "C" __global__ void __launch_bounds__(THREADS, 1) gemv_along(unsigned first_block, const A* __restrict__ vector_data, const B* __restrict__ matrix_data, const Lines vectors, const Lines lines, const Walk batch, const ProductOutput output, unsigned lines_are_rows) {
    const unsigned groups = (lines.count + TEAMS - 1) / TEAMS;
    unsigned block = first_block + blockIdx.x, matrix = 0, split = 0;
    uint4 starts = make_uint4(batch.origin[0], batch.origin[1], batch.origin[2], 0);
    // Most products have one matrix and one split, and so need no division.
    if (block >= groups) {
        matrix = block / groups, block -= matrix * groups, split = matrix / output.batches;
        starts = locate(batch, matrix - split * output.batches);
    }
    const TeamMember me(block, lines.count);
    const unsigned vector_start = lines_are_rows ? starts.y : starts.x;
    const unsigned line_start = (lines_are_rows ? starts.x : starts.y) + me.team * lines.line_stride;
    const unsigned first = split * output.split_len + me.rank * N;
    const unsigned end = me.is_real ? min((split + 1) * output.split_len, lines.len) : 0;

    float totals[VECTORS] = {};
#pragma unroll 1
    for (unsigned inner = first; inner < end; inner += IN_FLIGHT * TEAM * N) {
        Pack<B, N> packs[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            packs[k] = fetch<N>(matrix_data, line_start, inner + k * TEAM * N, end, lines.inner_stride, lines.aligned);
        }
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            const unsigned start = vector_start + min(unsigned(v), vectors.count - 1) * vectors.line_stride;
            const bool aligned = vectors.aligned && vectors.along_inner;
            float sum = 0;
#pragma unroll
            for (int k = 0; k < IN_FLIGHT; k++) {
                const auto factors = fetch<N>(vector_data, start, inner + k * TEAM * N, end, vectors.inner_stride, aligned);
#pragma unroll
                for (int j = 0; j < N; j++) sum = fmaf(packs[k][j], factors[j], sum);
            }
            totals[v] += sum;
        }
    }
    me.sum(totals);
    float own_total = 0;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        if (me.rank == v) own_total = totals[v];
    }
    if (me.is_real && me.rank < vectors.count) store_gemv_sum(output, matrix, starts.z, lines_are_rows, me.team, me.rank, own_total);
}

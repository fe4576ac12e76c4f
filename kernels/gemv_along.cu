// GEMV: the product of a few vectors and a matrix whose lines are contiguous, as a linear layer's weights are.
//
// A warp takes one line of one split of the inner axis. It reads the line once, in 128-bit loads, and sums by shuffles.
//
// Expects: the element types A of the vectors and B of the matrix; VECTORS, the most vectors that there may be;
// THREADS, a multiple of WARP; and `epilogue.cuh`.

constexpr unsigned WARPS = THREADS / WARP;
constexpr int N = WIDE<B>;
// The loads that a lane issues before it uses the first, to hide their latency. Chosen by reasoning, and not measured.
constexpr int IN_FLIGHT = VECTORS == 1 ? 4 : 2;

extern "C" __global__ void __launch_bounds__(THREADS) gemv_along(unsigned first_block, const A* __restrict__ vector_data, const B* __restrict__ matrix_data, const Lines vectors, const Lines lines, const Walk batch, const ProductOutput output, unsigned lines_are_rows) {
    const unsigned groups = (lines.count + WARPS - 1) / WARPS, block = first_block + blockIdx.x, lane = threadIdx.x % WARP;
    const unsigned matrix = block / groups, line = block % groups * WARPS + threadIdx.x / WARP;
    if (line >= lines.count) return;
    const uint4 starts = locate(batch, matrix % output.batches);
    const unsigned vector_start = lines_are_rows ? starts.y : starts.x, line_start = lines_are_rows ? starts.x : starts.y;
    const unsigned first = matrix / output.batches * output.split_len, end = min(first + output.split_len, lines.len);

    float totals[VECTORS] = {};
    for (unsigned start = first + lane * N; start < end; start += IN_FLIGHT * WARP * N) {
        Pack<B, N> packs[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            const unsigned inner = start + k * WARP * N;
            packs[k] = load_along<N>(matrix_data, lines, line_start, line, inner < end ? inner : lines.len);
        }
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            float sum = 0;
#pragma unroll
            for (int k = 0; k < IN_FLIGHT; k++) {
                const unsigned inner = start + k * WARP * N;
                const auto factors = load_along<N>(vector_data, vectors, vector_start, v, inner < end ? inner : lines.len);
#pragma unroll
                for (int j = 0; j < N; j++) sum = fmaf(packs[k][j], factors[j], sum);
            }
            totals[v] += sum;
        }
    }
    float lane_total = 0;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        const float total = lanes_sum<WARP>(totals[v]);
        if (lane == v) lane_total = total;
    }
    if (lane < vectors.count) store_gemv_sum(output, matrix, starts.z, lines_are_rows, line, lane, lane_total);
}

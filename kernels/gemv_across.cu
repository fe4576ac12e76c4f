// GEMV: the product of a few vectors and a matrix whose lines are side by side in memory, as in `x @ w` with row-major
// `w`.
//
// A block takes WARP * N adjacent lines of one split of the inner axis. Each lane reads N lines in one 128-bit load,
// the warps take turns along the inner axis, and their sums are added in shared memory.
//
// Expects: the element types A of the vectors and B of the matrix; VECTORS, the most vectors that there may be; THREADS
// of at least WARP * N; and `epilogue.cuh`.

constexpr unsigned WARPS = THREADS / WARP;
constexpr int N = WIDE<B>;
// The loads that a lane issues before it uses the first, to hide their latency. Chosen by reasoning, and not measured.
constexpr int IN_FLIGHT = 4;

extern "C" __global__ void __launch_bounds__(THREADS) gemv_across(unsigned first_block, const A* __restrict__ vector_data, const B* __restrict__ matrix_data, const Lines vectors, const Lines lines, const Walk batch, const ProductOutput output, unsigned lines_are_rows) {
    __shared__ float by_warp[WARPS][N][WARP + 1];
    const unsigned groups = (lines.count + WARP * N - 1) / (WARP * N), block = first_block + blockIdx.x;
    const unsigned matrix = block / groups, first_line = block % groups * WARP * N;
    const unsigned lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const uint4 starts = locate(batch, matrix % output.batches);
    const unsigned vector_start = lines_are_rows ? starts.y : starts.x, line_start = lines_are_rows ? starts.x : starts.y;
    const unsigned first = matrix / output.batches * output.split_len, end = min(first + output.split_len, lines.len);

    float totals[VECTORS][N] = {};
    for (unsigned inner = first + warp * IN_FLIGHT; inner < end; inner += WARPS * IN_FLIGHT) {
        Pack<B, N> packs[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) packs[k] = load_across<N>(matrix_data, lines, line_start, first_line + lane * N, inner + k);
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            const auto factors = load_along<IN_FLIGHT>(vector_data, vectors, vector_start, v, inner);
#pragma unroll
            for (int j = 0; j < N; j++) {
                float sum = 0;
#pragma unroll
                for (int k = 0; k < IN_FLIGHT; k++) sum = fmaf(packs[k][j], factors[k], sum);
                totals[v][j] += sum;
            }
        }
    }
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        if (v >= vectors.count) break;
#pragma unroll
        for (int j = 0; j < N; j++) by_warp[warp][j][lane] = totals[v][j];
        __syncthreads();
        if (threadIdx.x < WARP * N) {
            float total = 0;
#pragma unroll
            for (int k = 0; k < WARPS; k++) total += by_warp[k][threadIdx.x % N][threadIdx.x / N];
            store_gemv_sum(output, matrix, starts.z, lines_are_rows, first_line + threadIdx.x, v, total);
        }
        __syncthreads();
    }
}

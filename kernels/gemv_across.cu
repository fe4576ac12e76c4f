// The product of a few vectors and a matrix whose lines lie side by side in memory.
//
// A block takes WARP * N adjacent lines of one part. A lane reads N of them in one 128-bit load, the warps take
// turns along the inner axis, and their sums meet in shared memory.
// Defined: the element types A of the vectors and B of the matrix, and VECTORS, the most that there are.

constexpr unsigned THREADS = 256, WARPS = THREADS / WARP;
constexpr int N = WIDE<B>;
// Loads that a lane has under way at once.
constexpr int AHEAD = 4;

extern "C" __global__ void __launch_bounds__(THREADS) gemv_across(unsigned first_block, const A* __restrict__ vector_data, const B* __restrict__ matrix_data, const Lines vectors, const Lines lines, const Walk batch, const Result result, unsigned lines_are_rows) {
    __shared__ float by_warp[WARPS][N][WARP + 1];
    const unsigned groups = (lines.count + WARP * N - 1) / (WARP * N), block = first_block + blockIdx.x;
    const unsigned matrix = block / groups, first_line = block % groups * WARP * N;
    const unsigned lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const uint4 starts = locate(batch, matrix % result.batches);
    const unsigned vector_start = lines_are_rows ? starts.y : starts.x, line_start = lines_are_rows ? starts.x : starts.y;
    const unsigned first = matrix / result.batches * result.part_len, end = min(first + result.part_len, lines.len);

    float totals[VECTORS][N] = {};
    for (unsigned inner = first + warp * AHEAD; inner < end; inner += WARPS * AHEAD) {
        Pack<B, N> packs[AHEAD];
#pragma unroll
        for (int k = 0; k < AHEAD; k++) packs[k] = load_across<N>(matrix_data, lines, line_start, first_line + lane * N, inner + k);
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            const auto factors = load_along<AHEAD>(vector_data, vectors, vector_start, v, inner);
#pragma unroll
            for (int j = 0; j < N; j++) {
                float sum = 0;
#pragma unroll
                for (int k = 0; k < AHEAD; k++) sum = fmaf(packs[k][j], factors[k], sum);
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
            finish_one(result, matrix, starts.z, lines_are_rows, first_line + threadIdx.x, v, total);
        }
        __syncthreads();
    }
}

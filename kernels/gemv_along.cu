// The product of a few vectors and a matrix whose lines run along the inner axis, as a linear layer's weights do.
//
// A warp takes one line of one part, reads it once in 128-bit loads, and sums by shuffles.
// Defined: the element types A of the vectors and B of the matrix, and VECTORS, the most that there are.

constexpr unsigned THREADS = 128, WARPS = THREADS / WARP;
constexpr int N = WIDE<B>;
// Loads that a lane has under way at once.
constexpr int AHEAD = VECTORS == 1 ? 4 : 2;

extern "C" __global__ void __launch_bounds__(THREADS) gemv_along(unsigned first_block, const A* __restrict__ vector_data, const B* __restrict__ matrix_data, const Lines vectors, const Lines lines, const Walk batch, const Result result, unsigned lines_are_rows) {
    const unsigned groups = (lines.count + WARPS - 1) / WARPS, block = first_block + blockIdx.x, lane = threadIdx.x % WARP;
    const unsigned matrix = block / groups, line = block % groups * WARPS + threadIdx.x / WARP;
    if (line >= lines.count) return;
    const uint4 starts = locate(batch, matrix % result.batches);
    const unsigned vector_start = lines_are_rows ? starts.y : starts.x, line_start = lines_are_rows ? starts.x : starts.y;
    const unsigned first = matrix / result.batches * result.part_len, end = min(first + result.part_len, lines.len);

    float totals[VECTORS] = {};
    for (unsigned start = first + lane * N; start < end; start += AHEAD * WARP * N) {
        Pack<B, N> packs[AHEAD];
#pragma unroll
        for (int k = 0; k < AHEAD; k++) {
            const unsigned inner = start + k * WARP * N;
            packs[k] = load_along<N>(matrix_data, lines, line_start, line, inner < end ? inner : lines.len);
        }
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            float sum = 0;
#pragma unroll
            for (int k = 0; k < AHEAD; k++) {
                const unsigned inner = start + k * WARP * N;
                const auto factors = load_along<N>(vector_data, vectors, vector_start, v, inner < end ? inner : lines.len);
#pragma unroll
                for (int j = 0; j < N; j++) sum = fmaf(packs[k][j], factors[j], sum);
            }
            totals[v] += sum;
        }
    }
    float mine = 0;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        const float total = lanes_sum<WARP>(totals[v]);
        if (lane == v) mine = total;
    }
    if (lane < vectors.count) finish_one(result, matrix, starts.z, lines_are_rows, line, lane, mine);
}

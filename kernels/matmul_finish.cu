// Sums the F32 parts of a product and applies its epilogue. A thread takes four results of one row.
//
// `partials` holds `parts` copies of `row_count` rows, which count through the batch from `first_row`.
// It may be those rows of the result itself.

constexpr unsigned THREADS = 256;
// Parts are summed in runs, so that no serial sum is long.
constexpr unsigned RUN = 16;

extern "C" __global__ void __launch_bounds__(THREADS) matmul_finish(unsigned first_block, const F32* partials, unsigned parts, unsigned first_row, unsigned row_count, const Walk batch, const Result result) {
    const unsigned fours = (result.columns + 3) / 4, index = (first_block + blockIdx.x) * THREADS + threadIdx.x;
    const unsigned row = index / fours, column = index % fours * 4;
    if (row >= row_count) return;

    float sums[4] = {};
    for (unsigned first = 0; first < parts; first += RUN) {
        float run[4] = {};
        for (unsigned part = first; part < min(first + RUN, parts); part++) {
            const unsigned at = (part * row_count + row) * result.columns + column;
            const auto four = load<4>(partials, at, 1, result.columns - column, (unsigned long long)(partials + at) % 16 == 0);
#pragma unroll
            for (int k = 0; k < 4; k++) run[k] += four[k];
        }
#pragma unroll
        for (int k = 0; k < 4; k++) sums[k] += run[k];
    }
    const unsigned matrix = (first_row + row) / result.rows;
    const unsigned residual_start = result.residual_type == ABSENT ? 0 : locate(batch, matrix).z;
    finish(result, matrix, residual_start, first_row + row - matrix * result.rows, column, 4, sums);
}

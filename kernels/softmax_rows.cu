// softmax and log_softmax of rows of adjacent elements, with a team for each row. The team makes three passes: for the
// row's maximum m, for s = sum(exp(x - m)), and to store exp(x - m) / s or x - m - log(s).
//
// Expects: the element type A, IS_LOG, and `rows.cuh`.

// The error of the quick form is far below the last place of an F16 or a BF16.
INLINE float power(float shifted) { return sizeof(A) == 2 ? __expf(shifted) : expf(shifted); }

extern "C" __global__ void __launch_bounds__(THREADS) softmax_rows(unsigned first_block, const A* __restrict__ x, A* __restrict__ out, const Rows rows, const Walk lines) {
    const TeamMember me(first_block + blockIdx.x, rows.count);
    Row row(x, locate(lines, me.team).x, rows.len, me, rows.aligned);
    // `fmaxf` ignores a NaN, but the NaN still reaches every result through the sum.
    const auto greater = [](float a, float b) { return fmaxf(a, b); };
    float row_max[1] = {row.fold(-infinity(), [](float value) { return value; }, greater)};
    me.combine(row_max, greater);

    // The exponentials replace the elements that are kept, so that they are computed once.
    float sum[1] = {};
    row.each([&](float (&values)[N], unsigned, unsigned count, bool) {
        float of_pack = 0;
#pragma unroll
        for (int k = 0; k < N; k++) {
            const float term = power(values[k] - row_max[0]);
            if (k < count) of_pack += term;
            if (!IS_LOG) values[k] = term;
        }
        sum[0] += of_pack;
    });
    me.sum(sum);

    const float log_sum = logf(sum[0]), inverse = 1.0f / sum[0];
    row.each([&](float (&values)[N], unsigned at, unsigned count, bool is_kept) {
#pragma unroll
        for (int k = 0; k < N; k++) {
            const float shifted = values[k] - row_max[0];
            values[k] = IS_LOG ? shifted - log_sum : (is_kept ? values[k] : power(shifted)) * inverse;
        }
        store_results(out, me.team * rows.len + at, count, values);
    });
}

// softmax and log_softmax of rows of adjacent elements, with a team for each row. The team makes three passes: for the
// row's maximum m, for s = sum(exp(x - m)), and to store exp(x - m) / s or x - m - log(s).
//
// Expects: the element type A, and `rows.cuh`.

extern "C" __global__ void __launch_bounds__(THREADS) softmax_rows(unsigned first_block, const A* __restrict__ x, A* __restrict__ out, const Rows rows, const Walk lines, unsigned is_log) {
    const TeamMember me(first_block, rows);
    const Row row(x, locate(lines, me.team).x, rows.len, me, rows.aligned);
    // `fmaxf` ignores a NaN, but the NaN still reaches every result through the sum.
    const auto greater = [](float a, float b) { return fmaxf(a, b); };
    const float row_max = me.combine(row.fold(-infinity(), [](float value) { return value; }, greater), greater);
    const float sum = me.sum(row.sum([&](float value) { return expf(value - row_max); }));
    const float log_sum = logf(sum), inverse = 1.0f / sum;
    row.each([&](const Pack<A, N>& pack, unsigned at, unsigned count) {
        float results[N];
#pragma unroll
        for (int k = 0; k < N; k++) {
            const float shifted = pack[k] - row_max;
            results[k] = is_log ? shifted - log_sum : expf(shifted) * inverse;
        }
        store(out, me.team * rows.len + at, count, results);
    });
}

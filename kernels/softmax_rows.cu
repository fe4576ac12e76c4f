// softmax and log_softmax of rows of adjacent elements. Defined: the element type A.

extern "C" __global__ void __launch_bounds__(THREADS) softmax_rows(unsigned first_block, const A* __restrict__ x, A* __restrict__ out, const Rows rows, const Walk lines, unsigned is_log) {
    const Member me(first_block, rows);
    const Row row(x, locate(lines, me.team).x, rows.len, me, rows.aligned);
    // `fmaxf` passes over a NaN, which then reaches every result through the sum.
    const auto greater = [](float a, float b) { return fmaxf(a, b); };
    const float greatest = me.combine(row.fold(-infinity(), [](float value) { return value; }, greater), greater);
    const float sum = me.sum(row.sum([&](float value) { return expf(value - greatest); }));
    const float log_sum = logf(sum), inverse = 1.0f / sum;
    row.each([&](const Pack<A, N>& pack, unsigned at, unsigned count) {
        float results[N];
#pragma unroll
        for (int k = 0; k < N; k++) {
            const float shifted = pack[k] - greatest;
            results[k] = is_log ? shifted - log_sum : expf(shifted) * inverse;
        }
        store(out, me.team * rows.len + at, count, results);
    });
}

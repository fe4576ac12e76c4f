// Layer and RMS normalisation of rows of adjacent elements, with a team for each row.
//
// As in the shader, the variance comes from the corrected two-pass algorithm:
// 1. centre = mean(x), and error = mean(x - centre), which is the rounding error of the first mean.
// 2. variance = mean((x - centre)^2) - error^2.
// 3. y = (x - centre - error) / sqrt(variance + eps) * weight + bias.
//
// RMS normalisation skips step 1, and leaves both at 0.
//
// Expects: the element types A of the inputs and B of the result, and `rows.cuh`.

// A weight or a bias. It is absent if `data` is null.
struct Affine {
    const A* data;
    unsigned start, stride, aligned, unused;

    INLINE Pack<A, N> fetch(unsigned at, unsigned count) const { return load<N>(data, start + at * stride, stride, count, aligned); }
};

extern "C" __global__ void __launch_bounds__(THREADS) norm_rows(unsigned first_block, const A* __restrict__ x, B* __restrict__ out, const Rows rows, const Walk lines, const Affine weight, const Affine bias, unsigned is_centred, float eps) {
    const TeamMember me(first_block, rows);
    const Row row(x, locate(lines, me.team).x, rows.len, me, rows.aligned);
    const float len = float(rows.len);
    float centre = 0, error = 0;
    if (is_centred) {
        centre = me.sum(row.sum([](float value) { return value; })) / len;
        error = me.sum(row.sum([&](float value) { return value - centre; })) / len;
    }
    const float squares = me.sum(row.sum([&](float value) { return (value - centre) * (value - centre); }));
    const float variance = fmaf(-error, error, squares / len);
    const float scale = 1.0f / sqrtf((variance < 0 ? 0 : variance) + eps);
    row.each([&](const Pack<A, N>& pack, unsigned at, unsigned count) {
        const auto weights = weight.fetch(at, weight.data ? count : 0), biases = bias.fetch(at, bias.data ? count : 0);
        float results[N];
#pragma unroll
        for (int k = 0; k < N; k++) {
            results[k] = ((pack[k] - centre) - error) * scale;
            if (weight.data) results[k] *= weights[k];
            if (bias.data) results[k] += biases[k];
        }
        store(out, me.team * rows.len + at, count, results);
    });
}

// Layer and RMS normalisation of rows of adjacent elements, with a team for each row.
//
// As in the shader, the variance comes from the corrected two-pass algorithm:
// 1. centre = mean(x), and error = mean(x - centre), which is the rounding error of the first mean.
// 2. variance = mean((x - centre)^2) - error^2.
// 3. y = (x - centre - error) / sqrt(variance + eps) * weight + bias.
//
// RMS normalisation skips step 1, and leaves both at 0.
//
// Expects: the element types A of the inputs and B of the result; FORM, which is twice the number of parameters, plus 1
// for layer normalisation; and `rows.cuh`.

constexpr bool IS_CENTRED = FORM % 2, HAS_WEIGHT = FORM >= 2, HAS_BIAS = FORM >= 4;

// A weight or a bias.
struct Affine {
    const A* data;
    unsigned start, stride, aligned, unused;

    INLINE Pack<A, N> pack(unsigned at, unsigned end) const { return fetch<N>(data, start, at, end, stride, aligned); }
};

extern "C" __global__ void __launch_bounds__(THREADS) norm_rows(unsigned first_block, const A* __restrict__ x, B* __restrict__ out, const Rows rows, const Walk lines, const Affine weight, const Affine bias, float eps) {
    const TeamMember me(first_block + blockIdx.x, rows.count);
    // A layer's parameters have often left the cache since its last run. The first team is enough to bring them back.
    if (WHOLE && me.team == 0) {
#pragma unroll 1
        for (unsigned at = me.rank * N; at < rows.len; at += TEAM * N) {
            if (HAS_WEIGHT) prefetch(weight.data + weight.start + at);
            if (HAS_BIAS) prefetch(bias.data + bias.start + at);
        }
    }
    Row row(x, locate(lines, me.team).x, rows.len, me, rows.aligned);
    const float len = float(rows.len);
    float centre = 0, error = 0, variance;
    if (IS_CENTRED) {
        float total[1] = {row.sum([](float value) { return value; })};
        me.sum(total);
        centre = total[0] / len;
        float moments[2] = {
            row.sum([&](float value) { return value - centre; }),
            row.sum([&](float value) { return (value - centre) * (value - centre); }),
        };
        me.sum(moments);
        error = moments[0] / len, variance = fmaf(-error, error, moments[1] / len);
    } else {
        float squares[1] = {row.sum([](float value) { return value * value; })};
        me.sum(squares);
        variance = squares[0] / len;
    }
    const float scale = 1.0f / sqrtf((variance < 0 ? 0 : variance) + eps);
    row.each([&](float (&values)[N], unsigned at, unsigned count, bool) {
        const auto weights = weight.pack(at, HAS_WEIGHT ? rows.len : 0), biases = bias.pack(at, HAS_BIAS ? rows.len : 0);
#pragma unroll
        for (int k = 0; k < N; k++) {
            values[k] = ((values[k] - centre) - error) * scale;
            if (HAS_WEIGHT) values[k] *= weights[k];
            if (HAS_BIAS) values[k] += biases[k];
        }
        store_results(out, me.team * rows.len + at, count, values);
    });
}

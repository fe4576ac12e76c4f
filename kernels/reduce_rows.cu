// One pass of a reduction along adjacent elements. Each line is cut into chunks, and a team reduces one chunk to one
// value. The host repeats the pass until a line is one chunk. Here `rows` describes the chunks.
//
// Expects: the element type A; FOLD, one of the four values below; and `rows.cuh`.

enum { SUM, PRODUCT, MINIMUM, MAXIMUM };

INLINE float identity() { return FOLD == SUM ? -0.0f : FOLD == PRODUCT ? 1.0f : FOLD == MINIMUM ? infinity() : -infinity(); }

// Unlike `fminf` and `fmaxf`, the minimum and the maximum here propagate a NaN, and order -0 below 0.
INLINE float folded(float a, float b) {
    if (FOLD == SUM) return a + b;
    if (FOLD == PRODUCT) return a * b;
    const bool wins_tie = a == b && (__float_as_int(b) < 0) == (FOLD == MINIMUM);
    return b != b || wins_tie || (FOLD == MINIMUM ? b < a : b > a) ? b : a;
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce_rows(unsigned first_block, const A* __restrict__ x, void* out, Type out_type, const Rows rows, const Walk lines, unsigned line_len, float divisor) {
    const TeamMember me(first_block + blockIdx.x, rows.count);
    const unsigned chunks = (line_len + rows.len - 1) / rows.len, first = me.team % chunks * rows.len;
    Row row(x, locate(lines, me.team / chunks).x + first, min(rows.len, line_len - first), me, rows.aligned);
    const auto fold = [](float a, float b) { return folded(a, b); };
    float total[1] = {row.fold(identity(), [](float value) { return value; }, fold)};
    me.combine(total, fold);
    if (!me.is_real || me.rank > 0) return;
    const float results[4] = {total[0] / divisor};
    store_any(out, out_type, me.team, 1, results);
}

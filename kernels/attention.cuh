// What the attention kernels share: the division of work, masking, the online softmax, and the storing of results.
//
// The query heads that share a key head are stacked as the rows of one matrix, so that they read its keys and values
// once. Row `r` is query `r / group` of the group's head `r % group`. A block takes ROWS rows and one split of the keys.
// With several splits it stores partial results, which `attention_merge.cu` combines.
//
// An online softmax keeps, for each row, a running maximum m of its scores, the sum of exp(score - m), and the values
// weighted by the same terms. When m rises to m', both sums are rescaled by exp(m - m').
//
// The kernels' loops assume that all numbers are finite. A row for which that proves wrong is computed again, slowly,
// by `recompute_row`, which alone knows the op's rules for NaNs and infinities.
//
// Expects: the element type A, and the float mask's B; ROWS; IS_MERGE, in `attention_merge.cu`; and these:
// - HEAD: a multiple of 32 that is at least the size of a key and of a value.
// - ALIGNED: whether every line of q, k and v is whole aligned 16-byte vectors.
// - KEEPS and ADDS: whether there is a Bool mask, and a float mask.
// - MASK_ROWS: 0 if all rows have the same mask, 2 if they differ and are whole aligned pairs of elements, and otherwise 1.
// - SCALES: whether each product is scaled. If not, there is no mask and the scale is positive, so it can be applied for
//   free within the exponent.

constexpr unsigned WARPS = THREADS / WARP;
constexpr float LOG2_E = 1.44269504f, LOWEST = -3.40282347e38f;
// What a query's result is if its softmax is undefined. These are values of `UndefinedRows` in `src/op/attention.rs`.
constexpr unsigned ZEROS_IF_HIDDEN = 0, ZERO_WEIGHTS = 2;
// A partial result is HEAD values, then their maximum and their sum, and padding to a multiple of 16 bytes.
constexpr unsigned PARTIAL_LEN = HEAD + 4;

INLINE bool is_finite(float value) { return fabsf(value) < infinity(); }

// 2^x within 2 ulp, and 0 where that is subnormal.
INLINE float fast_exp2(float x) {
#ifdef __CUDACC_RTC__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return x < -126 ? 0 : exp2f(x);
#endif
}

// The greatest value among the lanes whose numbers differ only in the bits from FIRST to LAST.
template <unsigned FIRST, unsigned LAST> INLINE float butterfly_max(float value) {
#pragma unroll
    for (unsigned bit = FIRST; bit <= LAST; bit *= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
    return value;
}

template <unsigned FIRST, unsigned LAST> INLINE float butterfly_sum(float value) {
#pragma unroll
    for (unsigned bit = FIRST; bit <= LAST; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
    return value;
}

// The strides of an operand that is [batch, key heads, group, lines, inner].
struct HeadView {
    unsigned origin, batch_stride, head_stride, member_stride, line_stride, inner_stride;
};

// The one parameter of each kernel, which `src/backend/cuda/tuned/attention` builds.
struct Attention {
    const A *q_data, *k_data, *v_data;
    A* out_data;
    float* partials;
    // The two masks have the same strides, and start `added_shift` apart.
    const unsigned char* keep;
    const B* added;
    HeadView q, k, v, mask, out;
    // A block's number has these digits, from the lowest: the split, the matrix within a section, the tile of rows, and
    // the section. The last tiles come first, since with a causal mask they see the most keys.
    Divisor splits, section, tiles, key_heads, group;
    // With `is_causal`, query `i` sees the keys up to `i + keys - queries`.
    unsigned rows, queries, keys, size, value_size, split_len, is_causal, added_shift, undefined_rows;
    // `fill` is the score of a key that `keep` hides.
    float scale, query_scale, fill;
};

// N elements of a line of `len`, or zeros unless `is_inside`.
template <int N> INLINE Pack<A, N> load_line(const A* data, const HeadView& view, unsigned start, unsigned inner, unsigned len, bool is_inside) {
    if constexpr (ALIGNED) return is_inside && inner < len ? load<N>(data, start + inner, 1, N, true) : Pack<A, N>{};
    else return load<N>(data, start + inner * view.inner_stride, view.inner_stride, is_inside ? remaining(len, inner) : 0, false);
}

// One block's share of the op.
struct Job {
    const Attention& op;
    unsigned split, matrix, batch, head, first_row, first_key, end_key;

    INLINE Job(const Attention& op, unsigned block) : op(op) {
        split = op.splits.take(block);
        matrix = op.section.take(block);
        first_row = (op.tiles.value - 1 - op.tiles.take(block)) * ROWS;
        batch = matrix += block * op.section.value;
        head = op.key_heads.take(batch);
        first_key = split * op.split_len;
        end_key = first_key + op.split_len;
        end_key = keys_seen(ROWS - 1);
    }

    INLINE unsigned start(const HeadView& view) const { return view.origin + batch * view.batch_stride + head * view.head_stride; }

    // Where one of the block's rows starts in q, the mask or the result. Rows past the last count as the last.
    INLINE unsigned row_start(const HeadView& view, unsigned row) const {
        unsigned query = min(first_row + row, op.rows - 1);
        const unsigned member = op.group.take(query);
        return start(view) + member * view.member_stride + query * view.line_stride;
    }

    // One past the last key of this split that a row sees.
    INLINE unsigned keys_seen(unsigned row) const {
        unsigned query = min(first_row + row, op.rows - 1);
        op.group.take(query);
        return min(end_key, remaining(op.keys, op.is_causal ? op.queries - 1 - query : 0));
    }

    // exp(score - row_max), by the op's rules. A hidden score gives 0, even when the whole row is hidden.
    INLINE float weight(float score, float row_max) const {
        const bool is_zero = score == -infinity() || (op.undefined_rows == ZERO_WEIGHTS && row_max == infinity());
        return is_zero ? 0 : fast_exp2((score - row_max) * LOG2_E);
    }

    // Stores N adjacent results of a row, divided by the sum of its weights unless they are partial. If that sum is 0
    // they are NaN, unless `undefined_rows` asks for otherwise.
    template <int N> INLINE void store_results(unsigned row, unsigned column, float (&results)[N], float row_max, float sum) const {
        if (op.partials && !IS_MERGE) {
            float* partial = op.partials + ((matrix * op.rows + first_row + row) * op.splits.value + split) * PARTIAL_LEN;
            *(float4*)(partial + column) = make_float4(results[0], results[1], results[2], results[3]);
            if (column == 0) *(float2*)(partial + HEAD) = make_float2(row_max, sum);
            return;
        }
        const bool is_zero = sum == 0 && op.undefined_rows == ZEROS_IF_HIDDEN;
        const float factor = sum == 0 && op.undefined_rows == ZERO_WEIGHTS ? 1 : 1 / sum;
#pragma unroll
        for (int n = 0; n < N; n++) results[n] = is_zero ? 0 : results[n] * factor;
        store(op.out_data, row_start(op.out, row) + column, remaining(op.value_size, column), results);
    }

    // The score of one product, in the row whose masks start at `mask_start`.
    INLINE float masked(float product, unsigned mask_start, unsigned key) const {
        const unsigned at = mask_start + key * op.mask.inner_stride;
        const float added = ADDS ? B::decode(op.added[at + op.added_shift].bits) : 0;
        return !KEEPS || op.keep[at] ? fmaf(product, op.scale, added) : op.fill + added;
    }

    // Whether the masks leave a row any of the keys that this lane looks at. A warp looks at the whole split.
    INLINE bool sees_a_key(unsigned row) const {
        const unsigned end = keys_seen(row), mask_start = row_start(op.mask, row);
        bool sees = false;
#pragma unroll 1
        for (unsigned key = first_key + threadIdx.x % WARP; key < end; key += WARP) sees |= masked(0, mask_start, key) != -infinity();
        return sees;
    }

    // The warp computes and stores one row, straight from global memory. Each lane scores one key of 32, and then sums
    // four columns of the values.
    INLINE void recompute_row(unsigned row) const {
        const unsigned lane = threadIdx.x % WARP, end = keys_seen(row), q_start = row_start(op.q, row), mask_start = row_start(op.mask, row);
#pragma unroll 1
        for (unsigned column = 4 * lane; column - 4 * lane < HEAD; column += 4 * WARP) {
            float results[4] = {}, sum = 0, row_max = -infinity();
#pragma unroll 1
            for (unsigned first = first_key; first < end; first += WARP) {
                const unsigned key = min(first + lane, end - 1), k_start = start(op.k) + key * op.k.line_stride;
                float product = 0;
#pragma unroll 1
                for (unsigned inner = 0; inner < op.size; inner += 4) {
                    const auto left = load_line<4>(op.q_data, op.q, q_start, inner, op.size, true);
                    const auto right = load_line<4>(op.k_data, op.k, k_start, inner, op.size, true);
#pragma unroll
                    for (int n = 0; n < 4; n++) product = fmaf(left[n] * op.query_scale, right[n], product);
                }
                float score = masked(product, mask_start, key);
                // `fmaxf` ignores a NaN, so it becomes an infinity here, which `weight` can find in the row's maximum.
                if (op.undefined_rows == ZERO_WEIGHTS && score != score) score = infinity();
                if (first + lane >= end) score = -infinity();
                // A hidden key's value is left out, since its weight of 0 times a NaN would be NaN. Attention that was
                // fused from a model's own softmax and product must keep that NaN: see `skips_hidden_values` in the op.
                const bool is_skipped = op.undefined_rows == ZEROS_IF_HIDDEN && masked(0, mask_start, key) == -infinity();
                const unsigned used = __ballot_sync(ALL_LANES, first + lane < end && !is_skipped);
                const float new_max = fmaxf(row_max, butterfly_max<1, 16>(score)), own_weight = weight(score, new_max);
                float step[4] = {};
#pragma unroll 1
                for (unsigned rest = used; rest; rest &= rest - 1) {
                    const unsigned other = __ffs(rest) - 1, line = start(op.v) + (first + other) * op.v.line_stride;
                    const float other_weight = __shfl_sync(ALL_LANES, own_weight, other);
                    const auto values = load_line<4>(op.v_data, op.v, line, column, op.value_size, true);
#pragma unroll
                    for (int n = 0; n < 4; n++) step[n] = fmaf(other_weight, values[n], step[n]);
                }
                const float rescale = weight(row_max, new_max);
#pragma unroll
                for (int n = 0; n < 4; n++) results[n] = fmaf(results[n], rescale, step[n]);
                sum = fmaf(sum, rescale, butterfly_sum<1, 16>(own_weight));
                row_max = new_max;
            }
            if (column < HEAD) store_results(row, column, results, row_max, sum);
        }
    }
};

// The block's results in shared memory, as PARTS partial results for each row.
template <int PARTS> struct __align__(16) Staged {
    // The padding puts neighbouring rows on different banks.
    struct { float results[HEAD], row_max, sum, padding[6]; } at[PARTS][ROWS];

    // Combines the parts, and stores the rows. Each warp takes its share of them, which is at most 32.
    INLINE void finish(const Job& job) const {
        constexpr unsigned SHARE = (ROWS + WARPS - 1) / WARPS, VEC4S = HEAD / 4;
        const Attention& op = job.op;
        const unsigned first = threadIdx.x / WARP * SHARE, count = min(SHARE, remaining(min(unsigned(ROWS), op.rows - job.first_row), first));
        unsigned wrong_rows = 0, empty_rows = 0;
        __syncthreads();
#pragma unroll 1
        for (unsigned index = threadIdx.x % WARP; index < count * VEC4S; index += WARP) {
            const unsigned row = first + index / VEC4S, column = index % VEC4S * 4;
            float results[4] = {}, sum = 0, row_max = at[0][row].row_max;
#pragma unroll
            for (int part = 1; part < PARTS; part++) row_max = fmaxf(row_max, at[part][row].row_max);
#pragma unroll
            for (int part = 0; part < PARTS; part++) {
                const float factor = PARTS == 1 ? 1 : job.weight(at[part][row].row_max, row_max);
                const float4 vec4 = *(const float4*)&at[part][row].results[column];
                results[0] = fmaf(vec4.x, factor, results[0]), results[1] = fmaf(vec4.y, factor, results[1]);
                results[2] = fmaf(vec4.z, factor, results[2]), results[3] = fmaf(vec4.w, factor, results[3]);
                sum = fmaf(at[part][row].sum, factor, sum);
            }
            // The loops apply `query_scale` after the product, which may therefore have overflowed. That makes the sum NaN,
            // or 0 if all of the row's products became -inf.
            const bool may_overflow = op.query_scale != 1;
            const bool is_wrong = sum != sum ? may_overflow || op.undefined_rows == ZERO_WEIGHTS : !is_finite(results[0] + results[1] + results[2] + results[3]);
            wrong_rows |= unsigned(is_wrong) << index / VEC4S;
            empty_rows |= unsigned(may_overflow && sum == 0) << index / VEC4S;
            job.store_results(row, column, results, row_max, sum);
        }
        if (IS_MERGE || !__ballot_sync(ALL_LANES, wrong_rows | empty_rows)) return;
        __syncwarp();
#pragma unroll 1
        for (unsigned row = 0; row < count; row++) {
            const bool has_overflowed = __ballot_sync(ALL_LANES, empty_rows >> row & 1) && job.sees_a_key(first + row);
            if (__ballot_sync(ALL_LANES, has_overflowed || wrong_rows >> row & 1)) job.recompute_row(first + row);
        }
    }
};

// N adjacent elements that one load reads.
template <class T, int N> struct __align__(N * sizeof(T)) Run { T at[N]; };

// One thread's part in the online softmax: R rows that are ROW_STEP apart, and J keys of each step of the loop. Its keys
// come in runs of RUN, which start KEY_STEP apart.
template <int R, int ROW_STEP, int J, int RUN, int KEY_STEP> struct Softmax {
    static constexpr int MASKS = MASK_ROWS ? R : 1;
    // The running maximum may lag by this power of two, so that it seldom has to rise.
    static constexpr float SLACK = 4;

    const Job& job;
    float scale, to_exponent;
    unsigned seen[R], mask_starts[MASKS];
    float row_max[R], added[MASKS][J];
    bool is_kept[MASKS][J];

    INLINE Softmax(const Job& job, unsigned row) : job(job), scale(job.op.scale * job.op.query_scale) {
        to_exponent = SCALES ? LOG2_E : scale * LOG2_E;
#pragma unroll
        for (int i = 0; i < R; i++) seen[i] = job.keys_seen(row + i * ROW_STEP), row_max[i] = LOWEST;
#pragma unroll
        for (int i = 0; i < MASKS; i++) mask_starts[i] = job.row_start(job.op.mask, row + i * ROW_STEP);
    }

    static INLINE unsigned key_offset(int j) { return j / RUN * KEY_STEP + j % RUN; }

    // Starts to load the masks for the step in which the thread's first key is `key`.
    INLINE void load_masks(unsigned key) {
        const Attention& op = job.op;
        constexpr int N = MASK_ROWS == 2 ? RUN : 1;
#pragma unroll
        for (int n = 0; n < MASKS * J; n += N) {
            const unsigned at = mask_starts[n / J] + min(key + key_offset(n % J), op.keys - N) * (N > 1 ? 1 : op.mask.inner_stride);
            const auto keeps = KEEPS ? *(const Run<unsigned char, N>*)(op.keep + at) : Run<unsigned char, N>{};
            const auto addends = ADDS ? *(const Run<B, N>*)(op.added + (at + op.added_shift)) : Run<B, N>{};
#pragma unroll
            for (int k = 0; k < N; k++) is_kept[n / J][n % J + k] = keeps.at[k], added[n / J][n % J + k] = B::decode(addends.at[k].bits);
        }
    }

    // Turns the products of that step into scores.
    INLINE void apply_masks(float (&scores)[R][J], unsigned key) const {
#pragma unroll
        for (int n = 0; n < (SCALES ? R * J : 0); n++) {
            const int i = n / J, j = n % J;
            const float addend = ADDS ? added[i % MASKS][j] : 0;
            scores[i][j] = !KEEPS || is_kept[i % MASKS][j] ? fmaf(scores[i][j], scale, addend) : job.op.fill + addend;
        }
        // The first row sees the fewest keys.
        if (key + key_offset(J - 1) < seen[0]) return;
#pragma unroll
        for (int n = 0; n < R * J; n++) {
            if (key_offset(n % J) >= remaining(seen[n / J], key)) scores[n / J][n % J] = -infinity();
        }
    }

    // Raises the maxima if a score of the warp has left its own too far behind, and then calls `rescale(i, factor)` for
    // each row. The lanes of a row differ in the bits from FIRST to LAST.
    template <unsigned FIRST, unsigned LAST, class Rescale> INLINE void raise_max(const float (&scores)[R][J], Rescale rescale) {
        float step_max[R];
        bool is_behind = false;
#pragma unroll
        for (int i = 0; i < R; i++) {
            step_max[i] = row_max[i];
#pragma unroll
            for (int j = 0; j < J; j++) step_max[i] = fmaxf(step_max[i], scores[i][j]);
            is_behind |= (step_max[i] - row_max[i]) * to_exponent > SLACK;
        }
        if (!__ballot_sync(ALL_LANES, is_behind)) return;
#pragma unroll
        for (int i = 0; i < R; i++) {
            const float new_max = butterfly_max<FIRST, LAST>(step_max[i]);
            rescale(i, fast_exp2((row_max[i] - new_max) * to_exponent));
            row_max[i] = new_max;
        }
    }

    // The weight of a score of row `i`, times 2^shift.
    INLINE float weight(int i, float score, float shift = 0) const { return fast_exp2(fmaf(score - row_max[i], to_exponent, shift)); }

    INLINE float scaled_max(int i) const { return SCALES ? row_max[i] : row_max[i] * scale; }
};

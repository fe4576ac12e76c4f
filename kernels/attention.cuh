// What the two attention kernels share: masking, and the steps of an online softmax.
//
// An online softmax keeps, for each query, the running maximum m of its scores, the sum of exp(score - m), and the
// values weighted by the same terms. When m rises to m', both sums are rescaled by exp(m - m').
//
// Expects: the element type A; and HEAD, a power of two that is at least the size of a key and of a value.

// What a query's result is if its softmax is undefined. These are values of `UndefinedRows` in `src/op/attention.rs`.
constexpr unsigned ZEROS_IF_HIDDEN = 0, ZERO_WEIGHTS = 2;

struct Scoring {
    // The Bool mask and the float mask. Either may be null. They have the same strides, and start `added_shift` apart.
    const unsigned char* keep;
    const A* added;
    unsigned added_shift, mask_row_stride, mask_column_stride;
    // Query `i` sees the keys up to `i + keys - queries` if this is set.
    unsigned is_causal, queries, keys;
    // `fill` is the score of a key that `keep` hides.
    float scale, query_scale, fill;
    unsigned undefined_rows;

    // One past the last key that a query sees.
    INLINE unsigned keys_seen(unsigned query) const {
        return query >= queries ? 0 : is_causal ? remaining(keys, queries - 1 - query) : keys;
    }

    INLINE float score(unsigned mask_start, unsigned query, unsigned key, float product) const {
        if (key >= keys_seen(query)) return -infinity();
        const unsigned at = mask_start + query * mask_row_stride + key * mask_column_stride;
        const bool is_hidden = keep && !keep[at];
        const float value = is_hidden ? fill : product, factor = is_hidden ? 1.0f : scale;
        const float result = added ? fmaf(value, factor, A::decode(added[at + added_shift].bits)) : value * factor;
        // `fmaxf` ignores a NaN, so it becomes an infinity here, which `weight` can find in the row's maximum.
        return undefined_rows == ZERO_WEIGHTS && result != result ? infinity() : result;
    }

    // Whether a hidden key's value is left out of the result, since its weight of 0 times a NaN or an infinity would be
    // NaN. Attention that was fused from a model's own softmax and product must keep that NaN: see
    // `skips_hidden_values` in `src/op/attention.rs`.
    INLINE bool skips(unsigned mask_start, unsigned query, unsigned key) const {
        return undefined_rows == ZEROS_IF_HIDDEN && score(mask_start, query, key, 0) == -infinity();
    }

    // exp(score - row_max). A hidden score gives 0, even when the whole row is hidden, and a NaN score stays NaN.
    INLINE float weight(float score, float row_max) const {
        const bool is_zero = score == -infinity() || (undefined_rows == ZERO_WEIGHTS && row_max == infinity());
        return is_zero ? 0 : expf(score - row_max);
    }

    // Divides by the sum of the weights. If that is 0, the division gives NaN, unless `undefined_rows` asks for
    // otherwise.
    INLINE float normalized(float result, float sum) const {
        if (sum == 0 && undefined_rows == ZEROS_IF_HIDDEN) return 0;
        return sum == 0 && undefined_rows == ZERO_WEIGHTS ? result : result / sum;
    }
};

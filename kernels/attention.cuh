// What the attention kernels share: masks, and the weights of an online softmax.
// Defined: the element type A, and HEAD, which neither the keys' size nor the values' exceeds.

// What a query gives if its softmax is undefined. These are the values of `UndefinedRows` in `src/op/attention.rs`.
constexpr unsigned ZEROS_IF_HIDDEN = 0, ZERO_WEIGHTS = 2;

struct Scoring {
    // The Bool mask and the float mask. Either may be null. They have the same steps, and start `added_shift` apart.
    const unsigned char* keep;
    const A* added;
    unsigned added_shift, mask_row_step, mask_column_step;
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
        const unsigned at = mask_start + query * mask_row_step + key * mask_column_step;
        const bool is_hidden = keep && !keep[at];
        const float value = is_hidden ? fill : product, factor = is_hidden ? 1.0f : scale;
        const float result = added ? fmaf(value, factor, A::decode(added[at + added_shift].bits)) : value * factor;
        // fmaxf passes over a NaN, and `weight` must find it in the greatest score.
        return undefined_rows == ZERO_WEIGHTS && result != result ? infinity() : result;
    }

    // Whether a key's value is left out of the result, since its weight of 0 times a NaN or an infinity would be NaN.
    // As `skips_hidden_values` in `src/op/attention.rs` says, that is not so for a model's own softmax and product.
    INLINE bool skips(unsigned mask_start, unsigned query, unsigned key) const {
        return undefined_rows == ZEROS_IF_HIDDEN && score(mask_start, query, key, 0) == -infinity();
    }

    // exp(score - greatest), which is 0 for a hidden score even when all are. A NaN score stays NaN.
    INLINE float weight(float score, float greatest) const {
        const bool is_zero = score == -infinity() || (undefined_rows == ZERO_WEIGHTS && greatest == infinity());
        return is_zero ? 0 : expf(score - greatest);
    }

    // If all of a row's weights are 0, its result is 0 or NaN, and dividing that by the sum gives NaN.
    INLINE float normalized(float result, float sum) const {
        if (sum == 0 && undefined_rows == ZEROS_IF_HIDDEN) return 0;
        return sum == 0 && undefined_rows == ZERO_WEIGHTS ? result : result / sum;
    }
};

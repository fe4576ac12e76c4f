// What the attention kernels share: masks, and the weights of an online softmax.
// Defined: the element type A, and HEAD, which neither the keys' size nor the values' exceeds.

struct Scoring {
    const void* mask;
    Type mask_type;
    unsigned mask_row_step, mask_column_step;
    // Query `i` sees the keys up to `i + keys - queries` if this is set.
    unsigned is_causal, queries, keys;
    float scale;
    unsigned unused;

    // One past the last key that a query sees.
    INLINE unsigned keys_seen(unsigned query) const {
        return query >= queries ? 0 : is_causal ? remaining(keys, queries - 1 - query) : keys;
    }

    INLINE float score(unsigned mask_start, unsigned query, unsigned key, float product) const {
        if (key >= keys_seen(query)) return -infinity();
        const unsigned at = mask_start + query * mask_row_step + key * mask_column_step;
        if (mask_type == ABSENT) return product * scale;
        if (mask_type == TYPE_BOOL) return ((const unsigned char*)mask)[at] ? product * scale : -infinity();
        return fmaf(product, scale, A::decode(((const A*)mask)[at].bits));
    }
};

// exp(score - greatest), which is 0 for a hidden score even when all are. A NaN score stays NaN.
INLINE float weight(float score, float greatest) { return score == -infinity() ? 0 : expf(score - greatest); }

// A row with nothing to attend to has the sum 0, and gives zeros.
INLINE float normalized(float result, float sum) { return sum == 0 ? 0 : result / sum; }

// What the two attention kernels for the matrix units share: the softmax of a warp's fragments, and their staging.
//
// The fragments of a warp's scores become, in the same registers, those of the weights for the second product.
//
// Expects: `attention_stream.cuh` and its definitions; BLOCKS, the blocks that should fit on a multiprocessor; and
// NARROWS, if F32 operands are to be rounded to BF16 rather than to TF32.

// S is the type in which the units take the operands and the weights.
template <bool IS_NARROWED> struct Factor { using Type = A; };
template <> struct Factor<true> { using Type = BF16; };
using S = Factor<NARROWS>::Type;

// What `wgmma.cuh` expects, for the kernel that has it.
#define FORM WGMMA_FORM
#define TILE_COLUMNS KEYS
#define FROM_REGISTERS_COLUMNS HEAD

// A warp has this many tiles of 16 rows.
constexpr int M = ROWS / WARPS / 16;

// F16 has a short range, so its weights are multiplied by the largest power of two that the softmax's slack leaves room
// for. That keeps small weights from underflowing.
template <class T> constexpr int WEIGHT_SHIFT = 0;
template <> constexpr int WEIGHT_SHIFT<F16> = 11;

struct FragmentSoftmax : Softmax<2 * M, 8, KEYS / 4, 2, 8> {
    float scores[2 * M][KEYS / 4];

    static INLINE unsigned first_row() { return threadIdx.x / WARP * 16 * M + threadIdx.x % WARP / 4; }
    static INLINE unsigned first_column() { return threadIdx.x % 4 * 2; }

    INLINE explicit FragmentSoftmax(const Job& job) : Softmax(job, first_row()) {}

    INLINE void begin_step(unsigned key) { load_masks(key + first_column()); }

    // Makes the scores of the step that starts at `key`. See `raise_max` for `rescale`.
    template <class Rescale> INLINE void score(const float (&products)[M][KEYS / 8][4], unsigned key, Rescale rescale) {
#pragma unroll
        for (int n = 0; n < M * KEYS / 2; n++) {
            const int i = n / (KEYS / 4), j = n % (KEYS / 4);
            scores[i][j] = products[i / 2][j / 2][i % 2 * 2 + j % 2];
        }
        apply_masks(scores, key + first_column());
        raise_max<1, 2>(scores, rescale);
    }

    INLINE float shifted_weight(int i, int j) const { return weight(i, scores[i][j], WEIGHT_SHIFT<S>); }

    // Puts the thread's row `i` in shared memory, from the results of its tile and the sum of its shifted weights.
    INLINE void stage(Staged<1>& staged, int i, const float (*results)[4], float sum) const {
        constexpr float UNSHIFT = 1.0f / (1 << WEIGHT_SHIFT<S>);
        auto& row = staged.at[0][first_row() + 8 * i];
#pragma unroll
        for (int n = 0; n < HEAD / 8; n++) {
            *(float2*)&row.results[8 * n + first_column()] = make_float2(results[n][i % 2 * 2] * UNSHIFT, results[n][i % 2 * 2 + 1] * UNSHIFT);
        }
        if (first_column() == 0) row.row_max = scaled_max(i), row.sum = sum * UNSHIFT;
    }
};

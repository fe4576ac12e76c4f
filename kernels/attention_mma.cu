// Fused attention on the matrix units, in the manner of FlashAttention-2.
//
// Each warp takes M tiles of 16 rows. The fragments of its scores become, in the same registers, those of the weights
// for the second product. The weights are rounded to the operands' type, and their sum is one more product, with a
// column of ones, so that it is the sum of the rounded weights.
//
// Expects: `attention_stream.cuh` and its definitions; BLOCKS, the blocks that should fit on a multiprocessor; and
// NARROWS, if F32 operands are to be rounded to BF16 rather than to TF32.

template <bool IS_NARROWED> struct Factor { using Type = A; };
template <> struct Factor<true> { using Type = BF16; };
using S = Factor<NARROWS>::Type;

constexpr int M = ROWS / WARPS / 16, DEPTH = MMA_DEPTH<S>;
constexpr bool IS_TF32 = sizeof(S) == 4;
// F16 has a short range, so its weights are multiplied by the largest power of two that the softmax's slack leaves room
// for. That keeps small weights from underflowing.
template <class T> constexpr int WEIGHT_SHIFT = 0;
template <> constexpr int WEIGHT_SHIFT<F16> = 11;

union Shared {
    KeyStream<S> stream;
    Staged<1> staged;
};

INLINE void load_fragments(unsigned (&words)[4], const S* row) {
    load_matrices(words, row);
#pragma unroll
    for (int k = 0; k < (IS_TF32 ? 4 : 0); k++) words[k] = to_tf32(__uint_as_float(words[k]));
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attention_mma(unsigned first_block, const Attention op) {
    Shared& shared = dynamic_shared<Shared>();
    const Job job(op, first_block + blockIdx.x);
    shared.stream.start(job);
    const unsigned lane = threadIdx.x % WARP, group = lane / 4, member = lane % 4, warp_row = threadIdx.x / WARP * 16 * M;
    Softmax<2 * M, 8, KEYS / 4, 2, 8> softmax(job, warp_row + group);

    // The last tile of columns has the sums of the weights.
    float results[M][HEAD / 8 + 1][4] = {};
    for (unsigned step = 0, key = job.first_key; key < job.end_key; step++, key += KEYS) {
        softmax.load_masks(key + 2 * member);
        const auto& keys = shared.stream.wait_for_keys(job, step, key);
        float products[M][KEYS / 8][4] = {};
#pragma unroll
        for (int inner = 0; inner < HEAD; inner += DEPTH) {
            unsigned left[M][4], right[4];
#pragma unroll
            for (int m = 0; m < M; m++) load_fragments(left[m], &shared.stream.queries.at[warp_row + 16 * m + lane % 16][inner + lane / 16 * WIDE<S>]);
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2) {
                load_fragments(right, &keys.at[8 * n + lane / 16 * 8 + lane % 8][inner + lane / 8 % 2 * WIDE<S>]);
#pragma unroll
                for (int m = 0; m < M; m++) {
                    mma<S>(products[m][n], left[m], right[0], right[1]);
                    mma<S>(products[m][n + 1], left[m], right[2], right[3]);
                }
            }
        }
        const auto& values = shared.stream.wait_for_values(job, step, key);

        float scores[2 * M][KEYS / 4];
#pragma unroll
        for (int n = 0; n < M * KEYS / 2; n++) {
            const int i = n / (KEYS / 4), j = n % (KEYS / 4);
            scores[i][j] = products[i / 2][j / 2][i % 2 * 2 + j % 2];
        }
        softmax.apply_masks(scores, key + 2 * member);
        softmax.raise_max<1, 2>(scores, [&](int i, float factor) {
#pragma unroll
            for (int n = 0; n <= HEAD / 8; n++) results[i / 2][n][i % 2 * 2] *= factor, results[i / 2][n][i % 2 * 2 + 1] *= factor;
        });

#pragma unroll
        for (int inner = 0; inner < KEYS; inner += DEPTH) {
            unsigned left[M][4], right[4];
#pragma unroll
            for (int n = 0; n < 4 * M; n++) {
                const int i = n / 4 * 2 + n % 2, half = n / 2 % 2;
                const auto weight = [&](int j) { return softmax.weight(i, scores[i][inner / 4 + j], WEIGHT_SHIFT<S>); };
                // A lane has the scores of adjacent keys, so TF32 takes the even keys first, and then the odd ones.
                if constexpr (IS_TF32) left[n / 4][n % 4] = to_tf32(weight(half));
                else left[n / 4][n % 4] = pack_pair<S>(weight(2 * half), weight(2 * half + 1));
            }
#pragma unroll
            for (int n = 0; n < HEAD / 8; n += 2) {
                if constexpr (IS_TF32) {
#pragma unroll
                    for (int k = 0; k < 4; k++) right[k] = to_tf32(S::decode(values.at[inner + 2 * member + k % 2][8 * (n + k / 2) + group].bits));
                } else {
                    load_matrices_transposed(right, &values.at[inner + lane % 16][8 * n + lane / 16 * 8]);
                }
#pragma unroll
                for (int m = 0; m < M; m++) {
                    mma<S>(results[m][n], left[m], right[0], right[1]);
                    mma<S>(results[m][n + 1], left[m], right[2], right[3]);
                }
            }
            const unsigned ones = IS_TF32 ? F32::encode(1) : pack_pair<S>(1, 1);
#pragma unroll
            for (int m = 0; m < M; m++) mma<S>(results[m][HEAD / 8], left[m], ones, ones);
        }
    }

    __syncthreads();
    constexpr float UNSHIFT = 1.0f / (1 << WEIGHT_SHIFT<S>);
#pragma unroll
    for (int i = 0; i < 2 * M; i++) {
        auto& staged = shared.staged.at[0][warp_row + 8 * i + group];
#pragma unroll
        for (int n = 0; n < HEAD / 8; n++) {
            const float* pair = &results[i / 2][n][i % 2 * 2];
            *(float2*)&staged.results[8 * n + 2 * member] = make_float2(pair[0] * UNSHIFT, pair[1] * UNSHIFT);
        }
        if (member == 0) staged.row_max = softmax.scaled_max(i), staged.sum = results[i / 2][HEAD / 8][i % 2 * 2] * UNSHIFT;
    }
    shared.staged.finish(job);
}

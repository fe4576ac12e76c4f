// Fused attention on the matrix units, in the manner of FlashAttention-2.
//
// The sum of a row's weights is one more product, with a column of ones, so it is the sum of the rounded weights.
//
// Expects: `attention_units.cuh` and its definitions.

constexpr int DEPTH = MMA_DEPTH<S>;
constexpr bool IS_TF32 = sizeof(S) == 4;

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
    FragmentSoftmax softmax(job);

    // The last tile of columns has the sums of the weights.
    float results[M][HEAD / 8 + 1][4] = {};
    for (unsigned step = 0, key = job.first_key; key < job.end_key; step++, key += KEYS) {
        softmax.begin_step(key);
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
        softmax.score(products, key, [&](int i, float factor) {
#pragma unroll
            for (int n = 0; n <= HEAD / 8; n++) results[i / 2][n][i % 2 * 2] *= factor, results[i / 2][n][i % 2 * 2 + 1] *= factor;
        });

#pragma unroll
        for (int inner = 0; inner < KEYS; inner += DEPTH) {
            unsigned left[M][4], right[4];
#pragma unroll
            for (int n = 0; n < 4 * M; n++) {
                const int i = n / 4 * 2 + n % 2, half = n / 2 % 2;
                const auto weight = [&](int j) { return softmax.shifted_weight(i, inner / 4 + j); };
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
#pragma unroll
    for (int i = 0; i < 2 * M; i++) softmax.stage(shared.staged, i, results[i / 2], results[i / 2][HEAD / 8][i % 2 * 2]);
    shared.staged.finish(job);
}

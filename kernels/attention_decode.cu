// Fused attention for a few rows, as in decoding with a cache, where reading the keys and values is all the cost.
//
// A block's teams of LANES lanes take the keys in turn, with 128-bit loads. A team loads KEYS keys and their values before
// it uses the first, to hide their latency, and uses each for all of the block's rows. Each warp keeps an online softmax
// of its own, and those are combined at the end.
//
// Expects: `attention.cuh` and its definitions, with a HEAD that is a power of two; and KEYS.

constexpr int N = HEAD / WARP > WIDE<A> ? HEAD / WARP : WIDE<A>;
constexpr unsigned LANES = HEAD / N, TEAMS = THREADS / LANES;

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_decode(unsigned first_block, const Attention op) {
    auto& staged = dynamic_shared<Staged<WARPS>>();
    const Job job(op, first_block + blockIdx.x);
    const unsigned team = threadIdx.x / LANES, inner = threadIdx.x % LANES * N;
    Pack<A, N> queries[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; i++) queries[i] = load_line<N>(op.q_data, op.q, job.row_start(op.q, i), inner, op.size, true);
    // A lane past the end of the aligned lines loads their first vector, and a team past the last key loads that key.
    // Neither counts, and the loop is the faster for having no conditions on its loads.
    const unsigned key_inner = ALIGNED && inner >= op.size ? 0 : inner, value_inner = ALIGNED && inner >= op.value_size ? 0 : inner;
    const unsigned size = ALIGNED ? ~0u : op.size, value_size = ALIGNED ? ~0u : op.value_size;
    Softmax<ROWS, 1, KEYS, 1, TEAMS> softmax(job, 0);

    float results[ROWS][N] = {}, sums[ROWS] = {};
    for (unsigned first = job.first_key; first < job.end_key; first += KEYS * TEAMS) {
        Pack<A, N> keys[KEYS], values[KEYS];
#pragma unroll
        for (int j = 0; j < KEYS; j++) {
            const unsigned key = min(first + j * TEAMS + team, job.end_key - 1);
            keys[j] = load_line<N>(op.k_data, op.k, job.start(op.k) + key * op.k.line_stride, key_inner, size, true);
            values[j] = load_line<N>(op.v_data, op.v, job.start(op.v) + key * op.v.line_stride, value_inner, value_size, true);
        }
        softmax.load_masks(first + team);
        float scores[ROWS][KEYS];
#pragma unroll
        for (int m = 0; m < ROWS * KEYS; m++) {
            float product = 0;
#pragma unroll
            for (int n = 0; n < N; n++) product = fmaf(queries[m % ROWS][n], keys[m / ROWS][n], product);
            scores[m % ROWS][m / ROWS] = lanes_sum<LANES>(inner < op.size ? product : 0);
        }
        softmax.apply_masks(scores, first + team);
        softmax.raise_max<LANES, 16>(scores, [&](int i, float factor) {
            sums[i] *= factor;
#pragma unroll
            for (int n = 0; n < N; n++) results[i][n] *= factor;
        });
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            // Each step is summed on its own and then added to the total, which keeps a long sum accurate.
            float step_results[N] = {}, sum = 0;
#pragma unroll
            for (int j = 0; j < KEYS; j++) {
                const float weight = softmax.weight(i, scores[i][j]);
                sum += weight;
#pragma unroll
                for (int n = 0; n < N; n++) step_results[n] = fmaf(weight, values[j][n], step_results[n]);
            }
            sums[i] += sum;
#pragma unroll
            for (int n = 0; n < N; n++) results[i][n] += step_results[n];
        }
    }

#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        auto& own = staged.at[threadIdx.x / WARP][i];
#pragma unroll
        for (int n = 0; n < N; n++) {
            const float result = butterfly_sum<LANES, 16>(results[i][n]);
            if (threadIdx.x % WARP < LANES) own.results[inner + n] = result;
        }
        const float sum = butterfly_sum<LANES, 16>(sums[i]);
        if (threadIdx.x % WARP == 0) own.row_max = softmax.scaled_max(i), own.sum = sum;
    }
    staged.finish(job);
}

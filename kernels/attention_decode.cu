// Fused attention for a few queries, as in decoding with a cache, where reading the keys and values is all the cost.
//
// A block takes one query. Its teams of LANES lanes take the keys in turn, with one 128-bit load for each lane, and
// each team keeps an online softmax of its own. At the end the teams' results are rescaled to a common maximum, and
// added in shared memory.
//
// Expects: `attention.cuh` and its definitions, and THREADS of at least HEAD.

constexpr int N = WIDE<A>;
constexpr unsigned LANES = HEAD / N, TEAMS = THREADS / LANES;
// The keys that a team loads before it uses the first, to hide their latency. Chosen by reasoning, and not measured.
constexpr int IN_FLIGHT = 4;

extern "C" __global__ void __launch_bounds__(THREADS) attention_decode(unsigned first_block, const A* __restrict__ q_data, const A* __restrict__ k_data, const A* __restrict__ v_data, A* __restrict__ out, const Lines q, const Lines k, const Lines v, const Walk heads, const Scoring scoring) {
    __shared__ float team_results[TEAMS][HEAD], team_sums[TEAMS], team_max[TEAMS];
    const unsigned block = first_block + blockIdx.x, query = block % q.count, end = scoring.keys_seen(query);
    const unsigned team = threadIdx.x / LANES, inner = threadIdx.x % LANES * N;
    const uint4 starts = locate(heads, block / q.count);
    const auto q_pack = load_along<N>(q_data, q, starts.x, query, inner);

    float results[N] = {}, sum = 0, row_max = -infinity();
    for (unsigned first = 0; first < end; first += IN_FLIGHT * TEAMS) {
        Pack<A, N> keys[IN_FLIGHT], values[IN_FLIGHT];
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++) {
            const unsigned key = first + j * TEAMS + team;
            keys[j] = load_along<N>(k_data, k, starts.y, key < end ? key : k.count, inner);
            values[j] = load_along<N>(v_data, v, starts.z, key < end ? key : k.count, inner);
        }
        float scores[IN_FLIGHT], new_max = row_max;
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++) {
            float product = 0;
#pragma unroll
            for (int n = 0; n < N; n++) product = fmaf(q_pack[n] * scoring.query_scale, keys[j][n], product);
            scores[j] = scoring.score(starts.w, query, first + j * TEAMS + team, lanes_sum<LANES>(product));
            new_max = fmaxf(new_max, scores[j]);
        }
        float step_results[N] = {}, step_sum = 0;
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++) {
            const float weight = scoring.weight(scores[j], new_max);
            step_sum += weight;
            if (weight == 0 && scoring.skips(starts.w, query, first + j * TEAMS + team)) continue;
#pragma unroll
            for (int n = 0; n < N; n++) step_results[n] = fmaf(weight, values[j][n], step_results[n]);
        }
        const float rescale = scoring.weight(row_max, new_max);
#pragma unroll
        for (int n = 0; n < N; n++) results[n] = fmaf(results[n], rescale, step_results[n]);
        sum = fmaf(sum, rescale, step_sum);
        row_max = new_max;
    }

    if (inner == 0) team_max[team] = row_max;
    __syncthreads();
    float new_max = row_max;
    for (unsigned other = 0; other < TEAMS; other++) new_max = fmaxf(new_max, team_max[other]);
    const float weight = scoring.weight(row_max, new_max);
    if (inner == 0) team_sums[team] = sum * weight;
#pragma unroll
    for (int n = 0; n < N; n++) team_results[team][inner + n] = results[n] * weight;
    __syncthreads();
    if (threadIdx.x >= v.len) return;
    float result = 0, total = 0;
    for (unsigned other = 0; other < TEAMS; other++) result += team_results[other][threadIdx.x], total += team_sums[other];
    out[block * v.len + threadIdx.x].bits = A::encode(scoring.normalized(result, total));
}

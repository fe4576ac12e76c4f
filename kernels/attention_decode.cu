// Fused attention for a few queries, as in decoding with a cache, where reading the keys and values is all the cost.
//
// A block takes one query. Its teams of LANES lanes take the keys in turn, a 128-bit load for each lane, and each
// keeps a softmax of its own. Those are weighed together in shared memory at the end.

constexpr int N = WIDE<A>;
constexpr unsigned THREADS = 256, LANES = HEAD / N, TEAMS = THREADS / LANES;
// Keys whose loads a team has under way at once.
constexpr int AHEAD = 4;

extern "C" __global__ void __launch_bounds__(THREADS) attention_decode(unsigned first_block, const A* __restrict__ q_data, const A* __restrict__ k_data, const A* __restrict__ v_data, A* __restrict__ out, const Lines q, const Lines k, const Lines v, const Walk heads, const Scoring scoring) {
    __shared__ float team_results[TEAMS][HEAD], team_sums[TEAMS], team_greatest[TEAMS];
    const unsigned block = first_block + blockIdx.x, query = block % q.count, end = scoring.keys_seen(query);
    const unsigned team = threadIdx.x / LANES, inner = threadIdx.x % LANES * N;
    const uint4 starts = locate(heads, block / q.count);
    const auto mine = load_along<N>(q_data, q, starts.x, query, inner);

    float results[N] = {}, sum = 0, greatest = -infinity();
    for (unsigned first = 0; first < end; first += AHEAD * TEAMS) {
        Pack<A, N> keys[AHEAD], values[AHEAD];
#pragma unroll
        for (int j = 0; j < AHEAD; j++) {
            const unsigned key = first + j * TEAMS + team;
            keys[j] = load_along<N>(k_data, k, starts.y, key < end ? key : k.count, inner);
            values[j] = load_along<N>(v_data, v, starts.z, key < end ? key : k.count, inner);
        }
        float scores[AHEAD], most = greatest;
#pragma unroll
        for (int j = 0; j < AHEAD; j++) {
            float product = 0;
#pragma unroll
            for (int n = 0; n < N; n++) product = fmaf(mine[n] * scoring.query_scale, keys[j][n], product);
            scores[j] = scoring.score(starts.w, query, first + j * TEAMS + team, lanes_sum<LANES>(product));
            most = fmaxf(most, scores[j]);
        }
        float fresh[N] = {}, fresh_sum = 0;
#pragma unroll
        for (int j = 0; j < AHEAD; j++) {
            const float share = scoring.weight(scores[j], most);
            fresh_sum += share;
            if (share == 0 && scoring.skips(starts.w, query, first + j * TEAMS + team)) continue;
#pragma unroll
            for (int n = 0; n < N; n++) fresh[n] = fmaf(share, values[j][n], fresh[n]);
        }
        const float fade = scoring.weight(greatest, most);
#pragma unroll
        for (int n = 0; n < N; n++) results[n] = fmaf(results[n], fade, fresh[n]);
        sum = fmaf(sum, fade, fresh_sum);
        greatest = most;
    }

    if (inner == 0) team_greatest[team] = greatest;
    __syncthreads();
    float most = greatest;
    for (unsigned other = 0; other < TEAMS; other++) most = fmaxf(most, team_greatest[other]);
    const float share = scoring.weight(greatest, most);
    if (inner == 0) team_sums[team] = sum * share;
#pragma unroll
    for (int n = 0; n < N; n++) team_results[team][inner + n] = results[n] * share;
    __syncthreads();
    if (threadIdx.x >= v.len) return;
    float result = 0, total = 0;
    for (unsigned other = 0; other < TEAMS; other++) result += team_results[other][threadIdx.x], total += team_sums[other];
    out[block * v.len + threadIdx.x].bits = A::encode(scoring.normalized(result, total));
}

// Fused attention for many queries, in the manner of FlashAttention: the matrix of scores is never stored.
//
// A block keeps QUERIES queries in shared memory, and streams tiles of KEYS keys, and then their values, past them.
// Each group of LANES adjacent lanes shares ROWS queries. For each of those queries, a lane holds four of the tile's
// scores, and every LANES-th vec4 of the result.
//
// Expects: `attention.cuh` and its definitions, and THREADS of 128.

constexpr unsigned LANES = 8, KEYS = 4 * LANES, ROWS = HEAD > 64 ? 2 : 4;
constexpr unsigned QUERIES = THREADS / LANES * ROWS, VEC4S = HEAD / 4 / LANES;

// COUNT lines in shared memory. The four floats of padding put neighbouring lines on different banks.
template <int COUNT, int LEN> struct __align__(16) Tile {
    float at[COUNT][LEN + 4];

    INLINE void read(float (&vec4)[4], unsigned line, unsigned inner) const {
        const float4 wide = *(const float4*)&at[line][inner];
        vec4[0] = wide.x, vec4[1] = wide.y, vec4[2] = wide.z, vec4[3] = wide.w;
    }

    // The whole block copies lines from `first` on, times `factor`. Lines at or past `end` become zeros.
    INLINE void fill(const A* data, const Lines& lines, unsigned start, unsigned first, unsigned end, float factor = 1.0f) {
#pragma unroll 4
        for (unsigned index = threadIdx.x; index < COUNT * LEN / 4; index += THREADS) {
            const unsigned line = index / (LEN / 4), inner = index % (LEN / 4) * 4;
            const auto vec4 = load_along<4>(data, lines, start, first + line < end ? first + line : lines.count, inner);
            *(float4*)&at[line][inner] = make_float4(vec4[0] * factor, vec4[1] * factor, vec4[2] * factor, vec4[3] * factor);
        }
    }
};

// Shared memory allows few blocks on a multiprocessor, and saying so stops ptxas from spilling to fit more.
extern "C" __global__ void __launch_bounds__(THREADS, 2) attention_tiles(unsigned first_block, const A* __restrict__ q_data, const A* __restrict__ k_data, const A* __restrict__ v_data, A* __restrict__ out, const Lines q, const Lines k, const Lines v, const Walk heads, const Scoring scoring) {
    __shared__ Tile<QUERIES, HEAD> queries;
    __shared__ Tile<KEYS, HEAD> streamed;
    __shared__ Tile<QUERIES, KEYS> weights;
    const unsigned tiles = (q.count + QUERIES - 1) / QUERIES, block = first_block + blockIdx.x, matrix = block / tiles;
    // With a causal mask the last queries see the most keys, so their blocks are scheduled first.
    const unsigned first_query = (tiles - 1 - block % tiles) * QUERIES;
    const unsigned end = scoring.keys_seen(min(first_query + QUERIES, q.count) - 1);
    const unsigned lane = threadIdx.x % LANES, row = threadIdx.x / LANES * ROWS;
    const uint4 starts = locate(heads, matrix);
    queries.fill(q_data, q, starts.x, first_query, q.count, scoring.query_scale);

    float results[ROWS][VEC4S][4] = {}, sums[ROWS] = {}, row_max[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; i++) row_max[i] = -infinity();
    for (unsigned first_key = 0; first_key < end; first_key += KEYS) {
        streamed.fill(k_data, k, starts.y, first_key, end);
        __syncthreads();
        float scores[ROWS][4] = {};
#pragma unroll 2
        for (unsigned inner = 0; inner < q.len; inner += 4) {
            float left[ROWS][4], right[4];
#pragma unroll
            for (int i = 0; i < ROWS; i++) queries.read(left[i], row + i, inner);
#pragma unroll
            for (int j = 0; j < 4; j++) {
                streamed.read(right, lane + j * LANES, inner);
#pragma unroll
                for (int n = 0; n < 4 * ROWS; n++) scores[n / 4][j] = fmaf(left[n / 4][n % 4], right[n % 4], scores[n / 4][j]);
            }
        }
        __syncthreads();
        streamed.fill(v_data, v, starts.z, first_key, end);

        float rescales[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            float new_max = row_max[i], sum = 0;
#pragma unroll
            for (int j = 0; j < 4; j++) {
                scores[i][j] = scoring.score(starts.w, first_query + row + i, first_key + lane + j * LANES, scores[i][j]);
                new_max = fmaxf(new_max, scores[i][j]);
            }
#pragma unroll
            for (int distance = LANES / 2; distance > 0; distance /= 2) new_max = fmaxf(new_max, __shfl_xor_sync(ALL_LANES, new_max, distance));
#pragma unroll
            for (int j = 0; j < 4; j++) sum += weights.at[row + i][lane + j * LANES] = scoring.weight(scores[i][j], new_max);
            rescales[i] = scoring.weight(row_max[i], new_max);
            sums[i] = fmaf(sums[i], rescales[i], sum);
            row_max[i] = new_max;
        }
        __syncthreads();

        // Each tile is summed on its own and then added to the total, which keeps a long sum accurate.
        float step_results[ROWS][VEC4S][4] = {};
#pragma unroll 2
        for (unsigned key = 0; key < KEYS; key += 4) {
            float left[ROWS][4], right[4];
#pragma unroll
            for (int i = 0; i < ROWS; i++) weights.read(left[i], row + i, key);
#pragma unroll
            for (int m = 0; m < 4 * VEC4S; m++) {
                const int j = m / VEC4S, vec4 = m % VEC4S;
                streamed.read(right, key + j, (vec4 * LANES + lane) * 4);
#pragma unroll
                for (int n = 0; n < 4 * ROWS; n++) step_results[n / 4][vec4][n % 4] = fmaf(left[n / 4][j], right[n % 4], step_results[n / 4][vec4][n % 4]);
            }
        }
        // A NaN or an infinity among the values reaches every query's sums, even if its key is hidden, since 0 times it
        // is NaN. So one query's sums reveal it, and the tile is then summed again without the hidden keys.
        float total = 0;
#pragma unroll
        for (int n = 0; n < VEC4S * 4; n++) total += step_results[0][n / 4][n % 4];
        if (total - total != 0) {
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
#pragma unroll
                for (int n = 0; n < VEC4S * 4; n++) step_results[i][n / 4][n % 4] = 0;
#pragma unroll 1
                for (unsigned key = 0; key < KEYS; key++) {
                    if (scoring.skips(starts.w, first_query + row + i, first_key + key)) continue;
#pragma unroll
                    for (int n = 0; n < VEC4S * 4; n++) {
                        const float value = streamed.at[key][(n / 4 * LANES + lane) * 4 + n % 4];
                        step_results[i][n / 4][n % 4] = fmaf(weights.at[row + i][key], value, step_results[i][n / 4][n % 4]);
                    }
                }
            }
        }
#pragma unroll
        for (int n = 0; n < ROWS * VEC4S * 4; n++) {
            const int i = n / 4 / VEC4S, vec4 = n / 4 % VEC4S;
            results[i][vec4][n % 4] = fmaf(results[i][vec4][n % 4], rescales[i], step_results[i][vec4][n % 4]);
        }
        __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        const float sum = lanes_sum<LANES>(sums[i]);
        const unsigned query = first_query + row + i;
#pragma unroll
        for (int vec4 = 0; vec4 < VEC4S; vec4++) {
            const unsigned column = (vec4 * LANES + lane) * 4;
#pragma unroll
            for (int n = 0; n < 4; n++) results[i][vec4][n] = scoring.normalized(results[i][vec4][n], sum);
            if (query < q.count) store(out, (matrix * q.count + query) * v.len + column, remaining(v.len, column), results[i][vec4]);
        }
    }
}

// Fused attention for many queries: the scores are never stored.
//
// A block keeps QUERIES queries in shared memory, and streams the keys and then the values past them, KEYS at a time.
// LANES adjacent lanes share ROWS queries: each holds four scores of each, and every LANES-th four of its results.

constexpr unsigned THREADS = 128, LANES = 8, KEYS = 4 * LANES, ROWS = HEAD > 64 ? 2 : 4;
constexpr unsigned QUERIES = THREADS / LANES * ROWS, FOURS = HEAD / 4 / LANES;

// The spare four keep neighbouring lines on different banks.
template <int COUNT, int LEN> struct __align__(16) Tile {
    float at[COUNT][LEN + 4];

    INLINE void read(float (&four)[4], unsigned line, unsigned inner) const {
        const float4 wide = *(const float4*)&at[line][inner];
        four[0] = wide.x, four[1] = wide.y, four[2] = wide.z, four[3] = wide.w;
    }

    // Lines from `end` on are zeros.
    INLINE void fill(const A* data, const Lines& lines, unsigned start, unsigned first, unsigned end, float factor = 1.0f) {
#pragma unroll 4
        for (unsigned index = threadIdx.x; index < COUNT * LEN / 4; index += THREADS) {
            const unsigned line = index / (LEN / 4), inner = index % (LEN / 4) * 4;
            const auto four = load_along<4>(data, lines, start, first + line < end ? first + line : lines.count, inner);
            *(float4*)&at[line][inner] = make_float4(four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor);
        }
    }
};

// Shared memory allows few blocks on a multiprocessor, and saying so stops ptxas from spilling to fit more.
extern "C" __global__ void __launch_bounds__(THREADS, 2) attention_tiles(unsigned first_block, const A* __restrict__ q_data, const A* __restrict__ k_data, const A* __restrict__ v_data, A* __restrict__ out, const Lines q, const Lines k, const Lines v, const Walk heads, const Scoring scoring) {
    __shared__ Tile<QUERIES, HEAD> queries;
    __shared__ Tile<KEYS, HEAD> streamed;
    __shared__ Tile<QUERIES, KEYS> weights;
    const unsigned tiles = (q.count + QUERIES - 1) / QUERIES, block = first_block + blockIdx.x, matrix = block / tiles;
    // The last queries see the most keys, so they start first.
    const unsigned first_query = (tiles - 1 - block % tiles) * QUERIES;
    const unsigned end = scoring.keys_seen(min(first_query + QUERIES, q.count) - 1);
    const unsigned lane = threadIdx.x % LANES, row = threadIdx.x / LANES * ROWS;
    const uint4 starts = locate(heads, matrix);
    queries.fill(q_data, q, starts.x, first_query, q.count, scoring.query_scale);

    float results[ROWS][FOURS][4] = {}, sums[ROWS] = {}, greatest[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; i++) greatest[i] = -infinity();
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

        float fades[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            float most = greatest[i], sum = 0;
#pragma unroll
            for (int j = 0; j < 4; j++) {
                scores[i][j] = scoring.score(starts.w, first_query + row + i, first_key + lane + j * LANES, scores[i][j]);
                most = fmaxf(most, scores[i][j]);
            }
#pragma unroll
            for (int reach = LANES / 2; reach > 0; reach /= 2) most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, reach));
#pragma unroll
            for (int j = 0; j < 4; j++) sum += weights.at[row + i][lane + j * LANES] = scoring.weight(scores[i][j], most);
            fades[i] = scoring.weight(greatest[i], most);
            sums[i] = fmaf(sums[i], fades[i], sum);
            greatest[i] = most;
        }
        __syncthreads();

        // Summing each tile apart keeps a long sum accurate.
        float fresh[ROWS][FOURS][4] = {};
#pragma unroll 2
        for (unsigned key = 0; key < KEYS; key += 4) {
            float left[ROWS][4], right[4];
#pragma unroll
            for (int i = 0; i < ROWS; i++) weights.read(left[i], row + i, key);
#pragma unroll
            for (int m = 0; m < 4 * FOURS; m++) {
                const int j = m / FOURS, four = m % FOURS;
                streamed.read(right, key + j, (four * LANES + lane) * 4);
#pragma unroll
                for (int n = 0; n < 4 * ROWS; n++) fresh[n / 4][four][n % 4] = fmaf(left[n / 4][j], right[n % 4], fresh[n / 4][four][n % 4]);
            }
        }
        // A value that is not finite shows in every query's sums, even where its key is hidden. Then the tile is summed
        // again, without the hidden keys.
        float total = 0;
#pragma unroll
        for (int n = 0; n < FOURS * 4; n++) total += fresh[0][n / 4][n % 4];
        if (total - total != 0) {
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
#pragma unroll
                for (int n = 0; n < FOURS * 4; n++) fresh[i][n / 4][n % 4] = 0;
#pragma unroll 1
                for (unsigned key = 0; key < KEYS; key++) {
                    if (scoring.skips(starts.w, first_query + row + i, first_key + key)) continue;
#pragma unroll
                    for (int n = 0; n < FOURS * 4; n++) {
                        const float value = streamed.at[key][(n / 4 * LANES + lane) * 4 + n % 4];
                        fresh[i][n / 4][n % 4] = fmaf(weights.at[row + i][key], value, fresh[i][n / 4][n % 4]);
                    }
                }
            }
        }
#pragma unroll
        for (int n = 0; n < ROWS * FOURS * 4; n++) {
            const int i = n / 4 / FOURS, four = n / 4 % FOURS;
            results[i][four][n % 4] = fmaf(results[i][four][n % 4], fades[i], fresh[i][four][n % 4]);
        }
        __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        const float sum = lanes_sum<LANES>(sums[i]);
        const unsigned query = first_query + row + i;
#pragma unroll
        for (int four = 0; four < FOURS; four++) {
            const unsigned column = (four * LANES + lane) * 4;
#pragma unroll
            for (int n = 0; n < 4; n++) results[i][four][n] = scoring.normalized(results[i][four][n], sum);
            if (query < q.count) store(out, (matrix * q.count + query) * v.len + column, remaining(v.len, column), results[i][four]);
        }
    }
}

// Fused attention for many queries in F32 arithmetic, in the manner of FlashAttention.
//
// Each team of LANES lanes shares R rows. For each of those rows, a lane holds every LANES-th score of the step, and every
// LANES-th vec4 of the result. The weights pass from the first product to the second through shared memory.
//
// The lanes of two teams alternate, because a 128-bit load from shared memory takes half the time when neighbouring lanes
// ask for the same address.
//
// Expects: `attention_stream.cuh` and its definitions; TEAM, the lanes in a team, which is 8 or 16; and BLOCKS, the blocks that should fit on
// a multiprocessor.

constexpr int LANES = TEAM, TEAMS = WARP / LANES, R = ROWS / WARPS / TEAMS, J = KEYS / LANES, VEC4S = HEAD / 4 / LANES;

union Shared {
    struct {
        KeyStream<F32> stream;
        float weights[ROWS][KEYS + LANES];
    } loop;
    Staged<1> staged;
};

INLINE void read(float (&vec4)[4], const void* shared) {
    const float4 wide = *(const float4*)shared;
    vec4[0] = wide.x, vec4[1] = wide.y, vec4[2] = wide.z, vec4[3] = wide.w;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attention_tiles(unsigned first_block, const Attention op) {
    Shared& shared = dynamic_shared<Shared>();
    auto& stream = shared.loop.stream;
    const Job job(op, first_block + blockIdx.x);
    stream.start(job);
    const unsigned lane = threadIdx.x / 2 % LANES, team = threadIdx.x % WARP / (2 * LANES) * 2 + threadIdx.x % 2;
    const unsigned row = threadIdx.x / WARP * TEAMS * R + team;
    Softmax<R, TEAMS, J, 1, LANES> softmax(job, row);

    float results[R][VEC4S * 4] = {}, sums[R] = {};
    for (unsigned step = 0, key = job.first_key; key < job.end_key; step++, key += KEYS) {
        softmax.load_masks(key + lane);
        const auto& keys = stream.wait_for_keys(job, step, key);
        float scores[R][J] = {};
#pragma unroll 4
        for (unsigned inner = 0; inner < HEAD; inner += 4) {
            float left[4], right[J][4];
#pragma unroll
            for (int j = 0; j < J; j++) read(right[j], &keys.at[lane + j * LANES][inner]);
#pragma unroll
            for (int i = 0; i < R; i++) {
                read(left, &stream.queries.at[row + i * TEAMS][inner]);
#pragma unroll
                for (int n = 0; n < 4 * J; n++) scores[i][n % J] = fmaf(left[n / J], right[n % J][n / J], scores[i][n % J]);
            }
        }
        const auto& values = stream.wait_for_values(job, step, key);

        softmax.apply_masks(scores, key + lane);
        softmax.raise_max<2, LANES>(scores, [&](int i, float factor) {
            sums[i] *= factor;
#pragma unroll
            for (int n = 0; n < VEC4S * 4; n++) results[i][n] *= factor;
        });
#pragma unroll
        for (int i = 0; i < R; i++) {
            float sum = 0;
#pragma unroll
            for (int j = 0; j < J; j++) sum += shared.loop.weights[row + i * TEAMS][lane + j * LANES] = softmax.weight(i, scores[i][j]);
            sums[i] += sum;
        }
        __syncwarp();

        // Each step is summed on its own and then added to the total, which keeps a long sum accurate.
        float step_results[R][VEC4S * 4] = {};
#pragma unroll 2
        for (unsigned inner = 0; inner < KEYS; inner += 4) {
            float left[R][4], right[4];
#pragma unroll
            for (int i = 0; i < R; i++) read(left[i], &shared.loop.weights[row + i * TEAMS][inner]);
#pragma unroll
            for (int m = 0; m < 4 * VEC4S; m++) {
                const int j = m / VEC4S, vec4 = m % VEC4S;
                read(right, &values.at[inner + j][(vec4 * LANES + lane) * 4]);
#pragma unroll
                for (int n = 0; n < 4 * R; n++) step_results[n / 4][4 * vec4 + n % 4] = fmaf(left[n / 4][j], right[n % 4], step_results[n / 4][4 * vec4 + n % 4]);
            }
        }
#pragma unroll
        for (int n = 0; n < R * VEC4S * 4; n++) results[n % R][n / R] += step_results[n % R][n / R];
    }

    __syncthreads();
#pragma unroll
    for (int i = 0; i < R; i++) {
        auto& staged = shared.staged.at[0][row + i * TEAMS];
#pragma unroll
        for (int vec4 = 0; vec4 < VEC4S; vec4++) {
            const float* own = &results[i][4 * vec4];
            *(float4*)&staged.results[(vec4 * LANES + lane) * 4] = make_float4(own[0], own[1], own[2], own[3]);
        }
        const float sum = butterfly_sum<2, LANES>(sums[i]);
        if (lane == 0) staged.row_max = softmax.scaled_max(i), staged.sum = sum;
    }
    shared.staged.finish(job);
}

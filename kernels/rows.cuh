// For kernels in which a team of threads sweeps a row of adjacent elements, of the defined type A.
//
// A team is a power of two of threads, from one to the whole block. Each keeps its first few packs in registers,
// so a row of up to THREADS * KEPT packs is read from memory once however often it is swept.

constexpr unsigned THREADS = 256;
constexpr int N = WIDE<A>, KEPT = 4;

struct Rows {
    unsigned count, len, team_size, aligned;
};

struct Member {
    // Past the last row the team is not real: it has no elements, and still meets every shuffle and barrier.
    unsigned team, rank, team_size;
    bool is_real;

    INLINE Member(unsigned first_block, const Rows& rows)
        : team((first_block + blockIdx.x) * (THREADS / rows.team_size) + threadIdx.x / rows.team_size),
          rank(threadIdx.x & (rows.team_size - 1)), team_size(rows.team_size), is_real(team < rows.count) {}

    // Combines the team's values as a tree, for every member.
    template <class Fold> INLINE float combine(float value, Fold fold) const {
        __shared__ float by_warp[THREADS / WARP];
        for (unsigned reach = min(team_size, WARP) / 2; reach > 0; reach /= 2) {
            value = fold(value, __shfl_xor_sync(ALL_LANES, value, reach));
        }
        if (team_size <= WARP) return value;
        const unsigned warps = team_size / WARP;
        if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = value;
        __syncthreads();
        value = by_warp[(threadIdx.x - rank) / WARP + (rank & (warps - 1))];
        __syncthreads();
        for (unsigned reach = warps / 2; reach > 0; reach /= 2) value = fold(value, __shfl_xor_sync(ALL_LANES, value, reach));
        return value;
    }

    INLINE float sum(float value) const {
        return combine(value, [](float a, float b) { return a + b; });
    }
};

// One member's share of a row.
struct Row {
    const A* data;
    unsigned start, len, first, step;
    bool aligned;
    Pack<A, N> kept[KEPT];

    INLINE Row(const A* data, unsigned start, unsigned len, const Member& me, bool aligned)
        : data(data), start(start), len(me.is_real ? len : 0), first(me.rank * N), step(me.team_size * N), aligned(aligned) {
#pragma unroll
        for (int k = 0; k < KEPT; k++) kept[k] = fetch(first + k * step);
    }

    INLINE Pack<A, N> fetch(unsigned at) const { return load<N>(data, start + at, 1, remaining(len, at), aligned); }

    // Calls `visit` with each pack, its position in the row, and the number of elements from there on.
    template <class Visit> INLINE void each(Visit visit) const {
#pragma unroll
        for (int k = 0; k < KEPT; k++) {
            const unsigned at = first + k * step;
            if (at < len) visit(kept[k], at, len - at);
        }
#pragma unroll 2
        for (unsigned at = first + KEPT * step; at < len; at += step) visit(fetch(at), at, len - at);
    }

    // Folds `map` of this member's elements, a pack at a time so that the serial fold is short.
    template <class Map, class Fold> INLINE float fold(float identity, Map map, Fold fold) const {
        float total = identity;
        each([&](const Pack<A, N>& pack, unsigned, unsigned count) {
            float part = map(pack[0]);
#pragma unroll
            for (int k = 1; k < N; k++) {
                if (k < count) part = fold(part, map(pack[k]));
            }
            total = fold(total, part);
        });
        return total;
    }

    template <class Map> INLINE float sum(Map map) const {
        return fold(0.0f, map, [](float a, float b) { return a + b; });
    }
};

// What the kernels share in which a team of threads passes over a row of adjacent elements.
//
// A team is a power of two of threads, from one to the whole block. Each thread keeps its first KEPT packs in
// registers, so a row of up to THREADS * KEPT packs is read from memory once, however many passes the kernel makes.
//
// Expects: the element type A, and THREADS, a power of two from WARP to 1024.

constexpr int N = WIDE<A>, KEPT = 4;

struct Rows {
    unsigned count, len, team_size, aligned;
};

// This thread's team, which is also the index of its row, and its rank within the team.
struct TeamMember {
    // A team past the last row has no elements, but must still take part in every shuffle and barrier.
    unsigned team, rank, team_size;
    bool has_row;

    INLINE TeamMember(unsigned first_block, const Rows& rows)
        : team((first_block + blockIdx.x) * (THREADS / rows.team_size) + threadIdx.x / rows.team_size),
          rank(threadIdx.x & (rows.team_size - 1)), team_size(rows.team_size), has_row(team < rows.count) {}

    // Reduces the team's values as a tree, first within warps and then across them. Every member gets the result.
    template <class Fold> INLINE float combine(float value, Fold fold) const {
        __shared__ float by_warp[THREADS / WARP];
        for (unsigned distance = min(team_size, WARP) / 2; distance > 0; distance /= 2) {
            value = fold(value, __shfl_xor_sync(ALL_LANES, value, distance));
        }
        if (team_size <= WARP) return value;
        const unsigned warps = team_size / WARP;
        if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = value;
        __syncthreads();
        value = by_warp[(threadIdx.x - rank) / WARP + (rank & (warps - 1))];
        __syncthreads();
        for (unsigned distance = warps / 2; distance > 0; distance /= 2) value = fold(value, __shfl_xor_sync(ALL_LANES, value, distance));
        return value;
    }

    INLINE float sum(float value) const {
        return combine(value, [](float a, float b) { return a + b; });
    }
};

// One member's share of a row: every `team_size`-th pack, starting from its rank.
struct Row {
    const A* data;
    unsigned start, len, first, stride;
    bool aligned;
    Pack<A, N> kept[KEPT];

    INLINE Row(const A* data, unsigned start, unsigned len, const TeamMember& me, bool aligned)
        : data(data), start(start), len(me.has_row ? len : 0), first(me.rank * N), stride(me.team_size * N), aligned(aligned) {
#pragma unroll
        for (int k = 0; k < KEPT; k++) kept[k] = fetch(first + k * stride);
    }

    INLINE Pack<A, N> fetch(unsigned at) const { return load<N>(data, start + at, 1, remaining(len, at), aligned); }

    // Calls `visit` with each pack, its position in the row, and the number of elements from there on.
    template <class Visit> INLINE void each(Visit visit) const {
#pragma unroll
        for (int k = 0; k < KEPT; k++) {
            const unsigned at = first + k * stride;
            if (at < len) visit(kept[k], at, len - at);
        }
#pragma unroll 2
        for (unsigned at = first + KEPT * stride; at < len; at += stride) visit(fetch(at), at, len - at);
    }

    // Folds `map(element)` over this member's elements. Each pack is folded on its own first, which shortens the serial
    // chain.
    template <class Map, class Fold> INLINE float fold(float identity, Map map, Fold fold) const {
        float total = identity;
        each([&](const Pack<A, N>& pack, unsigned, unsigned count) {
            float of_pack = map(pack[0]);
#pragma unroll
            for (int k = 1; k < N; k++) {
                if (k < count) of_pack = fold(of_pack, map(pack[k]));
            }
            total = fold(total, of_pack);
        });
        return total;
    }

    template <class Map> INLINE float sum(Map map) const {
        return fold(0.0f, map, [](float a, float b) { return a + b; });
    }
};

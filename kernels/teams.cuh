// Divides a block into teams of TEAM adjacent threads, each of which works along one line of elements.
//
// Expects: TEAM and THREADS, which are powers of two, with THREADS at least TEAM and WARP; and WHOLE, which promises
// that every line is made of whole, aligned packs.

constexpr unsigned TEAMS = THREADS / TEAM;

// This thread's team, which is also the index of its line, and its rank within the team.
struct TeamMember {
    unsigned team, rank;
    // A team past the last line has no elements, but must still take part in every shuffle and barrier.
    bool is_real;

    // `block` counts from the first of those that share `teams` teams.
    INLINE TeamMember(unsigned block, unsigned teams)
        : team(block * TEAMS + threadIdx.x / TEAM), rank(threadIdx.x % TEAM), is_real(team < teams) {}

    // Reduces each of the values over the team as a tree, first within warps and then across them. Every member gets the
    // results.
    template <int COUNT, class Fold> INLINE void combine(float (&values)[COUNT], Fold fold) const {
        across_lanes<TEAM < WARP ? TEAM : WARP>(values, fold);
        if constexpr (TEAM > WARP) {
            __shared__ float by_warp[COUNT][THREADS / WARP];
#pragma unroll
            for (int k = 0; k < COUNT; k++) {
                if (threadIdx.x % WARP == 0) by_warp[k][threadIdx.x / WARP] = values[k];
            }
            __syncthreads();
#pragma unroll
            for (int k = 0; k < COUNT; k++) values[k] = by_warp[k][(threadIdx.x - rank) / WARP + rank % (TEAM / WARP)];
            __syncthreads();
            across_lanes<TEAM / WARP>(values, fold);
        }
    }

    template <int COUNT> INLINE void sum(float (&values)[COUNT]) const {
        combine(values, [](float a, float b) { return a + b; });
    }

    template <int LANES, int COUNT, class Fold> static INLINE void across_lanes(float (&values)[COUNT], Fold fold) {
#pragma unroll
        for (int distance = LANES / 2; distance > 0; distance /= 2) {
#pragma unroll
            for (int k = 0; k < COUNT; k++) values[k] = fold(values[k], __shfl_xor_sync(ALL_LANES, values[k], distance));
        }
    }
};

// The N elements from `at` of the line at `start`, with zeros from `end` on. The arguments after that are as for `load`.
template <int N, class T>
INLINE Pack<T, N> fetch(const T* data, unsigned start, unsigned at, unsigned end, unsigned stride, bool aligned) {
    if (WHOLE) return load<N>(data + start + at, 0, 1, at < end ? N : 0, true);
    return load<N>(data, start + at * stride, stride, remaining(end, at), aligned);
}

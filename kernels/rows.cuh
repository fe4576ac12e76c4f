// What the kernels share in which a team of threads passes over a row of adjacent elements.
//
// Each thread keeps its first KEPT packs in registers, so a row of up to TEAM * KEPT packs is read from memory once,
// however many passes the kernel makes. LONG says that a row has more, which each pass reads again.
//
// Expects: the element type A, KEPT, LONG and `teams.cuh`.

constexpr int N = WIDE<A>;

struct Rows {
    unsigned count, len, aligned;
};

// One member's share of a row: every TEAM-th pack, starting from its rank.
struct Row {
    const A* data;
    unsigned start, len, first;
    bool aligned;
    float kept[KEPT][N];

    INLINE Row(const A* data, unsigned start, unsigned len, const TeamMember& me, bool aligned)
        : data(data), start(start), len(me.is_real ? len : 0), first(me.rank * N), aligned(aligned) {
#pragma unroll
        for (int k = 0; k < KEPT; k++) read(kept[k], first + k * TEAM * N);
    }

    INLINE void read(float (&values)[N], unsigned at) const {
        const auto pack = fetch<N>(data, start, at, len, 1, aligned);
#pragma unroll
        for (int k = 0; k < N; k++) values[k] = pack[k];
    }

    // Calls `visit` with the values of each pack, its position in the row, the number of elements from there on, and
    // whether the pack is kept. The next pass sees any change to the values of a kept pack.
    template <class Visit> INLINE void each(Visit visit) {
#pragma unroll
        for (int k = 0; k < KEPT; k++) {
            const unsigned at = first + k * TEAM * N;
            if (at < len) visit(kept[k], at, WHOLE ? N : len - at, true);
        }
#pragma unroll 2
        for (unsigned at = first + KEPT * TEAM * N; LONG && at < len; at += TEAM * N) {
            float values[N];
            read(values, at);
            visit(values, at, WHOLE ? N : len - at, false);
        }
    }

    // Folds `map(element)` over this member's elements. Each pack is folded on its own first, which shortens the serial
    // chain.
    template <class Map, class Fold> INLINE float fold(float identity, Map map, Fold fold) {
        float total = identity;
        each([&](float (&values)[N], unsigned, unsigned count, bool) {
            float of_pack = map(values[0]);
#pragma unroll
            for (int k = 1; k < N; k++) {
                if (k < count) of_pack = fold(of_pack, map(values[k]));
            }
            total = fold(total, of_pack);
        });
        return total;
    }

    template <class Map> INLINE float sum(Map map) {
        return fold(0.0f, map, [](float a, float b) { return a + b; });
    }
};

// Stores a pack of results in a dense output. With WHOLE, the mask only tells the compiler that the pack is aligned.
template <class T> INLINE void store_results(T* out, unsigned at, unsigned count, const float (&results)[N]) {
    store(out, WHOLE ? at & ~(N - 1u) : at, count, results);
}

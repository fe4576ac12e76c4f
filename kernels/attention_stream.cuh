// How the tiled attention kernels bring their operands into shared memory.
//
// A block keeps its queries there, and streams tiles of KEYS keys and their values past them.
//
// Expects: `mma.cuh`, `attention.cuh` and their definitions; KEYS; and STAGES.

// 16 bytes of S elements, from as many of the operands' own.
template <class S> INLINE uint4 converted(const Pack<A, WIDE<S>>& pack) {
    unsigned words[4];
#pragma unroll
    for (int k = 0; k < 4; k++) {
        if constexpr (sizeof(S) == sizeof(A)) words[k] = pack.words[k];
        else if constexpr (sizeof(S) == 2) words[k] = pack_pair<S>(pack[2 * k], pack[2 * k + 1]);
        else words[k] = S::encode(pack[k]);
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
}

// The whole block starts to copy `count` lines of `len` elements into a tile, and pads them with zeros.
template <class T, class LineStart>
INLINE void fill(T& tile, const A* data, const HeadView& view, unsigned count, unsigned len, LineStart line_start) {
    using S = typename T::Element;
    constexpr unsigned N = WIDE<S>, PER_LINE = HEAD / N % 8 ? 4 : 8, AT_ONCE = THREADS / PER_LINE;
#pragma unroll(ALIGNED ? 8 : 1)
    for (unsigned pass = 0; pass < (T::LINES + AT_ONCE - 1) / AT_ONCE; pass++) {
        const unsigned line = pass * AT_ONCE + threadIdx.x / PER_LINE, first = threadIdx.x % PER_LINE * N, start = line_start(line);
        if (T::LINES % AT_ONCE != 0 && line >= T::LINES) break;
#pragma unroll(ALIGNED ? 8 : 1)
        for (unsigned offset = 0; offset < HEAD; offset += PER_LINE * N) {
            const unsigned inner = first + offset;
            if constexpr (ALIGNED && sizeof(S) == sizeof(A)) copy_async(tile.chunk(line, inner), data + (start + first) + offset, line < count && inner < len);
            else *(uint4*)tile.chunk(line, inner) = converted<S>(load_line<N>(data, view, start, inner, len, line < count));
        }
    }
}

template <class T> INLINE void load_queries(T& tile, const Job& job) {
    const Attention& op = job.op;
    fill(tile, op.q_data, op.q, op.rows - job.first_row, op.size, [&](unsigned row) { return job.row_start(op.q, row); });
}

template <class T> INLINE void load_from_key(T& tile, const Job& job, const A* data, const HeadView& view, unsigned len, unsigned key) {
    const unsigned start = job.start(view) + key * view.line_stride;
    fill(tile, data, view, job.end_key - key, len, [&](unsigned line) { return start + line * view.line_stride; });
}

template <class T> INLINE void load_keys(T& tile, const Job& job, unsigned key) { load_from_key(tile, job, job.op.k_data, job.op.k, job.op.size, key); }
template <class T> INLINE void load_values(T& tile, const Job& job, unsigned key) { load_from_key(tile, job, job.op.v_data, job.op.v, job.op.value_size, key); }

// COUNT lines of S elements. The 16 bytes of padding put neighbouring lines on different banks.
template <class S, int COUNT> struct __align__(16) Tile {
    using Element = S;
    static constexpr unsigned LINES = COUNT;
    S at[COUNT][HEAD + WIDE<S>];

    INLINE void* chunk(unsigned line, unsigned inner) { return &at[line][inner]; }
};

// With two STAGES, the next keys and values load during a whole step. With one, which takes less memory and one more
// barrier, the values load during the product of the keys, and the next keys during the product of the values.
template <class S> struct KeyStream {
    Tile<S, ROWS> queries;
    Tile<S, KEYS> keys[STAGES], values[STAGES];

    INLINE void start(const Job& job) {
        if (job.first_key >= job.end_key) return;
        load_queries(queries, job);
        load_keys(keys[0], job, job.first_key);
        load_values(values[0], job, job.first_key);
    }

    // Waits for the keys from `key` on, which are those of this step of the loop.
    INLINE const Tile<S, KEYS>& wait_for_keys(const Job& job, unsigned step, unsigned key) {
        wait();
        if (STAGES == 2 && key + KEYS < job.end_key) {
            load_keys(keys[(step + 1) % STAGES], job, key + KEYS);
            load_values(values[(step + 1) % STAGES], job, key + KEYS);
        }
        if (STAGES == 1 && step > 0) load_values(values[0], job, key);
        return keys[step % STAGES];
    }

    // Waits for their values, once this thread has finished with the keys.
    INLINE const Tile<S, KEYS>& wait_for_values(const Job& job, unsigned step, unsigned key) {
        if (STAGES == 1) wait();
        if (STAGES == 1 && key + KEYS < job.end_key) load_keys(keys[0], job, key + KEYS);
        return values[step % STAGES];
    }

    static INLINE void wait() {
        commit_copies();
        wait_for_copies<0>();
        __syncthreads();
    }
};

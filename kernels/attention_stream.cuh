// How the two tiled attention kernels bring their operands into shared memory.
//
// A block keeps its queries there, and streams tiles of KEYS keys and their values past them. With two STAGES, the next
// keys and values load during a whole step. With one, which takes less memory and one more barrier, the values load
// during the product of the keys, and the next keys during the product of the values.
//
// Expects: `mma.cuh`, `attention.cuh` and their definitions; KEYS; and STAGES.

// COUNT lines of S elements. The 16 bytes of padding put neighbouring lines on different banks.
template <class S, int COUNT> struct __align__(16) Tile {
    static constexpr unsigned N = WIDE<S>, PER_LINE = HEAD / N % 8 ? 4 : 8, AT_ONCE = THREADS / PER_LINE;
    S at[COUNT][HEAD + N];

    // The whole block starts to copy `count` lines of `len` elements, and pads them with zeros.
    template <class LineStart> INLINE void fill(const A* data, const HeadView& view, unsigned count, unsigned len, LineStart line_start) {
        constexpr int PASSES = (COUNT + AT_ONCE - 1) / AT_ONCE, COLUMNS = HEAD / N / PER_LINE;
#pragma unroll(ALIGNED ? 8 : 1)
        for (int pass = 0; pass < PASSES; pass++) {
            const unsigned line = pass * AT_ONCE + threadIdx.x / PER_LINE, first = threadIdx.x % PER_LINE * N, start = line_start(line);
            if (COUNT % AT_ONCE != 0 && line >= COUNT) break;
#pragma unroll(ALIGNED ? 8 : 1)
            for (int column = 0; column < COLUMNS; column++) {
                const unsigned offset = column * PER_LINE * N, inner = first + offset;
                if constexpr (ALIGNED && sizeof(S) == sizeof(A)) copy_async(&at[line][inner], data + (start + first) + offset, line < count && inner < len);
                else *(uint4*)&at[line][inner] = converted(load_line<N>(data, view, start, inner, len, line < count));
            }
        }
    }

    static INLINE uint4 converted(const Pack<A, N>& pack) {
        unsigned words[4];
#pragma unroll
        for (int k = 0; k < 4; k++) {
            if constexpr (sizeof(S) == sizeof(A)) words[k] = pack.words[k];
            else if constexpr (sizeof(S) == 2) words[k] = pack_pair<S>(pack[2 * k], pack[2 * k + 1]);
            else words[k] = S::encode(pack[k]);
        }
        return make_uint4(words[0], words[1], words[2], words[3]);
    }
};

template <class S> struct KeyStream {
    Tile<S, ROWS> queries;
    Tile<S, KEYS> keys[STAGES], values[STAGES];

    INLINE void start(const Job& job) {
        const Attention& op = job.op;
        if (job.first_key >= job.end_key) return;
        queries.fill(op.q_data, op.q, op.rows - job.first_row, op.size, [&](unsigned row) { return job.row_start(op.q, row); });
        fill(keys[0], job, op.k_data, op.k, op.size, job.first_key);
        fill(values[0], job, op.v_data, op.v, op.value_size, job.first_key);
    }

    // Waits for the keys from `key` on, which are those of this step of the loop.
    INLINE const Tile<S, KEYS>& wait_for_keys(const Job& job, unsigned step, unsigned key) {
        const Attention& op = job.op;
        wait();
        if (STAGES == 2 && key + KEYS < job.end_key) {
            fill(keys[(step + 1) % STAGES], job, op.k_data, op.k, op.size, key + KEYS);
            fill(values[(step + 1) % STAGES], job, op.v_data, op.v, op.value_size, key + KEYS);
        }
        if (STAGES == 1 && step > 0) fill(values[0], job, op.v_data, op.v, op.value_size, key);
        return keys[step % STAGES];
    }

    // Waits for their values, once this thread has done with the keys.
    INLINE const Tile<S, KEYS>& wait_for_values(const Job& job, unsigned step, unsigned key) {
        if (STAGES == 1) wait();
        if (STAGES == 1 && key + KEYS < job.end_key) fill(keys[0], job, job.op.k_data, job.op.k, job.op.size, key + KEYS);
        return values[step % STAGES];
    }

    static INLINE void wait() {
        commit_copies();
        wait_for_copies<0>();
        __syncthreads();
    }

    static INLINE void fill(Tile<S, KEYS>& tile, const Job& job, const A* data, const HeadView& view, unsigned len, unsigned key) {
        const unsigned start = job.start(view) + key * view.line_stride;
        tile.fill(data, view, job.end_key - key, len, [&](unsigned line) { return start + line * view.line_stride; });
    }
};

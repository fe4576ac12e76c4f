// A register-tiled matrix product. A block of 16 x 16 threads computes TILE x TILE results of one part of one matrix.
//
// Slabs of DEPTH inner positions are staged in shared memory, two at a time, so that the next one's loads are under
// way while this one is multiplied. A thread's results are 4 x 4 squares that lie 64 apart, which keeps its 128-bit
// reads of a slab free of bank conflicts. Defined: the element types A and B, and TILE as 64 or 128.

constexpr unsigned THREADS = 256, SQUARES = TILE / 64, SIDE = 4 * SQUARES;
// Each thread stages four elements of each slab.
constexpr unsigned DEPTH = 4 * THREADS / TILE;
// Inner positions that are summed apart from the total, which keeps a long sum accurate.
constexpr unsigned RUN = 64;

// The spare four keep the stores of a turned operand on different banks.
struct __align__(16) Slab { float at[DEPTH][TILE + 4]; };

// One thread's share of moving an operand's slabs to shared memory.
template <class T> struct Stager {
    unsigned line, inner;
    Pack<T, 4> four;

    INLINE Stager(const Lines& lines)
        : line(lines.along_inner ? threadIdx.x / (DEPTH / 4) : threadIdx.x % (TILE / 4) * 4),
          inner(lines.along_inner ? threadIdx.x % (DEPTH / 4) * 4 : threadIdx.x / (TILE / 4)) {}

    INLINE void fetch(const T* data, const Lines& lines, unsigned start, unsigned first_line, unsigned first_inner) {
        four = lines.along_inner ? load_along<4>(data, lines, start, first_line + line, first_inner + inner)
                                 : load_across<4>(data, lines, start, first_line + line, first_inner + inner);
    }

    INLINE void stage(Slab& slab, const Lines& lines) const {
        if (lines.along_inner) {
#pragma unroll
            for (int k = 0; k < 4; k++) slab.at[inner + k][line] = four[k];
        } else {
            *(float4*)&slab.at[inner][line] = make_float4(four[0], four[1], four[2], four[3]);
        }
    }
};

INLINE void read_side(float (&side)[SIDE], const Slab& slab, int inner, unsigned first) {
#pragma unroll
    for (int k = 0; k < SIDE; k += 4) {
        const float4 four = *(const float4*)&slab.at[inner][first + 16 * k];
        side[k] = four.x, side[k + 1] = four.y, side[k + 2] = four.z, side[k + 3] = four.w;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, TILE == 64 ? 2 : 1) matmul_tiles(unsigned first_block, const A* __restrict__ a_data, const B* __restrict__ b_data, const Lines a, const Lines b, const Walk batch, const Result result) {
    __shared__ Slab a_slabs[2], b_slabs[2];
    const unsigned across = (b.count + TILE - 1) / TILE, down = (a.count + TILE - 1) / TILE;
    const unsigned block = first_block + blockIdx.x, matrix = block / across / down;
    const unsigned first_row = block / across % down * TILE, first_column = block % across * TILE;
    const uint4 starts = locate(batch, matrix % result.batches);
    const unsigned first = matrix / result.batches * result.part_len, end = min(first + result.part_len, a.len);
    const unsigned row = threadIdx.x / 16 * 4, column = threadIdx.x % 16 * 4;

    Stager<A> a_stager(a);
    Stager<B> b_stager(b);
    a_stager.fetch(a_data, a, starts.x, first_row, first);
    b_stager.fetch(b_data, b, starts.y, first_column, first);
    float totals[SIDE][SIDE] = {};
    for (unsigned start = first, side = 0; start < end;) {
        float sums[SIDE][SIDE] = {};
#pragma unroll 1
        for (const unsigned run_end = min(start + RUN, end); start < run_end; start += DEPTH, side ^= 1) {
            // Whoever still reads is on the other side, so one barrier a slab is enough.
            a_stager.stage(a_slabs[side], a);
            b_stager.stage(b_slabs[side], b);
            __syncthreads();
            if (start + DEPTH < end) {
                a_stager.fetch(a_data, a, starts.x, first_row, start + DEPTH);
                b_stager.fetch(b_data, b, starts.y, first_column, start + DEPTH);
            }
#pragma unroll
            for (int inner = 0; inner < DEPTH; inner++) {
                float left[SIDE], right[SIDE];
                read_side(left, a_slabs[side], inner, row);
                read_side(right, b_slabs[side], inner, column);
#pragma unroll
                for (int i = 0; i < SIDE; i++) {
#pragma unroll
                    for (int j = 0; j < SIDE; j++) sums[i][j] = fmaf(left[i], right[j], sums[i][j]);
                }
            }
        }
#pragma unroll
        for (int k = 0; k < SIDE * SIDE; k++) totals[k / SIDE][k % SIDE] += sums[k / SIDE][k % SIDE];
    }

    // Registers cannot be indexed, so the rows move up instead, and the epilogue's code is not repeated for each.
#pragma unroll 1
    for (unsigned i = 0; i < SIDE; i++) {
#pragma unroll
        for (int j = 0; j < SIDE; j += 4) {
            float four[4] = {totals[0][j], totals[0][j + 1], totals[0][j + 2], totals[0][j + 3]};
            finish(result, matrix, starts.z, first_row + row + i / 4 * 64 + i % 4, first_column + column + 16 * j, 4, four);
        }
#pragma unroll
        for (int k = SIDE; k < SIDE * SIDE; k++) totals[k / SIDE - 1][k % SIDE] = totals[k / SIDE][k % SIDE];
    }
}

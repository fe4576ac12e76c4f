// A register-tiled GEMM. A block of 16 x 16 threads computes TILE x TILE results of one split of one matrix.
//
// Slabs of DEPTH inner positions are double-buffered in shared memory, so the next slab's loads are in flight while
// this one is multiplied. A thread's results are 4 x 4 squares that lie 64 apart, which keeps its 128-bit reads of a
// slab free of bank conflicts.
//
// Expects: the element types A and B; TILE, 64 or 128; THREADS of 256; and `epilogue.cuh`.

constexpr unsigned SQUARES = TILE / 64, SIDE = 4 * SQUARES;
// Each thread stages four elements of each slab.
constexpr unsigned DEPTH = 4 * THREADS / TILE;
// Each run of this many inner positions is summed on its own and then added to the total, which keeps a long sum
// accurate.
constexpr unsigned RUN = 64;

// The four floats of padding put the stores of a transposed operand on different banks.
struct __align__(16) Slab { float at[DEPTH][TILE + 4]; };

// One thread's part in copying an operand's slabs: `fetch` loads into registers, and `stage` stores to shared memory.
template <class T> struct Stager {
    unsigned line, inner;
    Pack<T, 4> vec4;

    INLINE Stager(const Lines& lines)
        : line(lines.along_inner ? threadIdx.x / (DEPTH / 4) : threadIdx.x % (TILE / 4) * 4),
          inner(lines.along_inner ? threadIdx.x % (DEPTH / 4) * 4 : threadIdx.x / (TILE / 4)) {}

    INLINE void fetch(const T* data, const Lines& lines, unsigned start, unsigned first_line, unsigned first_inner) {
        vec4 = lines.along_inner ? load_along<4>(data, lines, start, first_line + line, first_inner + inner)
                                 : load_across<4>(data, lines, start, first_line + line, first_inner + inner);
    }

    INLINE void stage(Slab& slab, const Lines& lines) const {
        if (lines.along_inner) {
#pragma unroll
            for (int k = 0; k < 4; k++) slab.at[inner + k][line] = vec4[k];
        } else {
            *(float4*)&slab.at[inner][line] = make_float4(vec4[0], vec4[1], vec4[2], vec4[3]);
        }
    }
};

INLINE void read_side(float (&side)[SIDE], const Slab& slab, int inner, unsigned first) {
#pragma unroll
    for (int k = 0; k < SIDE; k += 4) {
        const float4 vec4 = *(const float4*)&slab.at[inner][first + 16 * k];
        side[k] = vec4.x, side[k + 1] = vec4.y, side[k + 2] = vec4.z, side[k + 3] = vec4.w;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, TILE == 64 ? 2 : 1) matmul_tiles(unsigned first_block, const A* __restrict__ a_data, const B* __restrict__ b_data, const Lines a, const Lines b, const Walk batch, const ProductOutput output) {
    __shared__ Slab a_slabs[2], b_slabs[2];
    const unsigned across = (b.count + TILE - 1) / TILE, down = (a.count + TILE - 1) / TILE;
    const unsigned block = first_block + blockIdx.x, matrix = block / across / down;
    const unsigned first_row = block / across % down * TILE, first_column = block % across * TILE;
    const uint4 starts = locate(batch, matrix % output.batches);
    const unsigned first = matrix / output.batches * output.split_len, end = min(first + output.split_len, a.len);
    const unsigned row = threadIdx.x / 16 * 4, column = threadIdx.x % 16 * 4;

    Stager<A> a_stager(a);
    Stager<B> b_stager(b);
    a_stager.fetch(a_data, a, starts.x, first_row, first);
    b_stager.fetch(b_data, b, starts.y, first_column, first);
    float totals[SIDE][SIDE] = {};
    for (unsigned start = first, buffer = 0; start < end;) {
        float sums[SIDE][SIDE] = {};
#pragma unroll 1
        for (const unsigned run_end = min(start + RUN, end); start < run_end; start += DEPTH, buffer ^= 1) {
            // A slower thread can only still be reading the other buffer, so one barrier for each slab is enough.
            a_stager.stage(a_slabs[buffer], a);
            b_stager.stage(b_slabs[buffer], b);
            __syncthreads();
            if (start + DEPTH < end) {
                a_stager.fetch(a_data, a, starts.x, first_row, start + DEPTH);
                b_stager.fetch(b_data, b, starts.y, first_column, start + DEPTH);
            }
#pragma unroll
            for (int inner = 0; inner < DEPTH; inner++) {
                float left[SIDE], right[SIDE];
                read_side(left, a_slabs[buffer], inner, row);
                read_side(right, b_slabs[buffer], inner, column);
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

    // This loop is not unrolled, so that the epilogue's code is not repeated for each row. Registers cannot be indexed
    // at run time, so each iteration stores row 0 and then shifts the other rows up.
#pragma unroll 1
    for (unsigned i = 0; i < SIDE; i++) {
#pragma unroll
        for (int j = 0; j < SIDE; j += 4) {
            float vec4[4] = {totals[0][j], totals[0][j + 1], totals[0][j + 2], totals[0][j + 3]};
            store_sums(output, matrix, starts.z, first_row + row + i / 4 * 64 + i % 4, first_column + column + 16 * j, 4, vec4);
        }
#pragma unroll
        for (int k = SIDE; k < SIDE * SIDE; k++) totals[k / SIDE - 1][k % SIDE] = totals[k / SIDE][k % SIDE];
    }
}

// A tiled product of two batches of matrices with any strides.
//
// Expects: `tiles.cuh`, and BLOCKS, the number of blocks that should fit a multiprocessor.

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) matmul_tiles(unsigned first_block, const A* __restrict__ a_data, const B* __restrict__ b_data, const Lines a, const Lines b, const Walk batch, const TileGrid grid, const TileOutput output) {
    const Job job(first_block + blockIdx.x, grid, batch, b.len);
    compute_tile(MatrixSource<AShare>(a_data, a, job.starts.x, job.first_row, job.end), b_data, b, grid, output, job);
}

//! The columns of the tuning table for CUDA's tuned paths.

use super::Cell;
use super::workloads::*;

/// The choices of CUDA's tuned paths that affect only speed. Limits that protect accuracy are constants of those paths.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CudaTuning {
    /// The newest instruction with which the tile kernels may use the matrix units.
    pub matrix_units: MatrixUnits,
    /// The longest side of a tile of matmul or convolution.
    pub max_tile: usize,
    /// The most blocks for each multiprocessor that split-K may make of a tiled product.
    pub tile_blocks: usize,
    /// The longest inner axis at which our tiles take a product from cuBLAS, if that would need a second launch.
    pub fused_inner: usize,
    /// Whether `gemv_along.cu` takes a GEMV of one vector that cuBLAS could take too.
    pub own_gemv: bool,
    /// A product with a side no longer than this is a GEMV.
    pub gemv_vectors: usize,
    /// How many blocks of a GEMV keep a multiprocessor busy. A product with fewer uses split-K.
    pub gemv_blocks: usize,
    /// The threads in a block of `gemv_along.cu`.
    pub gemv_threads: usize,
    /// The 16-byte loads of a line that one thread of `gemv_along.cu` makes, where there are enough lines to fill the GPU.
    pub gemv_share: usize,
    /// The shortest split of the inner axis that pays for the extra sum.
    pub min_split_len: usize,
    /// The most splits that a product makes for speed. Up to 64, their sum takes only one more launch.
    pub max_splits: usize,
    /// The most cuBLAS calls for a batch that has no single stride. Past this, one launch of our kernel is cheaper.
    pub cublas_calls: usize,
    /// The most queries for `attention_decode.cu`. With so few, most of a tile of queries would be padding.
    pub decode_queries: usize,
    /// The most keys that attention never splits among blocks. A split has at least a quarter as many.
    pub unsplit_keys: usize,
    /// The blocks for each multiprocessor among which attention with few queries splits its keys.
    pub decode_blocks: usize,
    /// The newest instruction with which attention may use the matrix units.
    pub attention_units: MatrixUnits,
    /// The most rows of queries in a tile of attention.
    pub attention_rows: usize,
    /// How many tiles of keys and values a block of attention keeps in shared memory, if they fit.
    pub attention_stages: usize,
    /// The threads in a block of the kernels for softmax, norms and reductions.
    pub row_threads: usize,
    /// The elements of a row that one thread of those kernels takes, where there are enough rows to fill the GPU.
    pub row_share: usize,
}

/// An instruction for CUDA's matrix units. A GPU that lacks one takes the one before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MatrixUnits {
    Off,
    Mma,
    Wgmma,
}

const MATRIX_UNITS: [(&str, MatrixUnits); 3] =
    [("off", MatrixUnits::Off), ("mma", MatrixUnits::Mma), ("wgmma", MatrixUnits::Wgmma)];

impl CudaTuning {
    /// The values for tiles, attention, GEMV and rows were measured on an H200. The others were chosen by reasoning.
    pub const DEFAULT: Self = Self {
        matrix_units: MatrixUnits::Wgmma,
        max_tile: 256,
        tile_blocks: 2,
        fused_inner: 512,
        own_gemv: true,
        gemv_vectors: 4,
        gemv_blocks: 4,
        gemv_threads: 64,
        gemv_share: 16,
        min_split_len: 256,
        max_splits: 64,
        cublas_calls: 32,
        decode_queries: 4,
        unsplit_keys: 512,
        decode_blocks: 4,
        attention_units: MatrixUnits::Wgmma,
        attention_rows: 128,
        attention_stages: 1,
        row_threads: 256,
        row_share: 32,
    };

    pub(super) fn cells(&mut self) -> Vec<Cell<'_>> {
        vec![
            Cell::new("cuda-matrix-units", &mut self.matrix_units, MATRIX_UNITS, HALF_TILES),
            Cell::number("cuda-tile", &mut self.max_tile, [64, 128, 256], TILES_OF_CUDA),
            Cell::number("cuda-tile-blocks", &mut self.tile_blocks, [1, 2, 4], SMALL_CONVS),
            Cell::number("cuda-fused-inner", &mut self.fused_inner, [0, 512, 2048], ACTIVATED),
            Cell::new("cuda-gemv", &mut self.own_gemv, [("cublas", false), ("own", true)], THIN_LAYERS),
            Cell::number("cuda-gemv-vectors", &mut self.gemv_vectors, [1, 4], CUDA_GEMV),
            Cell::number("cuda-gemv-blocks", &mut self.gemv_blocks, [1, 4, 16], CUDA_GEMV),
            Cell::number("cuda-gemv-threads", &mut self.gemv_threads, [64, 128, 256], CUDA_GEMV),
            Cell::number("cuda-gemv-share", &mut self.gemv_share, [4, 8, 16, 32], CUDA_GEMV),
            Cell::number("cuda-split", &mut self.min_split_len, [256, 512, 2048], CUDA_SPLIT_K),
            Cell::number("cuda-max-splits", &mut self.max_splits, [16, 64, 256, 1024], CUDA_SPLIT_K),
            Cell::number("cuda-cublas-calls", &mut self.cublas_calls, [1, 8, 32, 128], BROADCAST_BATCHES),
            Cell::number("cuda-decode-queries", &mut self.decode_queries, [1, 4, 16], DECODE),
            Cell::number("cuda-unsplit-keys", &mut self.unsplit_keys, [256, 512, 1024], DECODE),
            Cell::number("cuda-decode-blocks", &mut self.decode_blocks, [1, 2, 4, 8], DECODE),
            Cell::new("cuda-attention-units", &mut self.attention_units, MATRIX_UNITS, CUDA_ATTENTION),
            Cell::number("cuda-attention-rows", &mut self.attention_rows, [64, 128], CUDA_ATTENTION),
            Cell::number("cuda-attention-stages", &mut self.attention_stages, [1, 2], CUDA_ATTENTION),
            Cell::number("cuda-row-threads", &mut self.row_threads, [128, 256, 512], ROWS),
            Cell::number("cuda-row-share", &mut self.row_share, [8, 16, 32], ROWS),
        ]
    }
}

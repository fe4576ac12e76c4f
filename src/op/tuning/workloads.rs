//! The workloads on which `Device::tune` times the candidates of each column.
//!
//! A list holds work that models really do and that the column's value changes, with the cheapest first. The sizes suit
//! a large GPU, and the tuner shrinks them for a slower one.

use self::Task::*;
use crate::DType::{self, BF16, F16, F32};

/// One op, and the dtype of its operands.
pub type Workload = (Task, DType);

/// An op and its sizes. Images and kernels are square.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    /// Matrices, rows, inner size and columns.
    Matmul([usize; 4]),
    /// Each of some left matrices times each of some right ones, a batch that has no single stride: those two counts,
    /// and rows, inner size and columns.
    BroadcastMatmul([usize; 5]),
    /// A linear layer: rows, inputs and outputs.
    Linear([usize; 3]),
    /// As `Linear`, with GELU as its epilogue.
    GeluLinear([usize; 3]),
    /// As `Linear`, but only the weight has the workload's dtype, and the input is F32.
    MixedLinear([usize; 3]),
    /// As `MixedLinear`, with weights that are all subnormal in F16, which a driver might read as zeros.
    SubnormalLinear([usize; 3]),
    /// Images, channels, image side, filters, kernel side and stride. It is padded by half of the kernel.
    Conv([usize; 6]),
    /// Batch, heads, key heads, queries, keys and head size.
    Attention([usize; 6]),
    /// As `Attention`, with a causal mask.
    Causal([usize; 6]),
    /// Rows and their length, as for all the rest.
    Softmax([usize; 2]),
    LayerNorm([usize; 2]),
    RowSums([usize; 2]),
    ColumnSums([usize; 2]),
    /// `gelu(x + bias) + x`.
    Chain([usize; 2]),
}

pub const LARGE: &[Workload] = &[
    (Linear([1025, 255, 1031]), F32),
    (Conv([1, 256, 64, 256, 3, 1]), F32),
    (Matmul([1, 2048, 2048, 2048]), F32),
    (Linear([4096, 2048, 2048]), F16),
];
pub const MEDIUM: &[Workload] = &[
    (Linear([128, 384, 1536]), F32),
    (Conv([1, 64, 56, 64, 3, 1]), F32),
    (Matmul([12, 128, 64, 128]), F32),
    (Linear([896, 768, 1024]), F32),
];
pub const SMALL: &[Workload] = &[(Matmul([1, 64, 64, 64]), F32), (Linear([10, 301, 200]), F32)];
pub const SKINNY: &[Workload] =
    &[(Linear([16, 1024, 2048]), F32), (Matmul([1, 2047, 257, 10]), F32), (Matmul([1, 32, 4096, 4096]), F32)];
pub const BATCHED: &[Workload] = &[(Matmul([4096, 8, 8, 8]), F32), (Matmul([384, 32, 64, 32]), F32)];
pub const GEMV: &[Workload] = &[
    (Linear([1, 2048, 2048]), F32),
    (Matmul([1, 1, 4096, 4096]), F32),
    (Linear([4, 4096, 4096]), F32),
    (MixedLinear([1, 576, 49_152]), BF16),
];

/// Half-precision convolutions, which CUDA's tile kernels run whether or not cuBLAS is installed.
pub const HALF_TILES: &[Workload] = &[(Conv([1, 128, 28, 128, 3, 1]), F16), (Conv([32, 256, 14, 256, 3, 1]), F16)];

/// Products that CUDA's tile kernels run whether or not cuBLAS is installed, with enough results for a large tile.
pub const TILES_OF_CUDA: &[Workload] = &[
    (MixedLinear([2048, 384, 1536]), F16),
    (Conv([32, 128, 28, 128, 3, 1]), F16),
    (Conv([32, 256, 14, 1024, 1, 1]), F32),
];
/// Convolutions of one image, which have too few tiles to fill a GPU.
pub const SMALL_CONVS: &[Workload] =
    &[(Conv([1, 1024, 14, 256, 1, 1]), F32), (Conv([1, 512, 7, 512, 3, 1]), F32), (Conv([1, 256, 14, 256, 3, 1]), F16)];
/// The first layer of a transformer's feed-forward network.
pub const ACTIVATED: &[Workload] = &[
    (GeluLinear([128, 384, 1536]), F32),
    (GeluLinear([8192, 384, 1536]), F16),
    (GeluLinear([1024, 768, 3072]), F32),
    (GeluLinear([4096, 1024, 4096]), F16),
];

/// GEMVs that CUDA's own kernels run whether or not cuBLAS is installed, from few lines to many.
pub const CUDA_GEMV: &[Workload] = &[
    (MixedLinear([1, 1536, 576]), BF16),
    (MixedLinear([1, 65_536, 64]), F16),
    (MixedLinear([4, 4096, 4096]), F16),
    (MixedLinear([1, 4096, 14_336]), BF16),
];
/// Linear layers of one row that both cuBLAS and our GEMV can take.
pub const THIN_LAYERS: &[Workload] =
    &[(Linear([1, 576, 1536]), F32), (Linear([1, 1536, 576]), F16), (Linear([1, 4096, 14_336]), F16)];
/// Products with a use for split-K that CUDA's own kernels run whether or not cuBLAS is installed.
pub const CUDA_SPLIT_K: &[Workload] = &[
    (Matmul([1, 1, 65_536, 128]), F32),
    (MixedLinear([64, 16_384, 64]), F16),
    (MixedLinear([128, 1536, 384]), F16),
    (Conv([1, 512, 7, 512, 3, 1]), F32),
];
/// Batches that take cuBLAS 4, 16 and 64 calls.
pub const BROADCAST_BATCHES: &[Workload] = &[
    (BroadcastMatmul([4, 8, 128, 64, 128]), F32),
    (BroadcastMatmul([16, 8, 128, 64, 128]), F32),
    (BroadcastMatmul([64, 8, 128, 64, 128]), F16),
];

/// Products with too few tiles to fill a GPU, and so with a use for split-K.
pub const SPLIT_K: &[Workload] = &[
    (Matmul([1, 64, 16_384, 64]), F32),
    (Linear([128, 1536, 384]), F32),
    (Matmul([1, 1, 4096, 1024]), F32),
    (Conv([1, 512, 7, 512, 3, 1]), F32),
];
/// Half-precision weights and caches, which the shaders widen as they load them.
pub const HALF_LOADS: &[Workload] = &[
    (SubnormalLinear([1, 1024, 1024]), F16),
    (MixedLinear([1, 4096, 8192]), F16),
    (Attention([1, 32, 8, 1, 4096, 128]), F16),
    (Linear([512, 2048, 2048]), F16),
];

/// Attention with many queries, as in an encoder or a prompt.
pub const ATTENTION: &[Workload] = &[
    (Attention([16, 12, 12, 128, 128, 32]), F32),
    (Attention([2, 12, 12, 512, 512, 64]), F32),
    (Causal([1, 16, 4, 1024, 1024, 128]), F32),
];
pub const HALF_ATTENTION: &[Workload] =
    &[(Attention([4, 12, 12, 512, 512, 64]), F16), (Causal([1, 16, 4, 2048, 2048, 128]), F16)];
/// Attention with the few queries of a decoding step.
pub const DECODE: &[Workload] = &[
    (Attention([1, 9, 3, 1, 257, 64]), F32),
    (Causal([1, 8, 2, 4, 2048, 128]), F32),
    (Causal([1, 8, 8, 8, 2048, 64]), F32),
    (Attention([1, 32, 8, 1, 16_384, 128]), F16),
];

/// Attention with many queries, on CUDA's matrix units and off them.
pub const CUDA_ATTENTION: &[Workload] = &[
    (Causal([1, 32, 8, 2048, 2048, 64]), F16),
    (Attention([1, 32, 32, 2048, 2048, 128]), F16),
    (Attention([64, 12, 12, 256, 256, 32]), F16),
    (Causal([1, 32, 8, 1024, 1024, 128]), F32),
];

/// One of each kind of memory-bound op that can load vec4s.
pub const VECTORS: &[Workload] = &[
    (Softmax([4096, 1024]), F32),
    (LayerNorm([8192, 768]), F32),
    (Chain([8192, 1024]), F16),
    (ColumnSums([4096, 4096]), F32),
];
/// Memory-bound ops along dense rows.
pub const ROWS: &[Workload] = &[
    (Softmax([4096, 1024]), F32),
    (LayerNorm([8192, 768]), F32),
    (RowSums([4096, 4096]), F32),
    (Softmax([65_536, 128]), F16),
];

//! The shapes of block that the tile kernels come in, and the estimate of time that chooses among them.

use self::Form::{Fma, Mma, Wgmma};
use crate::DType::{self, BF16, F16, F32};
use crate::backend::cuda::Cuda;
use crate::op::tuning::{CudaTuning, MatrixUnits};

/// The instruction that multiplies. The values are those of `FORM` in `tile_sums.cuh`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Form {
    Fma = 0,
    Mma = 1,
    Wgmma = 2,
}

/// How a kernel multiplies. Its sums are always F32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Arithmetic {
    pub form: Form,
    /// The dtype of the factors, and of the slabs in shared memory. Matrix units read F32 as TF32.
    pub unit: DType,
}

impl Arithmetic {
    pub const FMA: Self = Self { form: Fma, unit: F32 };

    /// The ways in which a device may compute a product whose result has this dtype, with the fastest first.
    pub fn allowed(cuda: &Cuda, tuning: &CudaTuning, dtype: DType) -> impl Iterator<Item = Self> + use<> {
        let architecture = cuda.context.architecture;
        let unit = match dtype {
            F16 if architecture >= 75 => Some(F16),
            BF16 if architecture >= 80 => Some(BF16),
            F32 if architecture >= 80 && cuda.bf16 => Some(BF16),
            F32 if architecture >= 80 && cuda.tf32 => Some(F32),
            _ => None,
        };
        let forms: &[Form] = match tuning.matrix_units {
            MatrixUnits::Off => &[],
            MatrixUnits::Wgmma if architecture == 90 && unit != Some(F32) => &[Wgmma, Mma],
            MatrixUnits::Wgmma | MatrixUnits::Mma => &[Mma],
        };
        forms.iter().filter_map(move |&form| Some(Self { form, unit: unit? })).chain([Self::FMA])
    }

    pub fn shapes(self) -> &'static [TileShape] {
        match (self.form, self.unit) {
            (Fma, _) => FMA_SHAPES,
            (Mma, F32) => TF32_SHAPES,
            (Mma, _) => MMA_SHAPES,
            (Wgmma, _) => WGMMA_SHAPES,
        }
    }
}

/// The sizes that `tiles.cuh` is compiled with.
#[derive(Debug, PartialEq)]
pub(super) struct TileShape {
    pub rows: usize,
    pub columns: usize,
    /// The inner positions in a slab.
    pub depth: usize,
    pub stages: usize,
    /// The warps down the tile, across it, and along a slab.
    pub warps: [usize; 3],
    /// How many blocks should fit a multiprocessor, which limits their registers.
    pub blocks: usize,
    /// The multiply-adds that a full multiprocessor does in a nanosecond.
    speed: f32,
}

const fn shape(
    [rows, columns, depth]: [usize; 3],
    stages: usize,
    warps: [usize; 3],
    blocks: usize,
    speed: f32,
) -> TileShape {
    TileShape { rows, columns, depth, stages, warps, blocks, speed }
}

const FMA_SHAPES: &[TileShape] = &[
    shape([128, 128, 16], 2, [2, 2, 1], 2, 170.0),
    shape([128, 64, 16], 2, [4, 1, 1], 3, 155.0),
    shape([64, 32, 32], 2, [2, 1, 4], 2, 115.0),
    shape([32, 32, 64], 2, [1, 1, 8], 2, 95.0),
];
const MMA_SHAPES: &[TileShape] = &[
    shape([128, 128, 64], 3, [2, 2, 1], 2, 1400.0),
    shape([64, 64, 64], 3, [2, 2, 1], 4, 800.0),
    shape([32, 32, 128], 3, [1, 1, 4], 3, 400.0),
];
const TF32_SHAPES: &[TileShape] =
    &[shape([128, 64, 32], 3, [2, 2, 1], 2, 500.0), shape([32, 32, 64], 3, [1, 1, 4], 3, 200.0)];
const WGMMA_SHAPES: &[TileShape] =
    &[shape([128, 128, 64], 3, [8, 1, 1], 2, 1900.0), shape([64, 64, 64], 3, [4, 1, 1], 4, 900.0)];

impl TileShape {
    pub fn threads(&self) -> usize {
        32 * self.warps.iter().product::<usize>()
    }

    /// A block's shared memory, which holds the stages first, and then each slice's sums.
    pub fn shared_bytes(&self, unit: DType) -> usize {
        let stages = self.stages * (self.rows + self.columns) * self.depth * unit.size();
        stages.max(self.warps[2] * self.rows * (self.columns + 8) * 4)
    }

    /// About how many nanoseconds a product takes, if it gives `blocks` blocks to the busiest multiprocessor.
    pub fn time(&self, blocks: usize, split_len: usize, splits: usize) -> f32 {
        let area = (self.rows * self.columns) as f32;
        let sum = if splits > 1 { 1500.0 + area * splits as f32 / 16.0 } else { 0.0 };
        (blocks as f32 + 0.3) * area * (split_len + 2 * self.depth) as f32 / self.speed + sum
    }
}

//! The shapes of block that the tile kernels come in, and the estimate of time that chooses among them.

use self::Form::{Fma, Mma, Wgmma};
use super::source::KernelFile;
use crate::DType::{self, BF16, F16, F32};
use crate::op::tuning::MatrixUnits;

/// The instruction that multiplies. The values are those of `FORM` in `slabs.cuh`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::backend::cuda) enum Form {
    Fma = 0,
    Mma = 1,
    Wgmma = 2,
}

/// How a kernel multiplies. Its sums are always F32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Arithmetic {
    pub form: Form,
    /// The dtype that the factors have as they are multiplied. Matrix units read F32 as TF32.
    pub unit: DType,
}

impl Arithmetic {
    pub const FMA: Self = Self { form: Fma, unit: F32 };

    /// The ways to multiply on an architecture, if the factors may be multiplied as `unit` in matrix units.
    pub fn allowed(architecture: i32, newest: MatrixUnits, unit: Option<DType>) -> impl Iterator<Item = Self> {
        let unit = unit.filter(|&unit| architecture >= if unit == F16 { 75 } else { 80 });
        let forms: &[Form] = match newest {
            MatrixUnits::Off => &[],
            MatrixUnits::Wgmma if architecture == 90 => &[Wgmma, Mma],
            MatrixUnits::Wgmma | MatrixUnits::Mma => &[Mma],
        };
        forms.iter().filter_map(move |&form| Some(Self { form, unit: unit? })).chain([Self::FMA])
    }

    /// The tiles of a file, for operands that are loaded in this way.
    pub fn shapes(self, file: KernelFile, [a, b]: [Loads; 2]) -> &'static [TileShape] {
        match (self.form, a.aligned && b.aligned, a.dtype) {
            // The largest tile has no registers left for a window, and was no faster for convolutions.
            (Fma, true, F32) if file == KernelFile::ConvTiles => &FMA_SHAPES[1..],
            (Fma, true, F32) => FMA_SHAPES,
            (Fma, ..) => GATHERING_FMA_SHAPES,
            (Mma, true, F32) => ROUNDING_MMA_SHAPES,
            (Mma, true, _) => MMA_SHAPES,
            (Mma, false, _) => GATHERING_MMA_SHAPES,
            (Wgmma, true, F16 | BF16) => WGMMA_SHAPES,
            (Wgmma, ..) => &[],
        }
    }

    /// A block's shared memory, which holds the stages first, and then each slice's sums. It ends with a `Job`.
    pub fn shared_bytes(self, shape: &TileShape, operands: [Loads; 2]) -> usize {
        const JOB_BYTES: usize = 128;
        let [a, b] = operands.map(|loads| if self.form == Fma { F32.size() } else { loads.dtype.size() });
        let stages = shape.stages * shape.depth * (shape.rows * a + shape.columns * b);
        stages.max(shape.warps[2] * shape.rows * (shape.columns + 8) * F32.size()) + JOB_BYTES
    }

    /// How many blocks fit a multiprocessor of a GPU that allows one block `max_shared_bytes`. It may be none.
    pub fn resident_blocks(self, shape: &TileShape, operands: [Loads; 2], max_shared_bytes: usize) -> usize {
        // The driver keeps this much of a multiprocessor's shared memory for each block.
        const RESERVED: usize = 1024;
        shape.blocks.min((max_shared_bytes + RESERVED) / (self.shared_bytes(shape, operands) + RESERVED))
    }
}

/// How a kernel loads an operand, in chunks of 16 bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Loads {
    pub dtype: DType,
    /// Whether a chunk runs along the inner axis.
    pub along: bool,
    /// Whether each chunk is adjacent, aligned and whole. Otherwise its elements are gathered one by one.
    pub aligned: bool,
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
    /// How many blocks should fit a multiprocessor that has the shared memory. This limits their registers.
    blocks: usize,
    /// The multiply-adds that a multiprocessor of an H200 does in a nanosecond: at most, and with only one block.
    speeds: [f32; 2],
}

const fn shape(sizes: [usize; 3], stages: usize, warps: [usize; 3], blocks: usize, speeds: [f32; 2]) -> TileShape {
    let [rows, columns, depth] = sizes;
    TileShape { rows, columns, depth, stages, warps, blocks, speeds }
}

// The tiles are the fastest of a sweep on an H200, over ResNet-50's convolutions at batches of 1, 8 and 64, and over square
// and transformer products. Their speeds, and the constants of `TileShape::time`, are a least-squares fit to its times,
// with an error of about 10%. The speeds of the last three lists rest on only a few shapes. Every list has a tile with
// sides of at most 64 that fits 64 KiB, so that `cuda-tile` and a small GPU always leave one.
const FMA_SHAPES: &[TileShape] = &[
    shape([128, 128, 16], 2, [4, 2, 1], 2, [180.0, 171.0]),
    shape([128, 64, 16], 2, [4, 1, 1], 3, [176.0, 130.0]),
    shape([64, 64, 32], 2, [2, 2, 2], 2, [154.0, 140.0]),
    shape([64, 32, 32], 2, [2, 1, 4], 2, [135.0, 114.0]),
    shape([32, 32, 64], 2, [1, 1, 8], 2, [110.0, 83.0]),
];
const MMA_SHAPES: &[TileShape] = &[
    shape([128, 128, 64], 3, [2, 2, 1], 2, [1870.0, 1520.0]),
    shape([128, 64, 32], 4, [2, 2, 1], 3, [1330.0, 1090.0]),
    shape([64, 64, 64], 3, [2, 2, 1], 4, [1320.0, 720.0]),
    shape([32, 32, 128], 4, [1, 1, 4], 3, [720.0, 550.0]),
];
const WGMMA_SHAPES: &[TileShape] = &[
    shape([128, 256, 64], 4, [8, 1, 1], 1, [3310.0, 3310.0]),
    shape([128, 128, 64], 3, [8, 1, 1], 2, [2820.0, 2410.0]),
    shape([128, 64, 64], 3, [8, 1, 1], 3, [1770.0, 1320.0]),
    shape([64, 64, 64], 3, [4, 1, 1], 4, [1740.0, 750.0]),
];
/// For F32 operands that are rounded to TF32 or BF16.
const ROUNDING_MMA_SHAPES: &[TileShape] = &[
    shape([128, 128, 32], 3, [2, 4, 1], 1, [640.0, 640.0]),
    shape([128, 64, 32], 3, [2, 2, 1], 2, [590.0, 420.0]),
    shape([32, 32, 64], 3, [2, 1, 2], 3, [320.0, 160.0]),
];
// A gather keeps each element in a register of its own, so these give each thread fewer. The first list also serves halves
// that cannot use the matrix units, whose widening needs more registers too.
const GATHERING_FMA_SHAPES: &[TileShape] =
    &[shape([128, 64, 16], 2, [4, 1, 1], 2, [140.0, 110.0]), shape([32, 32, 32], 2, [1, 1, 4], 2, [70.0, 45.0])];
const GATHERING_MMA_SHAPES: &[TileShape] =
    &[shape([128, 64, 32], 2, [4, 2, 1], 1, [300.0, 300.0]), shape([32, 32, 64], 2, [2, 2, 1], 2, [110.0, 70.0])];

impl TileShape {
    pub fn threads(&self) -> usize {
        32 * self.warps.iter().product::<usize>()
    }

    /// About how many nanoseconds a product takes, if it gives `blocks` blocks to the busiest multiprocessor,
    /// which holds `resident` at once.
    pub fn time(&self, blocks: usize, resident: usize, split_len: usize, splits: usize) -> f32 {
        let (area, [most, lone]) = ((self.rows * self.columns) as f32, self.speeds);
        // The blocks run in waves, each of which waits for its first slab, multiplies, and stores its results.
        let wave = |count: usize| match count as f32 {
            0.0 => 0.0,
            count => 1570.0 + area * split_len as f32 * (count / most).max(1.0 / lone) + count * area / 6.7,
        };
        // With split-K every block writes its sums, and the last of a tile passes two fences and reads all of the splits.
        let adding = if splits > 1 { 1410.0 + area * (blocks as f32 / 11.5 + splits as f32 / 34.0) } else { 0.0 };
        (blocks / resident) as f32 * wave(resident) + wave(blocks % resident) + adding
    }
}

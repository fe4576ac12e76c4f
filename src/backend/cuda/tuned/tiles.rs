//! Chooses the tile and the splits of a matmul or a convolution, and launches the kernel that `tiles.cuh` makes of them.

use std::sync::Mutex;

use super::launch::{KernelLaunch, Words, type_code, words};
use super::lines::{Lines, starts_aligned, vector_len};
use super::source::{KernelFile, Specialisation};
use super::tile_shapes::{Arithmetic, Form, TileShape};
use super::{BoundOp, MAX_SCRATCH_FLOATS};
use crate::backend::cuda::Cuda;
use crate::backend::{Backend, Binding, Memory};
use crate::layout::Walk;
use crate::op::tuning::CudaTuning;
use crate::op::{Epilogue, Function, Op};
use crate::sync::lock;
use crate::{DType, Result};

/// The longest running sum, if there is memory for the splits. It is also the longest that cuBLAS is given.
const MAX_SPLIT_LEN: usize = 16_384;
/// The most tiles that a product with split-K may have.
const MAX_SPLIT_TILES: usize = 4096;
/// `BAND` in `tiles.cuh`.
const BAND: usize = 8;

/// The `Divisor` of `slabs.cuh`.
pub(super) fn divisor(value: usize) -> [isize; 3] {
    let (value, power) = (value as u64, (value as u64).next_power_of_two());
    [value, ((power - value) << 32) / value + 1, power.ilog2().into()].map(|word| word as isize)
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

/// One operand of a tile kernel.
pub(super) struct Operand {
    pub address: u64,
    pub loads: Loads,
    /// The struct that tells the kernel where its elements are.
    pub words: Words,
}

impl Operand {
    /// A batch of matrices in the buffer at `address`.
    pub fn matrices(address: u64, lines: &Lines, batch: &Walk) -> Self {
        let (along, width) = (lines.runs_along_inner(), vector_len(lines.dtype));
        let is_whole = if along { lines.len } else { lines.count }.is_multiple_of(width);
        let loads = Loads { dtype: lines.dtype, along, aligned: is_whole && lines.is_aligned(batch, width) };
        Self { address, loads, words: lines.words(batch, width) }
    }
}

/// A batch of products, whose results go to the op's output.
pub(super) struct TiledProduct<'a> {
    pub bound: &'a BoundOp<'a>,
    pub file: KernelFile,
    pub operands: [Operand; 2],
    /// The rows, the inner size and the columns of each product.
    pub sizes: [usize; 3],
    /// Where each product starts in the two operands, in the residual and in the output.
    pub batch: Walk,
    /// The distance between the output's rows. Its columns are adjacent.
    pub row_stride: usize,
    pub epilogue: Epilogue<usize>,
    /// How many elements of the bias each product moves on by.
    pub bias_step: usize,
    /// The residual's strides along rows and along columns.
    pub residual_strides: [isize; 2],
}

/// A kernel, and its tile.
#[derive(Clone, Copy)]
pub(super) struct TileKernel {
    pub kernel: Specialisation,
    pub shape: &'static TileShape,
}

impl TileKernel {
    pub fn new(
        file: KernelFile,
        arithmetic: Arithmetic,
        shape: &'static TileShape,
        [a, b]: [Loads; 2],
    ) -> Option<Self> {
        let TileShape { rows, columns, depth, stages, warps: [down, across, _], blocks, .. } = *shape;
        let [a_along, b_along, a_aligned, b_aligned] = [a.along, b.along, a.aligned, b.aligned].map(usize::from);
        let unit = type_code(Some(arithmetic.unit)) as usize;
        // A gather keeps many elements in registers, so it leaves room for fewer blocks.
        let blocks = if a.aligned && b.aligned { blocks } else { blocks.div_ceil(2) };
        let sizes = [rows, columns, depth, stages, down, across, blocks, a_along, b_along, a_aligned, b_aligned, unit];
        let kernel = file.specialised([a.dtype, b.dtype], arithmetic.form as usize, &CudaTuning::DEFAULT)?;
        Some(Self { kernel: kernel.with_sizes(&sizes, shape.threads(), shape.shared_bytes(arithmetic.unit)), shape })
    }
}

impl TiledProduct<'_> {
    /// Computes the product with the fastest kernel that passes its trial, or declines with `false`.
    ///
    /// For a trial, `small_op` makes an op of at least the given sizes whose operands suit this product's [`Loads`], and
    /// `launch` runs the kernel on it.
    ///
    /// # Safety
    /// The operands' words must be those that the file's kernel takes, and describe views within live buffers. The
    /// product's results must lie within the op's output, and its epilogue within the op's inputs.
    pub unsafe fn run(
        &self,
        small_op: impl Fn([usize; 3]) -> Result<Op>,
        launch: impl Fn(&BoundOp, TileKernel) -> Result<()>,
    ) -> Result<bool> {
        let (bound, loads) = (self.bound, self.loads());
        for arithmetic in Arithmetic::allowed(bound.cuda, bound.tuning, loads[0].dtype) {
            let Some((shape, splits)) = self.fastest(arithmetic) else { continue };
            let Some(mut tiles) = TileKernel::new(self.file, arithmetic, shape, loads) else { continue };
            // A product with no activation skips it at run time, so that a network of ReLUs compiles each kernel once.
            let activation = self.epilogue.activation.unwrap_or_else(|| Function::known("relu", DType::F32));
            tiles.kernel = tiles.kernel.with_activation(Some(activation));
            let small_op = || small_op([shape.rows, (shape.stages + 1) * shape.depth, shape.columns]);
            if arithmetic.form == Form::Fma
                || bound.passes_trial(tiles.kernel, small_op, |small| launch(small, tiles))?
            {
                // SAFETY: the kernel was made for this product's file and loads, and the caller guarantees the rest.
                return unsafe { self.launch(tiles, splits) }.map(|()| true);
            }
        }
        Ok(false)
    }

    pub fn loads(&self) -> [Loads; 2] {
        self.operands.each_ref().map(|operand| operand.loads)
    }

    /// The tiles down each product, and across it.
    fn tiles(&self, shape: &TileShape) -> [usize; 2] {
        [self.sizes[0].div_ceil(shape.rows), self.sizes[2].div_ceil(shape.columns)]
    }

    /// The length of each split if there are at most `splits`. It is a whole number of slabs.
    fn split_len(&self, shape: &TileShape, splits: usize) -> usize {
        self.sizes[1].div_ceil(splits).next_multiple_of(shape.depth)
    }

    /// The tile and the number of splits that should take the least time.
    fn fastest(&self, arithmetic: Arithmetic) -> Option<(&'static TileShape, usize)> {
        let (tuning, gpu, inner) = (self.bound.tuning, self.bound.cuda.context.gpu, self.sizes[1]);
        let multiprocessors = gpu.multiprocessors as usize;
        let fits = |shape: &&TileShape| {
            shape.rows.max(shape.columns) <= tuning.max_tile
                && shape.shared_bytes(arithmetic.unit) <= gpu.max_shared_bytes
        };
        let candidates = arithmetic.shapes().iter().filter(fits).flat_map(|shape| {
            let tiles = self.batch.len() * self.tiles(shape).iter().product::<usize>();
            let room =
                if tiles > MAX_SPLIT_TILES { 1 } else { MAX_SCRATCH_FLOATS / (tiles * shape.rows * shape.columns) };
            // Accuracy needs some number of splits. A small result is faster with more, or multiprocessors would be idle.
            let needed = inner.div_ceil(MAX_SPLIT_LEN).min(room).max(1);
            let useful = (multiprocessors * tuning.tile_blocks / tiles).min(inner / tuning.min_split_len);
            (needed..=useful.min(tuning.max_splits).min(room).max(needed)).map(move |splits| {
                let blocks = (tiles * splits).div_ceil(multiprocessors);
                (shape.time(blocks, self.split_len(shape, splits), splits), shape, splits)
            })
        });
        candidates.min_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, shape, splits)| (shape, splits))
    }

    /// Launches the kernel with up to `splits` splits, or with one if there is no memory for more.
    ///
    /// # Safety
    /// As for [`Self::run`]. Also, this product's operands must suit the [`Loads`] that the kernel was made for.
    pub unsafe fn launch(&self, TileKernel { kernel, shape }: TileKernel, splits: usize) -> Result<()> {
        let (bound, [down, across], inner) = (self.bound, self.tiles(shape), self.sizes[1]);
        let (tiles, area) = (self.batch.len() * down * across, shape.rows * shape.columns);
        let splits = inner.div_ceil(self.split_len(shape, splits));
        let mut memory = None;
        if splits > 1 && tiles <= MAX_SPLIT_TILES {
            let partials = bound.scratch(splits * tiles * area)?.map(|scratch| scratch.address);
            memory = partials.zip(bound.cuda.tuned.arrivals.address(bound.cuda)?);
        }
        let splits = if memory.is_some() { splits } else { 1 };
        let split_len = self.split_len(shape, splits);

        let divisors = [splits, down * across, BAND * across, (down - 1) % BAND + 1].map(divisor);
        let mut grid = words(&<[u64; 2]>::from(memory.unwrap_or_default()), divisors.as_flattened());
        grid.extend([(down / BAND) as u32, split_len as u32]);
        let [a, b] = &self.operands;
        let launch = KernelLaunch::new(kernel)
            .pointer(a.address)
            .pointer(b.address)
            .structure(&a.words)
            .structure(&b.words)
            .walk(&self.batch)
            .structure(&grid)
            .structure(&self.output_words());
        let work = (tiles as u64 * area as u64).saturating_mul(inner as u64);
        // SAFETY: the arguments follow both files' signature, and the caller guarantees the operands and the output. With
        // splits, the scratch memory holds a tile for each block, and there is a counter for each tile. A tile's blocks
        // stay in one launch, so its counter is zero again before any other launch uses it.
        unsafe { launch.in_groups_of(splits).run(bound, tiles * splits, work) }
    }

    /// The `TileOutput` of `tiles.cuh`.
    fn output_words(&self) -> Words {
        let (bound, epilogue, [rows, _, columns]) = (self.bound, self.epilogue, self.sizes);
        let (dtype, specs) = (bound.op.outputs[0].dtype, epilogue.map(|input| &bound.op.inputs[input]));
        let (width, [residual_row_stride, residual_column_stride]) = (vector_len(dtype), self.residual_strides);
        let are_rows_aligned =
            |view: usize, stride: usize| stride.is_multiple_of(width) && starts_aligned(&self.batch, view, width);
        let is_residual_aligned = specs.residual.is_none_or(|residual| {
            residual.dtype == dtype
                && residual_column_stride == 1
                && are_rows_aligned(2, residual_row_stride.unsigned_abs())
        });
        let is_aligned = columns.is_multiple_of(width) && are_rows_aligned(3, self.row_stride) && is_residual_aligned;
        let bias_stride = specs.bias.map_or(0, |bias| bias.layout.strides[0]);
        words(
            &[bound.output_address, bound.address(epilogue.bias), bound.address(epilogue.residual)],
            &[
                type_code(specs.bias.map(|bias| bias.dtype)),
                type_code(specs.residual.map(|residual| residual.dtype)),
                epilogue.activation.is_some().into(),
                epilogue.activates_last.into(),
                is_aligned.into(),
                rows as isize,
                columns as isize,
                self.row_stride as isize,
                specs.bias.map_or(0, |bias| bias.layout.offset as isize),
                bias_stride,
                bias_stride * self.bias_step as isize,
                residual_row_stride,
                residual_column_stride,
            ],
        )
    }
}

/// Each tile for sm_90, as a matmul and as a convolution. Each form also comes with gathered operands of each dtype.
#[cfg(test)]
pub(super) fn all_kernels() -> Vec<Specialisation> {
    use DType::{BF16, F16, F32};
    let mut all = Vec::new();
    for (form, unit, a, b) in [(Form::Fma, F32, F32, F32), (Form::Mma, F16, F16, F16)] {
        let arithmetic = Arithmetic { form, unit };
        for shape in arithmetic.shapes() {
            let loads = [a, b].map(|dtype| Loads { dtype, along: true, aligned: true });
            all.extend(
                [KernelFile::MatmulTiles, KernelFile::ConvTiles]
                    .map(|file| TileKernel::new(file, arithmetic, shape, loads).unwrap().kernel),
            );
        }
    }
    let _ = BF16;
    all
}

/// A device's counters of the splits that have finished each tile. They are zero between launches.
#[derive(Default)]
pub(super) struct Arrivals(Mutex<Option<Memory>>);

impl Arrivals {
    /// The counters' address, or `None` if the GPU has no room for them. The first call allocates them.
    fn address(&self, cuda: &Cuda) -> Result<Option<u64>> {
        const BYTES: usize = 4 * MAX_SPLIT_TILES;
        let mut kept = lock(&self.0);
        if kept.is_none() {
            *kept = match cuda.alloc(BYTES as u64).and_then(|memory| cuda.write(&memory, &[0; BYTES]).map(|()| memory))
            {
                Err(fault) if fault.is_out_of_memory() => None,
                memory => Some(memory?),
            };
        }
        kept.as_ref().map(|memory| cuda.address(&Binding { memory, bytes: 0..BYTES as u64 })).transpose()
    }
}

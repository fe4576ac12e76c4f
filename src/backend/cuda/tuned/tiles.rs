//! Chooses the tile and the splits of a matmul or a convolution, and launches the kernel that `tiles.cuh` makes of them.

use std::sync::Mutex;

use arrayvec::ArrayVec;

use super::launch::{KernelLaunch, Words, type_code, words};
use super::lines::{Lines, starts_aligned, vector_len};
use super::product::Product;
use super::source::{KernelFile, Specialisation};
use super::tile_shapes::{Arithmetic, Loads, TileShape};
use super::{BoundOp, MAX_SCRATCH_FLOATS, conv, matmul_tiles, trial};
use crate::backend::cuda::Cuda;
use crate::backend::{Backend, Binding, Memory};
use crate::layout::Walk;
use crate::op::tuning::CudaTuning;
use crate::op::{Epilogue, Function, Kind};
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

/// One way to compute a product.
struct Choice {
    arithmetic: Arithmetic,
    shape: &'static TileShape,
    splits: usize,
    /// Whether it leaves over half of the multiprocessors idle, and then its estimated time.
    cost: (bool, u64),
}

/// A kernel, and what it was made for.
#[derive(Clone, Copy, Debug)]
pub(super) struct TileKernel {
    pub kernel: Specialisation,
    pub shape: &'static TileShape,
    pub loads: [Loads; 2],
}

impl TileKernel {
    /// `None` if the file does not take the operands' dtypes, or a block needs more than `max_shared_bytes`.
    pub fn new(
        file: KernelFile,
        arithmetic: Arithmetic,
        shape: &'static TileShape,
        loads @ [a, b]: [Loads; 2],
        activation: Option<&'static Function>,
        max_shared_bytes: usize,
    ) -> Option<Self> {
        let TileShape { rows, columns, depth, stages, warps: [down, across, _], .. } = *shape;
        let blocks = arithmetic.resident_blocks(shape, loads, max_shared_bytes);
        let [a_along, b_along, a_aligned, b_aligned] = [a.along, b.along, a.aligned, b.aligned].map(usize::from);
        let unit = type_code(Some(arithmetic.unit)) as usize;
        let sizes = [rows, columns, depth, stages, down, across, blocks, a_along, b_along, a_aligned, b_aligned, unit];
        let kernel = file
            .specialised([a.dtype, b.dtype], arithmetic.form as usize, &CudaTuning::DEFAULT)?
            .with_sizes(&sizes, shape.threads(), arithmetic.shared_bytes(shape, loads))
            // A product with no activation skips it at run time, so that a network of ReLUs compiles each kernel once.
            .with_activation(activation.or_else(|| Some(Function::known("relu", DType::F32))));
        (blocks > 0).then_some(Self { kernel, shape, loads })
    }

    /// Whether the GPU may use the kernel. The first time, it must get a product of about these sizes right.
    pub fn passes_trial(self, cuda: &Cuda, tuning: &CudaTuning, sizes: [usize; 3], splits: usize) -> Result<bool> {
        let small_op = || match self.kernel.file {
            KernelFile::ConvTiles => conv::small_op(self.loads[0].dtype, sizes),
            _ => matmul_tiles::small_op(self.loads, sizes),
        };
        trial::passes(cuda, tuning, self.kernel, small_op, |small| {
            let product = match &small.op.kind {
                Kind::Conv(family) => conv::in_place(small, family),
                Kind::Matmul(family) => matmul_tiles::tiled(&Product::new(small, family)),
                _ => return Ok(()),
            };
            // SAFETY: the product describes the small op's own views, which were laid out to suit this kernel's loads.
            unsafe { product.launch(self, splits) }
        })
    }
}

impl TiledProduct<'_> {
    /// Computes the product with the fastest kernel that passes its trial, or declines its dtypes with `false`.
    ///
    /// # Safety
    /// The operands' words must be those that the file's kernel takes, and describe views within live buffers. The
    /// product's results must lie within the op's output, and its epilogue within the op's inputs.
    pub unsafe fn run(&self) -> Result<bool> {
        let (BoundOp { cuda, tuning, .. }, loads) = (self.bound, self.loads());
        let rounding = [(cuda.bf16, DType::BF16), (cuda.tf32, DType::F32)].into_iter().find(|option| option.0);
        let unit = if loads[0].dtype == DType::F32 { rounding.map(|option| option.1) } else { Some(loads[0].dtype) };
        let allowed = Arithmetic::allowed(cuda.context.architecture, tuning.matrix_units, unit);
        let mut choices: ArrayVec<Choice, 3> = allowed.filter_map(|arithmetic| self.fastest(arithmetic)).collect();
        choices.sort_by_key(|choice| (choice.arithmetic == Arithmetic::FMA, choice.cost));
        let (activation, max_shared_bytes) = (self.epilogue.activation, cuda.context.gpu.max_shared_bytes);
        for Choice { arithmetic, shape, splits, .. } in choices {
            let Some(kernel) = TileKernel::new(self.file, arithmetic, shape, loads, activation, max_shared_bytes)
            else {
                break;
            };
            // The trial has one tile, and goes round all of the stages.
            let sizes = [shape.rows, (shape.stages + 1) * shape.depth, shape.columns];
            // A dry run only compiles the kernel, which its trial needs too.
            let needs_trial = arithmetic != Arithmetic::FMA && self.bound.workspace.dry_run().is_none();
            if !needs_trial || kernel.passes_trial(cuda, tuning, sizes, 1)? {
                // SAFETY: the kernel was made for this product's file and loads, and the caller guarantees the rest.
                return unsafe { self.launch(kernel, splits) }.map(|()| true);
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
    fn fastest(&self, arithmetic: Arithmetic) -> Option<Choice> {
        let (tuning, gpu, inner) = (self.bound.tuning, self.bound.cuda.context.gpu, self.sizes[1]);
        let (multiprocessors, loads) = (gpu.multiprocessors as usize, self.loads());
        let resident = move |shape| arithmetic.resident_blocks(shape, loads, gpu.max_shared_bytes);
        let fits =
            |&shape: &&'static TileShape| shape.rows.max(shape.columns) <= tuning.max_tile && resident(shape) > 0;
        let choices = arithmetic.shapes(self.file, loads).iter().filter(fits).flat_map(|shape| {
            let tiles = self.batch.len() * self.tiles(shape).iter().product::<usize>();
            let room =
                if tiles > MAX_SPLIT_TILES { 1 } else { MAX_SCRATCH_FLOATS / (tiles * shape.rows * shape.columns) };
            // Accuracy needs some number of splits. A small result is faster with more, or multiprocessors would be idle.
            let needed = inner.div_ceil(MAX_SPLIT_LEN).min(room).max(1);
            let useful = (multiprocessors * tuning.tile_blocks / tiles).min(inner / tuning.min_split_len);
            (needed..=useful.min(tuning.max_splits).min(room).max(needed)).map(move |most| {
                let split_len = self.split_len(shape, most);
                let splits = inner.div_ceil(split_len);
                let time = shape.time((tiles * splits).div_ceil(multiprocessors), resident(shape), split_len, splits);
                Choice { arithmetic, shape, splits, cost: (2 * tiles * splits < multiprocessors, time as u64) }
            })
        });
        choices.min_by_key(|choice| choice.cost)
    }

    /// Launches the kernel with up to `splits` splits, or with one if there is no memory for more.
    ///
    /// # Safety
    /// As for [`Self::run`]. Also, this product's operands must suit the [`Loads`] that the kernel was made for.
    unsafe fn launch(&self, TileKernel { kernel, shape, .. }: TileKernel, splits: usize) -> Result<()> {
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

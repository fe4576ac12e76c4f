//! Chooses how a matmul runs: through cuBLAS if it can, and otherwise as a GEMV or in tiles, with split-K if that helps.

use super::launch::KernelLaunch;
use super::lines::{Lines, vector_len};
use super::product::Product;
use super::source::{KernelFile, Specialisation};
use super::{BoundOp, MAX_SCRATCH_FLOATS, cublas, matmul_tiles, rows};
use crate::op::{Limits, Matmul, Spec};
use crate::{DType, Result};

/// The length of a split is a multiple of this, so that no load crosses into the next split.
const SPLIT_UNIT: usize = 256;
/// The most loads of the matrix that a thread of `gemv_along.cu` issues before it uses the first, with one vector.
/// On an H200, 8 with blocks of 64 threads was faster than 3 and 6 with blocks of 128.
const MAX_IN_FLIGHT: usize = 8;

/// A GEMV kernel, set up for a product.
struct GemvKernel {
    kernel: Specialisation,
    /// In the order of the kernel's parameters.
    operands: [Lines; 2],
    /// The number of elements in one load.
    width: usize,
    /// The thread blocks for one split of one matrix.
    blocks: usize,
    /// The shortest split that pays for the launch which adds up the partial results.
    min_split_len: usize,
    /// The longest split that the kernel sums as accurately as the shader does.
    max_split_len: usize,
    work: u64,
}

pub(super) fn run(bound: &BoundOp, family: &Matmul) -> Result<bool> {
    let product = Product::new(bound, family);
    let gemv = GemvKernel::new(&product);
    if gemv.is_none() && matmul_tiles::beats_cublas(&product) && matmul_tiles::multiply(&product)? {
        return Ok(true);
    }
    // With four vectors of halves, cuBLAS was the faster on an H200.
    let is_one_along = |gemv: &GemvKernel| gemv.kernel.file == KernelFile::GemvAlong && gemv.operands[0].count == 1;
    let is_own = bound.tuning.own_gemv && gemv.as_ref().is_some_and(is_one_along);
    if !is_own && cublas::multiply(&product)? {
        return Ok(true);
    }
    match gemv {
        Some(kernel) => kernel.run(&product),
        None => matmul_tiles::multiply(&product),
    }
}

impl GemvKernel {
    fn new(product: &Product) -> Option<Self> {
        let (a, b, tuning) = (product.a, product.b, product.bound.tuning);
        let (vectors, lines) = if a.count <= b.count { (a, b) } else { (b, a) };
        if vectors.count > tuning.gemv_vectors {
            return None;
        }
        let (width, batch) = (vector_len(lines.dtype), &product.batch);
        let max_vectors = if vectors.count == 1 { 1 } else { tuning.gemv_vectors };
        let file = if lines.runs_along_inner() { KernelFile::GemvAlong } else { KernelFile::GemvAcross };
        let across = Self {
            kernel: file.specialised([vectors.dtype, lines.dtype], max_vectors, tuning)?,
            operands: [vectors, lines],
            width,
            // In `gemv_across`, each of a warp's 32 lanes takes `width` lines.
            blocks: lines.count.div_ceil(32 * width),
            min_split_len: tuning.min_split_len,
            max_split_len: 2048,
            work: (batch.len() as u64 * lines.count as u64 * lines.len as u64).saturating_mul(Limits::ELEMENT_WORK),
        };
        if file == KernelFile::GemvAcross {
            return Some(across);
        }
        let (packs, threads) = (lines.len.div_ceil(width), tuning.gemv_threads);
        // A team has a member to store the result for each vector.
        let team =
            rows::team_size(product.bound, batch.len() * lines.count, packs, tuning.gemv_share).clamp(4, threads);
        let is_whole = |operand: Lines| {
            operand.runs_along_inner() && operand.is_aligned(batch, width.min(vector_len(operand.dtype)))
        };
        let is_whole = is_whole(vectors) && is_whole(lines) && lines.len.is_multiple_of(width);
        // A thread's loads are divided evenly among its rounds.
        let (share, most) = (packs.div_ceil(team), if is_whole && max_vectors == 1 { MAX_IN_FLIGHT } else { 2 });
        let in_flight = share.div_ceil(share.div_ceil(most));
        Some(Self {
            kernel: across.kernel.with_sizes(&[team, is_whole.into(), in_flight], threads, 0),
            blocks: lines.count.div_ceil(threads / team),
            min_split_len: tuning.min_split_len.max(team * width * tuning.gemv_share),
            max_split_len: 512 * team,
            ..across
        })
    }

    fn run(&self, product: &Product) -> Result<bool> {
        let (bound, inner, tuning) = (product.bound, product.a.len, product.bound.tuning);
        let (blocks, output) = (self.blocks * product.batch.len(), &bound.op.outputs[0]);
        let results = output.layout.len();
        // Accuracy needs some number of splits. A small result is faster with more, or multiprocessors would be idle.
        let needed = inner.div_ceil(self.max_split_len);
        let busy = bound.cuda.context.gpu.multiprocessors as usize * tuning.gemv_blocks;
        let fastest = (busy / blocks).min(inner / self.min_split_len).min(tuning.max_splits);
        for splits in [fastest.min(MAX_SCRATCH_FLOATS / results).max(needed), needed] {
            let split_len = inner.div_ceil(splits).next_multiple_of(SPLIT_UNIT);
            let splits = inner.div_ceil(split_len);
            if splits == 1 {
                // SAFETY: with one split and no address, the kernel writes only the op's output.
                return unsafe { self.launch(product, blocks, split_len, None) }.map(|()| true);
            }
            if let Some(scratch) = bound.scratch(splits.saturating_mul(results))? {
                // SAFETY: the scratch memory holds an F32 copy of the result for each of the splits.
                unsafe { self.launch(product, blocks * splits, split_len, Some(scratch.address))? };
                let partial = Spec::dense(DType::F32, output.shape().clone());
                product.finish((&partial, scratch.binding()), splits, product.epilogue_specs(), output.clone())?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Launches `blocks` blocks, which cover a whole number of splits.
    ///
    /// # Safety
    /// `partials` must be the address of room for one F32 result for each split. Without it, there must be one split.
    unsafe fn launch(&self, product: &Product, blocks: usize, split_len: usize, partials: Option<u64>) -> Result<()> {
        let activation = product.epilogue.activation.filter(|_| partials.is_none());
        let (bound, [first, second]) = (product.bound, self.operands);
        let launch = KernelLaunch::new(self.kernel.with_activation(activation))
            .pointer(bound.input_addresses[first.view])
            .pointer(bound.input_addresses[second.view])
            .structure(&first.words(&product.batch, self.width))
            .structure(&second.words(&product.batch, self.width))
            .walk(&product.batch)
            .structure(&product.output_words(partials, split_len))
            // This is `lines_are_rows`.
            .number(usize::from(second.view == 0));
        // SAFETY: the arguments follow the kernel's signature. It reads only within the op's views, and writes one
        // dense result for each split, for which the caller guarantees the room.
        unsafe { launch.run(bound, blocks, self.work) }
    }
}

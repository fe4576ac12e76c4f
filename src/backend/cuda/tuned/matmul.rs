//! Picks a matmul's way: cuBLAS, a GEMV or the tiled kernel, and how to cut its inner axis.

use super::call::Call;
use super::lines::{Lines, wide};
use super::product::Product;
use super::scratch::SCRATCH_FLOATS;
use super::source::{File, Specialisation};
use super::{Job, cublas};
use crate::Result;
use crate::op::{Limits, Matmul};

/// The most vectors that a GEMV takes.
const THIN: usize = 4;
/// Parts are a multiple of every kernel's stride along the inner axis.
const PART_UNIT: usize = 256;
/// What `matmul_finish` sums accurately.
const MAX_PARTS: usize = 1024;

/// One of our kernels, set up for a product.
struct Method {
    kernel: Specialisation,
    /// As the kernel takes them.
    operands: [Lines; 2],
    /// Elements in a load.
    width: usize,
    /// For one part of one matrix.
    blocks: usize,
    /// How many blocks keep a multiprocessor busy.
    blocks_per_multiprocessor: usize,
    /// The longest part that it sums as accurately as the shader does.
    longest_part: usize,
    work: u64,
}

pub(super) fn run(job: &Job, family: &Matmul) -> Result<bool> {
    let product = Product::new(job, family);
    if cublas::multiply(&product)? {
        return Ok(true);
    }
    match Method::gemv(&product).or_else(|| Method::tiles(&product)) {
        Some(method) => method.run(&product),
        None => Ok(false),
    }
}

impl Method {
    fn gemv(product: &Product) -> Option<Self> {
        let (a, b) = (product.a, product.b);
        let (vectors, lines) = if a.count <= b.count { (a, b) } else { (b, a) };
        if vectors.count > THIN {
            return None;
        }
        let width = wide(lines.dtype);
        let (file, lines_per_block, longest_part) = match lines.runs_along_inner() {
            true => (File::GemvAlong, 4, 16_384),
            false => (File::GemvAcross, 32 * width, 2048),
        };
        let most = if vectors.count == 1 { 1 } else { THIN };
        let elements = product.batch.len() as u64 * lines.count as u64 * lines.len as u64;
        Some(Self {
            kernel: file.specialised([vectors.dtype, lines.dtype], most)?,
            operands: [vectors, lines],
            width,
            blocks: lines.count.div_ceil(lines_per_block),
            blocks_per_multiprocessor: 4,
            longest_part,
            work: elements.saturating_mul(Limits::ELEMENT_WORK),
        })
    }

    fn tiles(product: &Product) -> Option<Self> {
        let (a, b, batches) = (product.a, product.b, product.batch.len());
        let tiles = |side: usize| a.count.div_ceil(side) * b.count.div_ceil(side);
        // The large tile reads shared memory half as often, which pays unless it idles multiprocessors or is mostly padding.
        let fills = batches * tiles(128) >= product.job.cuda.multiprocessors() as usize;
        let side = if fills && 3 * tiles(128) <= tiles(64) { 128 } else { 64 };
        Some(Self {
            kernel: File::MatmulTiles.specialised([a.dtype, b.dtype], side)?,
            operands: [a, b],
            width: 4,
            blocks: tiles(side),
            blocks_per_multiprocessor: 1,
            longest_part: 32_768,
            work: ((batches * tiles(side)) as u64 * (side * side) as u64).saturating_mul(a.len as u64),
        })
    }

    fn run(&self, product: &Product) -> Result<bool> {
        let (job, len) = (product.job, product.a.len);
        let (blocks, results) = (self.blocks * product.batch.len(), product.rows() * product.b.count);
        // A small result leaves multiprocessors idle unless they share its inner axis.
        let busy = job.cuda.multiprocessors() as usize * self.blocks_per_multiprocessor;
        let wanted = (busy / blocks).min(len / PART_UNIT).min(SCRATCH_FLOATS / results);
        let parts = wanted.max(len.div_ceil(self.longest_part));
        let part_len = len.div_ceil(parts).next_multiple_of(PART_UNIT);
        let parts = len.div_ceil(part_len);
        let loan = match parts {
            1 => None,
            ..=MAX_PARTS => match job.cuda.tuned.scratch.borrow(job.cuda, parts.saturating_mul(results))? {
                None => return Ok(false),
                loan => loan,
            },
            _ => return Ok(false),
        };
        let partials = loan.as_ref().map(|loan| loan.address);
        let activation = product.epilogue.activation.filter(|_| partials.is_none());
        let [first, second] = self.operands;
        let mut call = Call::new(self.kernel.with_activation(activation))
            .pointer(job.inputs[first.view])
            .pointer(job.inputs[second.view])
            .structure(&first.words(&product.batch, self.width))
            .structure(&second.words(&product.batch, self.width))
            .walk(&product.batch)
            .structure(&product.result(partials, part_len));
        if self.kernel.file != File::MatmulTiles {
            call = call.number(usize::from(second.view == 0));
        }
        // SAFETY: the arguments describe the op's operands, and the loan holds every part.
        unsafe {
            call.launch(job.cuda, blocks * parts, self.work)?;
            partials.map_or(Ok(true), |address| product.finish(address, parts, 0..product.rows()))
        }
    }
}

//! Matmul through cuBLAS, where it is installed and takes the operands as they lie.
//!
//! cuBLAS is column-major, so it is asked for the transposed product `bᵀ aᵀ`, which is our row-major result.

use std::ffi::{c_int, c_longlong, c_void};
use std::ops::Range;
use std::ptr::from_ref;

use super::cublas_handle::{Cublas, SUCCESS};
use super::lines::Lines;
use super::product::Product;
use super::scratch::SCRATCH_FLOATS;
use crate::backend::cuda::Version;
use crate::sync::lock;
use crate::{DType, Result};

// The values of cublas_api.h and library_types.h.
const OP_N: c_int = 0;
const OP_T: c_int = 1;
const R_32F: c_int = 0;
const R_64F: c_int = 1;
const R_16F: c_int = 2;
const R_16BF: c_int = 14;
const COMPUTE_32F: c_int = 68;
const COMPUTE_64F: c_int = 70;
const COMPUTE_32F_FAST_TF32: c_int = 77;
const GEMM_DEFAULT: c_int = -1;

/// cuBLAS may sum in sequence. Past this, an F32 or F64 sum goes to kernels that keep it accurate.
const LONGEST_WIDE_SUM: usize = 16_384;
/// Past this many calls for a batch that is not evenly strided, one launch of our kernel is cheaper.
const MAX_CALLS: usize = 32;

/// How a matrix lies in memory, in cuBLAS's terms.
#[derive(Clone, Copy)]
struct Stored {
    /// Whether a column of what is stored is one of the lines.
    along_inner: bool,
    leading: c_int,
}

impl Stored {
    fn of(lines: &Lines) -> Option<Self> {
        let columns = |len: usize, step: isize, count: usize, leading: isize| {
            let leading = if count == 1 { len as isize } else { leading };
            ((len == 1 || step == 1) && leading >= len as isize).then_some(leading as c_int)
        };
        let along = columns(lines.len, lines.inner_step, lines.count, lines.line_step);
        let leading = along.or_else(|| columns(lines.count, lines.line_step, lines.len, lines.inner_step))?;
        Some(Self { along_inner: along.is_some(), leading })
    }
}

/// A product that cuBLAS can take.
struct Request<'a> {
    product: &'a Product<'a>,
    stored: [Stored; 2],
    element_type: c_int,
    compute_type: c_int,
    /// The size of the batch's last axis, which one call can step along, and the operands' steps.
    run: (usize, [c_longlong; 2]),
}

/// Computes the product, or declines.
pub(super) fn multiply(product: &Product) -> Result<bool> {
    let cuda = product.job.cuda;
    let Some(request) = Request::new(product) else {
        return Ok(false);
    };
    match cuda.tuned.cublas.get(cuda) {
        Some(cublas) => request.run(cublas),
        None => Ok(false),
    }
}

impl<'a> Request<'a> {
    fn new(product: &'a Product<'a>) -> Option<Self> {
        let (cuda, a, b) = (product.job.cuda, &product.a, &product.b);
        let is_ampere = cuda.capability() >= Version(8, 0);
        let (element_type, compute_type) = match a.dtype {
            DType::F32 if cuda.tf32 && is_ampere => (R_32F, COMPUTE_32F_FAST_TF32),
            DType::F32 if a.len <= LONGEST_WIDE_SUM => (R_32F, COMPUTE_32F),
            DType::F64 if a.len <= LONGEST_WIDE_SUM && !product.has_epilogue() => (R_64F, COMPUTE_64F),
            DType::F16 => (R_16F, COMPUTE_32F),
            DType::BF16 if is_ampere => (R_16BF, COMPUTE_32F),
            _ => return None,
        };
        let &(size, [a_step, b_step, ..]) = product.batch.axes.last()?;
        let is_even = a_step >= 0 && b_step >= 0 && product.batch.len() / size <= MAX_CALLS;
        let stored = [Stored::of(a)?, Stored::of(b)?];
        (is_even && a.dtype == b.dtype).then_some(Self {
            product,
            stored,
            element_type,
            compute_type,
            run: (size, [a_step as c_longlong, b_step as c_longlong]),
        })
    }

    /// Goes through the batch's rows in pieces that fit the work budget, and the scratch memory if that is needed.
    fn run(&self, cublas: &Cublas) -> Result<bool> {
        let product = self.product;
        let (job, rows, columns) = (product.job, product.a.count, product.b.count);
        let row_work = columns as u64 * product.a.len as u64;
        let mut most_rows = (job.cuda.limits.work_budget / row_work).clamp(1, product.rows() as u64) as usize;
        // A half type is rounded once, after the epilogue, so its sums wait in F32.
        let mut loan = None;
        if product.has_epilogue() && product.a.dtype != DType::F32 {
            most_rows = most_rows.min(SCRATCH_FLOATS / columns).max(1);
            loan = job.cuda.tuned.scratch.borrow(job.cuda, most_rows * columns)?;
            if loan.is_none() {
                return Ok(false);
            }
        }
        // Whole tiles keep cuBLAS's kernels full and its operands aligned.
        let piece_rows = if most_rows > 256 { most_rows / 256 * 256 } else { most_rows };
        let mut first = 0;
        while first < product.rows() {
            let (matrix, row) = (first / rows, first % rows);
            let (matrices, count) = match most_rows / rows {
                0 => (1, piece_rows.min(rows - row)),
                whole => (whole.min(self.run.0 - matrix % self.run.0), rows),
            };
            let piece = first..first + matrices * count;
            let target = match &loan {
                Some(loan) => (loan.address, R_32F),
                None => (job.output + first as u64 * (columns * product.a.dtype.size()) as u64, self.element_type),
            };
            // SAFETY: the piece lies within the operands, and the target holds its results.
            let multiply = || unsafe { self.call(cublas, matrix..matrix + matrices, row..row + count, target) };
            let status = job.cuda.timed(multiply)?;
            if status != SUCCESS {
                // Our own kernel writes the whole result again, or finds that the device is lost.
                log::debug!("{}: cuBLAS gave status {status}, so a kernel of ours runs", job.op.name);
                return Ok(false);
            }
            job.cuda.count(piece.len() as u64 * row_work)?;
            first = piece.end;
            // SAFETY: cuBLAS has put the piece's sums there, as F32.
            if product.has_epilogue() && !unsafe { product.finish(target.0, 1, piece)? } {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Queues the product of some rows of some matrices, and gives cuBLAS's status.
    ///
    /// # Safety
    /// The matrices must be in one run of the batch, and `target`, an address and a type, must hold the results.
    unsafe fn call(
        &self,
        cublas: &Cublas,
        matrices: Range<usize>,
        rows: Range<usize>,
        target: (u64, c_int),
    ) -> Result<c_int> {
        let product = self.product;
        let (job, a, b) = (product.job, &product.a, &product.b);
        let [a_start, b_start, ..] = product.batch.locate(matrices.start);
        let a_start = a_start.wrapping_add_signed(rows.start as isize * a.line_step);
        let address = |input: usize, start: usize| job.inputs[input] + start as u64 * a.dtype.size() as u64;
        let ([a_stored, b_stored], [a_step, b_step]) = (self.stored, self.run.1);
        let (one, zero): (*const c_void, *const c_void) = match a.dtype {
            DType::F64 => (from_ref(&1.0_f64).cast(), from_ref(&0.0_f64).cast()),
            _ => (from_ref(&1.0_f32).cast(), from_ref(&0.0_f32).cast()),
        };
        let handle = lock(&cublas.handle);
        // SAFETY: the caller vouches for the memory, and the two factors are constants of the compute type.
        cublas.context.ask(|_| unsafe {
            (cublas.gemm)(
                handle.0,
                if b_stored.along_inner { OP_T } else { OP_N },
                if a_stored.along_inner { OP_N } else { OP_T },
                b.count as c_int,
                rows.len() as c_int,
                a.len as c_int,
                one,
                address(1, b_start),
                self.element_type,
                b_stored.leading,
                b_step,
                address(0, a_start),
                self.element_type,
                a_stored.leading,
                a_step,
                zero,
                target.0,
                target.1,
                b.count as c_int,
                (rows.len() * b.count) as c_longlong,
                matrices.len() as c_int,
                self.compute_type,
                GEMM_DEFAULT,
            )
        })
    }
}

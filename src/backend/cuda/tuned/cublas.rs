//! Matmul through cuBLAS, where it is installed and can read the operands in place.
//!
//! cuBLAS is column-major, so it computes the transposed product `bᵀ aᵀ`, which is our row-major result. It has no
//! epilogue, so a second launch applies that.

use std::ffi::{c_int, c_longlong, c_void};
use std::ops::Range;
use std::ptr::from_ref;

use super::cublas_handle::{Cublas, SUCCESS};
use super::lines::Lines;
use super::product::Product;
use super::{MAX_SCRATCH_FLOATS, Scratch};
use crate::backend::cuda::Version;
use crate::layout::{Layout, Shape, Walk};
use crate::op::{Epilogue, Spec};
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

/// cuBLAS may sum serially, which loses accuracy. An F32 or F64 product with a longer inner axis goes to our own
/// kernels.
const MAX_INNER_LEN: usize = 16_384;

/// An operand as the column-major matrix that cuBLAS reads.
#[derive(Clone, Copy)]
struct ColumnMajor {
    /// Whether that matrix's columns are the operand's lines.
    along_inner: bool,
    /// The leading dimension, which is the stride from one column to the next.
    leading: c_int,
}

impl ColumnMajor {
    fn of(lines: &Lines) -> Option<Self> {
        let columns = |len: usize, stride: isize, count: usize, leading: isize| {
            let leading = if count == 1 { len as isize } else { leading };
            ((len == 1 || stride == 1) && leading >= len as isize).then_some(leading as c_int)
        };
        let along = columns(lines.len, lines.inner_stride, lines.count, lines.line_stride);
        let leading = along.or_else(|| columns(lines.count, lines.line_stride, lines.len, lines.inner_stride))?;
        Some(Self { along_inner: along.is_some(), leading })
    }
}

/// A product that cuBLAS can take.
struct GemmRequest<'a> {
    product: &'a Product<'a>,
    stored: [ColumnMajor; 2],
    element_type: c_int,
    compute_type: c_int,
    /// The size of the batch's last axis, which one strided-batched call can cover, and each view's stride along
    /// it.
    last_axis: (usize, [isize; Walk::VIEWS]),
}

/// Computes the product, or declines with `false`.
pub(super) fn multiply(product: &Product) -> Result<bool> {
    let cuda = product.bound.cuda;
    let Some(request) = GemmRequest::new(product) else {
        return Ok(false);
    };
    cuda.tuned.cublas.get(cuda).map_or(Ok(false), |cublas| request.run(cublas))
}

impl<'a> GemmRequest<'a> {
    fn new(product: &'a Product<'a>) -> Option<Self> {
        let (cuda, a, b) = (product.bound.cuda, &product.a, &product.b);
        let is_ampere = cuda.context.gpu.capability >= Version(8, 0);
        let (element_type, compute_type) = match a.dtype {
            DType::F32 if cuda.tf32 && is_ampere => (R_32F, COMPUTE_32F_FAST_TF32),
            DType::F32 if a.len <= MAX_INNER_LEN => (R_32F, COMPUTE_32F),
            DType::F64 if a.len <= MAX_INNER_LEN && !product.has_epilogue() => (R_64F, COMPUTE_64F),
            DType::F16 => (R_16F, COMPUTE_32F),
            DType::BF16 if is_ampere => (R_16BF, COMPUTE_32F),
            _ => return None,
        };
        let last_axis @ (size, [a_stride, b_stride, ..]) = *product.batch.axes.last()?;
        let fits = a_stride >= 0 && b_stride >= 0 && product.batch.len() / size <= product.bound.tuning.cublas_calls;
        let stored = [ColumnMajor::of(a)?, ColumnMajor::of(b)?];
        (fits && a.dtype == b.dtype).then_some(Self { product, stored, element_type, compute_type, last_axis })
    }

    /// Multiplies the batch in pieces that fit the work budget, and the scratch memory if that is needed. A piece is
    /// some rows of one matrix, or some whole matrices along the batch's last axis.
    fn run(&self, cublas: &Cublas) -> Result<bool> {
        let product = self.product;
        let (bound, rows, columns) = (product.bound, product.a.count, product.b.count);
        let row_work = columns as u64 * product.a.len as u64;
        let mut most_rows = (bound.cuda.limits.work_budget / row_work).clamp(1, product.rows() as u64) as usize;
        // A half-precision result is rounded once, after the epilogue, so its sums first go to F32 scratch memory.
        let mut scratch = None;
        if product.has_epilogue() && product.a.dtype != DType::F32 {
            most_rows = most_rows.min(MAX_SCRATCH_FLOATS / columns).max(1);
            scratch = bound.scratch(most_rows * columns)?;
            if scratch.is_none() {
                return Ok(false);
            }
        }
        // A multiple of 256 rows keeps cuBLAS's tiles full and its operands aligned.
        let piece_rows = if most_rows > 256 { most_rows / 256 * 256 } else { most_rows };
        let mut first = 0;
        while first < product.rows() {
            let (matrix, row) = (first / rows, first % rows);
            let (matrices, count) = match most_rows / rows {
                0 => (1, piece_rows.min(rows - row)),
                whole => (whole.min(self.last_axis.0 - matrix % self.last_axis.0), rows),
            };
            let (matrices, rows) = (matrix..matrix + matrices, row..row + count);
            let target = match &scratch {
                Some(scratch) => (scratch.address, R_32F),
                None => {
                    (bound.output_address + first as u64 * (columns * product.a.dtype.size()) as u64, self.element_type)
                }
            };
            // SAFETY: the piece ends within its matrix, or within the batch's last axis. The scratch memory holds
            // `most_rows` rows, which no piece exceeds, and the dense output holds the piece from row `first` on.
            let multiply = || unsafe { self.gemm(cublas, &matrices, &rows, target) };
            let status = bound.cuda.timed(multiply)?;
            if status != SUCCESS {
                // Our own kernel then writes the whole result again, or finds that the device is lost.
                log::debug!("{}: cuBLAS gave status {status}, so a kernel of ours runs", bound.op.name);
                return Ok(false);
            }
            let piece_len = matrices.len() * rows.len();
            bound.cuda.stream.count(piece_len as u64 * row_work)?;
            if product.has_epilogue() {
                self.apply_epilogue(&matrices, &rows, scratch.as_ref())?;
            }
            first += piece_len;
        }
        Ok(true)
    }

    /// Applies the epilogue to one piece's sums, which are in `scratch`, or else already in the F32 output.
    fn apply_epilogue(&self, matrices: &Range<usize>, rows: &Range<usize>, scratch: Option<&Scratch>) -> Result<()> {
        let product = self.product;
        let shape = Shape::from_iter([matrices.len(), rows.len(), product.b.count]);
        let mut output = Spec::dense(product.a.dtype, shape.clone());
        output.layout.offset = (matrices.start * product.a.count + rows.start) * product.b.count;

        let (epilogue, [row_stride, column_stride]) = (product.epilogue_specs(), product.residual_strides);
        let residual = epilogue.residual.map(|residual| {
            let offset = product.batch.locate(matrices.start)[2].wrapping_add_signed(rows.start as isize * row_stride);
            let strides = [self.last_axis.1[2], row_stride, column_stride].into_iter().collect();
            residual.viewed(Layout { shape: shape.clone(), strides, offset })
        });
        let (sums, binding) = match scratch {
            Some(scratch) => (Spec::dense(DType::F32, shape), scratch.binding()),
            None => (output.clone(), product.bound.output.clone()),
        };
        product.finish((&sums, binding), 1, Epilogue { residual: residual.as_ref(), ..epilogue }, output)
    }

    /// Queues the product of some rows of some matrices, and returns cuBLAS's status.
    ///
    /// # Safety
    /// `rows` must be rows of the left operand, and `matrices` must differ only along the batch's last axis. `target`,
    /// an address and a cuBLAS type, must have room for the dense results.
    unsafe fn gemm(
        &self,
        cublas: &Cublas,
        matrices: &Range<usize>,
        rows: &Range<usize>,
        target: (u64, c_int),
    ) -> Result<c_int> {
        let product = self.product;
        let (bound, a, b) = (product.bound, &product.a, &product.b);
        let [a_start, b_start, ..] = product.batch.locate(matrices.start);
        let a_start = a_start.wrapping_add_signed(rows.start as isize * a.line_stride);
        let address = |input: usize, start: usize| bound.input_addresses[input] + start as u64 * a.dtype.size() as u64;
        let ([a_stored, b_stored], [a_stride, b_stride, ..]) = (self.stored, self.last_axis.1);
        let (one, zero): (*const c_void, *const c_void) = match a.dtype {
            DType::F64 => (from_ref(&1.0_f64).cast(), from_ref(&0.0_f64).cast()),
            _ => (from_ref(&1.0_f32).cast(), from_ref(&0.0_f32).cast()),
        };
        let handle = lock(&cublas.handle);
        // SAFETY: the handle is locked and its context is current. The operands' addresses and strides come from the
        // op's views, and the caller guarantees the ranges and the target. Alpha and beta are statics of the compute
        // type.
        cublas.context.with_current(|_| unsafe {
            (cublas.functions.gemm)(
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
                b_stride as c_longlong,
                address(0, a_start),
                self.element_type,
                a_stored.leading,
                a_stride as c_longlong,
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

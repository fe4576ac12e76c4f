//! Matmul through cuBLAS's Lt interface, where it is installed and can read the operands in place.
//!
//! cuBLAS is column-major, so it computes the transposed product `bᵀ aᵀ`, which is our row-major result. It adds a bias
//! and a residual itself. Its activations are not ours: its GELU is the tanh form, and it does not say what its ReLU
//! makes of NaN. So an epilogue with an activation takes a second launch.

use std::ops::Range;
use std::sync::Arc;

use super::cublas_gemm::{GemmAddresses, GemmCall, GemmShape, MatrixLayout};
use super::cublas_handle::Cublas;
use super::lines::{Lines, starts_aligned, vector_len};
use super::product::Product;
use super::{MAX_SCRATCH_FLOATS, Scratch};
use crate::backend::cuda::Version;
use crate::backend::cuda::code::Code;
use crate::backend::cuda::command::{Action, Command};
use crate::layout::{Layout, Shape, Walk};
use crate::op::{Epilogue, Spec};
use crate::{DType, Result};

/// cuBLAS may sum serially, which loses accuracy. An F32 or F64 product with a longer inner axis goes to our own
/// kernels.
const MAX_INNER_LEN: usize = 16_384;
/// No algorithm needs its operands to be aligned to more bytes than this.
const MAX_ALIGNMENT: u64 = 256;

/// An operand as the column-major matrix that cuBLAS reads.
#[derive(Clone, Copy)]
struct ColumnMajor {
    /// Whether that matrix's columns are the operand's lines.
    along_inner: bool,
    /// The leading dimension, which is the stride from one column to the next.
    leading: usize,
}

/// The leading dimension of `count` columns of `len` elements with these strides, if cuBLAS can read them.
fn leading_dimension(len: usize, stride: isize, count: usize, leading: isize) -> Option<usize> {
    let leading = if count == 1 { len as isize } else { leading };
    ((len == 1 || stride == 1) && leading >= len as isize).then_some(leading as usize)
}

impl ColumnMajor {
    fn of(lines: &Lines) -> Option<Self> {
        let along = leading_dimension(lines.len, lines.inner_stride, lines.count, lines.line_stride);
        let across = || leading_dimension(lines.count, lines.line_stride, lines.len, lines.inner_stride);
        Some(Self { along_inner: along.is_some(), leading: along.or_else(across)? })
    }

    /// The layout of `count` of the operand's lines.
    fn layout(self, lines: &Lines, count: usize, batch_stride: isize) -> MatrixLayout {
        let (rows, columns) = if self.along_inner { (lines.len, count) } else { (count, lines.len) };
        MatrixLayout { dtype: lines.dtype, rows, columns, leading: self.leading, batch_stride }
    }
}

/// A product that cuBLAS can take.
struct GemmRequest<'a> {
    product: &'a Product<'a>,
    stored: [ColumnMajor; 2],
    may_use_tf32: bool,
    /// The size of the batch's last axis, which one strided-batched call can cover, and each view's stride along
    /// it.
    last_axis: (usize, [isize; Walk::VIEWS]),
    /// Whether the product has an epilogue that cuBLAS cannot apply.
    needs_second_launch: bool,
}

/// Some rows of one matrix, or some whole matrices along the batch's last axis.
struct Piece {
    matrices: Range<usize>,
    rows: Range<usize>,
}

/// Computes the product, or declines with `false`.
pub(super) fn multiply(product: &Product) -> Result<bool> {
    let cuda = product.bound.cuda;
    let Some(request) = GemmRequest::new(product) else {
        return Ok(false);
    };
    cuda.tuned.cublas.get(cuda).map_or(Ok(false), |cublas| request.run(cublas))
}

/// Whether cuBLAS can apply the product's whole epilogue, so that the product takes no second launch.
pub(super) fn applies_epilogue(product: &Product) -> bool {
    let (Epilogue { bias, activation, residual, .. }, dtype) = (product.epilogue_specs(), product.a.dtype);
    let [row_stride, column_stride] = product.residual_strides;
    let is_matrix = leading_dimension(product.b.count, column_stride, product.a.count, row_stride).is_some()
        && product.batch.axes.last().is_some_and(|(_, strides)| strides[2] >= 0);
    let is_rounded_once = dtype.size() > 2 || !product.has_epilogue() || is_aligned(product);
    activation.is_none()
        && is_rounded_once
        && bias.is_none_or(|bias| bias.dtype == dtype && bias.layout.is_contiguous())
        && residual.is_none_or(|residual| residual.dtype == dtype && is_matrix)
}

/// Whether every row of every matrix starts at a multiple of 16 bytes, and has a multiple of 16.
///
/// cuBLAS's kernels for other products round a half-precision sum before they add the epilogue's operands. On an H200
/// with cuBLAS 13, that was so for most shapes that are not aligned, and for none that are.
fn is_aligned(product: &Product) -> bool {
    let (width, Epilogue { bias, residual, .. }) = (vector_len(product.a.dtype), product.epilogue_specs());
    let residual_rows = product.residual_strides[0].unsigned_abs();
    [product.a.len, product.b.count, residual_rows, bias.map_or(0, |bias| bias.layout.offset)]
        .iter()
        .all(|elements| elements.is_multiple_of(width))
        && [product.a, product.b].iter().all(|lines| lines.is_aligned(&product.batch, width))
        && (residual.is_none() || starts_aligned(&product.batch, 2, width))
}

impl<'a> GemmRequest<'a> {
    fn new(product: &'a Product<'a>) -> Option<Self> {
        let (cuda, a, b) = (product.bound.cuda, &product.a, &product.b);
        let is_ampere = cuda.context.gpu.capability >= Version(8, 0);
        let may_use_tf32 = a.dtype == DType::F32 && cuda.tf32 && is_ampere;
        let takes_dtype = match a.dtype {
            DType::F32 => may_use_tf32 || a.len <= MAX_INNER_LEN,
            DType::F64 => a.len <= MAX_INNER_LEN && !product.has_epilogue(),
            DType::F16 => true,
            DType::BF16 => is_ampere,
            _ => false,
        };
        let last_axis @ (size, [a_stride, b_stride, ..]) = *product.batch.axes.last()?;
        let fits = a_stride >= 0 && b_stride >= 0 && product.batch.len() / size <= product.bound.tuning.cublas_calls;
        let (stored, needs_second_launch) = ([ColumnMajor::of(a)?, ColumnMajor::of(b)?], !applies_epilogue(product));
        let request = Self { product, stored, may_use_tf32, last_axis, needs_second_launch };
        (takes_dtype && fits && a.dtype == b.dtype).then_some(request)
    }

    /// Multiplies the batch in pieces that fit the work budget, and the scratch memory if that is needed.
    ///
    /// It may decline after some pieces. Our own kernel then writes the whole result again, or finds that the device is
    /// lost.
    fn run(&self, cublas: &Arc<Cublas>) -> Result<bool> {
        let product = self.product;
        let (bound, rows, columns) = (product.bound, product.a.count, product.b.count);
        let row_work = columns as u64 * product.a.len as u64;
        let mut most_rows = (bound.cuda.limits.work_budget / row_work).clamp(1, product.rows() as u64) as usize;
        // A half-precision result is rounded once, after the epilogue, so its sums first go to F32 scratch memory.
        let mut sums = None;
        if self.needs_second_launch && product.a.dtype != DType::F32 {
            most_rows = most_rows.min(MAX_SCRATCH_FLOATS / columns).max(1);
            sums = bound.scratch(most_rows * columns)?;
            if sums.is_none() {
                return Ok(false);
            }
        }
        // A multiple of 256 rows keeps cuBLAS's tiles full and its operands aligned.
        let piece_rows = if most_rows > 256 { most_rows / 256 * 256 } else { most_rows };
        let (mut first, mut workspace) = (0, None::<Scratch>);
        while first < product.rows() {
            let (matrix, row) = (first / rows, first % rows);
            let (matrices, count) = match most_rows / rows {
                0 => (1, piece_rows.min(rows - row)),
                whole => (whole.min(self.last_axis.0 - matrix % self.last_axis.0), rows),
            };
            let piece = Piece { matrices: matrix..matrix + matrices, rows: row..row + count };
            let (shape, mut addresses) = self.describe(&piece, sums.as_ref());
            let Some(algorithm) = shape.algorithm(cublas, addresses.bias)? else { return Ok(false) };
            if algorithm.workspace_bytes as u64 > workspace.as_ref().map_or(0, |it| it.bytes) {
                let Some(larger) = bound.scratch(algorithm.workspace_bytes.div_ceil(4))? else { return Ok(false) };
                workspace = Some(larger);
            }
            addresses.workspace = workspace.as_ref().map_or(0, |it| it.address);

            let action = Action::Gemm(Arc::new(GemmCall { cublas: Arc::clone(cublas), shape, algorithm, addresses }));
            let command = Command { action, work: (matrices * count) as u64 * row_work };
            match bound.workspace.dry_run() {
                Some(dry_run) => dry_run.note_launch(command.shape()),
                // SAFETY: the shape and the addresses come from the op's views, and the piece ends within its matrix,
                // or within the batch's last axis. `sums` holds `most_rows` rows, which no piece exceeds.
                None if unsafe { bound.cuda.submit(command)? } == Code::SUCCESS => {}
                None => return Ok(false),
            }
            if self.needs_second_launch {
                self.apply_epilogue(&piece, sums.as_ref())?;
            }
            first += matrices * count;
        }
        Ok(true)
    }

    /// The position of the piece's first element in the left operand, the right operand, the residual and the result.
    fn starts(&self, piece: &Piece) -> [usize; 4] {
        let (product, row) = (self.product, piece.rows.start);
        let [a, b, residual, ..] = product.batch.locate(piece.matrices.start);
        [
            a.wrapping_add_signed(row as isize * product.a.line_stride),
            b,
            residual.wrapping_add_signed(row as isize * product.residual_strides[0]),
            (piece.matrices.start * product.a.count + row) * product.b.count,
        ]
    }

    /// The GEMM that computes a piece, into `sums` if that is given, and otherwise into the op's output.
    fn describe(&self, piece: &Piece, sums: Option<&Scratch>) -> (GemmShape, GemmAddresses) {
        let product = self.product;
        let (bound, a, b, rows) = (product.bound, &product.a, &product.b, piece.rows.len());
        let ([a_start, b_start, residual_start, start], [a_stored, b_stored]) = (self.starts(piece), self.stored);
        let [a_stride, b_stride, residual_stride, ..] = self.last_axis.1;
        let at = |buffer: u64, position: usize| buffer + position as u64 * a.dtype.size() as u64;

        let (dtype, target) = sums.map_or((a.dtype, at(bound.output_address, start)), |it| (DType::F32, it.address));
        let batch_stride = (rows * b.count) as isize;
        let result = MatrixLayout { dtype, rows: b.count, columns: rows, leading: b.count, batch_stride };
        let Epilogue { bias, residual, .. } = if self.needs_second_launch { Epilogue::NONE } else { product.epilogue };
        let (addend, addend_address) = residual.map_or((result, target), |input| {
            let leading = product.residual_strides[0].max(b.count as isize) as usize;
            let layout = MatrixLayout { leading, batch_stride: residual_stride, ..result };
            (layout, at(bound.input_addresses[input], residual_start))
        });
        let bias = bias.map_or(0, |input| at(bound.input_addresses[input], bound.op.inputs[input].layout.offset));

        let [left, right] = [at(bound.input_addresses[0], a_start), at(bound.input_addresses[1], b_start)];
        let shape = GemmShape {
            matrices: [b_stored.layout(b, b.count, b_stride), a_stored.layout(a, rows, a_stride), addend, result],
            alignments: [right, left, addend_address, target | bias]
                .map(|it| 1 << (it | MAX_ALIGNMENT).trailing_zeros()),
            transposes: [b_stored.along_inner, !a_stored.along_inner],
            batches: piece.matrices.len(),
            may_use_tf32: self.may_use_tf32,
            has_bias: bias != 0,
            adds_c: residual.is_some(),
        };
        (shape, GemmAddresses { matrices: [right, left, addend_address, target], bias, workspace: 0 })
    }

    /// Applies the epilogue to one piece's sums, which are in `sums`, or else already in the F32 output.
    fn apply_epilogue(&self, piece: &Piece, sums: Option<&Scratch>) -> Result<()> {
        let (product, [.., residual_start, start]) = (self.product, self.starts(piece));
        let shape = Shape::from_iter([piece.matrices.len(), piece.rows.len(), product.b.count]);
        let mut output = Spec::dense(product.a.dtype, shape.clone());
        output.layout.offset = start;

        let (epilogue, [row_stride, column_stride]) = (product.epilogue_specs(), product.residual_strides);
        let residual = epilogue.residual.map(|residual| {
            let strides = [self.last_axis.1[2], row_stride, column_stride].into_iter().collect();
            residual.viewed(Layout { shape: shape.clone(), strides, offset: residual_start })
        });
        let (sums, binding) = match sums {
            Some(scratch) => (Spec::dense(DType::F32, shape), scratch.binding()),
            None => (output.clone(), product.bound.output.clone()),
        };
        product.finish((&sums, binding), 1, Epilogue { residual: residual.as_ref(), ..epilogue }, output)
    }
}

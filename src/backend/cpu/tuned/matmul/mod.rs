//! Batched matrix products of every dtype: one GEMM driver, and the microkernels that plug into it.
//!
//! The [`driver`] cuts a product into blocks that fit the caches, shares them among threads and runs the loop nest.
//! A [`Microkernel`](driver::Microkernel) packs its operands and multiplies a few rows by a block:
//!
//! - [`float`] takes F32, F16 and BF16, and also serves convolutions.
//! - [`generic`] takes F64, the integers and 8-bit quantised operands.
//! - [`gemv`] takes products of a few rows, of any dtype but the 8-bit ones, and packs nothing.
//!
//! All of them end with the same [`Epilogue`]. The order in which an element's terms are added depends only on the
//! sizes and the strides, never on the number of threads.

mod driver;
mod epilogue;
pub(super) mod float;
mod gemv;
pub(super) mod generic;
mod panels;
mod register_epilogue;
mod sums;
#[cfg(test)]
mod tests;

pub(super) use epilogue::{Activation, Epilogue};
pub(in crate::backend::cpu) use panels::Panels;
pub(super) use register_epilogue::RegisterEpilogue;

use super::engine::Engine;
use super::matrix::Matrix;
use crate::{DType, Result};

/// The matrices of one product, `output = epilogue(left × right)`.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    /// `[m, k]`.
    pub left: Matrix,
    /// `[k, n]`.
    pub right: Matrix,
    pub epilogue: Epilogue,
    /// `[m, n]`, with adjacent columns. It is F32 if the operands are F32, F16 or BF16.
    pub output: Matrix,
}

impl Operands {
    /// The operands that give the transpose of a product with one column, whose output is dense.
    fn transposed(self) -> Self {
        Self {
            left: self.right.transposed(),
            right: self.left.transposed(),
            epilogue: self.epilogue.map(Matrix::transposed),
            output: self.output.transposed(),
        }
    }
}

/// `batches` products of `[m, k]` by `[k, n]`. No size is 0.
///
/// A product is *valid* if each batch's matrices have these sizes, no two outputs overlap, and while it is computed
/// nothing else uses the outputs or writes the operands.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    /// The op's name, for errors.
    pub op: &'static str,
    pub batches: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Gives each batch's matrices, which differ only in where they start.
    pub operands: &'a (dyn Fn(usize) -> Operands + Sync),
}

/// Whether [`multiply`] would pack the right operand. If so, panels that were packed earlier give the same bits.
pub(super) fn packs(product: &Product) -> bool {
    product.n > 1 && gemv::choose(product).is_none()
}

/// Computes a product of any dtype but the 8-bit ones, with the microkernel that suits its sizes and strides.
///
/// # Safety
/// The product is [valid](Product), and its outputs are dense. Its matrices all have one dtype, or else the output is
/// F32 and the others are F32, F16 or BF16.
pub(super) unsafe fn multiply(engine: Engine, product: &Product) -> Result<()> {
    // SAFETY: the caller vouches for the product, and each microkernel gets only the dtypes and strides that it takes.
    // A dense output of one column is also a dense row, so the transposed product is valid too.
    unsafe {
        if product.n == 1 && product.m > 1 {
            // A single column would fill one lane of a vector, so compute the transpose, which is a single row.
            let operands = |batch| (product.operands)(batch).transposed();
            return multiply(engine, &Product { m: 1, n: product.m, operands: &operands, ..*product });
        }
        match (gemv::choose(product), (product.operands)(0).output.dtype) {
            (Some(method), _) => gemv::multiply(engine, product, method),
            (None, DType::F32) => float::multiply(engine, product, float::Right::Matrix),
            (None, _) => generic::plain::multiply(engine, product),
        }
    }
}

//! Batches of matrix products in F32, and the choice of a kernel for them.

mod epilogue;
pub(super) mod few_rows;
mod finish;
mod lookahead;
pub(super) mod packed;
mod panels;
mod prepacked;
#[cfg(test)]
mod tests;
pub(super) mod tile;

pub(super) use epilogue::{Activation, Epilogue};
pub(super) use finish::Finish;
pub(super) use lookahead::Lookahead;
pub(in crate::backend::cpu) use panels::Panels;
pub(super) use prepacked::Gathered;

use super::engine::Engine;
use super::matrix::{Matrix, Target};
use crate::Result;

/// The matrices of one product.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub left: Matrix,
    pub right: Matrix,
    pub epilogue: Epilogue,
    pub output: Target,
}

/// `batches` products of `[rows, depth]` by `[depth, columns]`. No size is 0.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub op: &'static str,
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Each batch's matrices. They differ only in where they start, and the outputs are dense.
    pub operands: &'a (dyn Fn(usize) -> Operands + Sync),
}

impl Product<'_> {
    /// The multiply-adds in all.
    fn cost(&self) -> usize {
        (self.batches * self.rows * self.columns).saturating_mul(self.depth)
    }
}

/// Whether [`multiply`] packs its right operand. If so, [`Gathered`] gives the same bits from weights that are packed already.
pub(super) fn packs(product: &Product) -> bool {
    product.columns > 1 && few_rows::suits(product).is_none()
}

/// Computes `product`. The kernel, and so the order of each sum, depends only on its sizes and strides.
///
/// # Safety
/// Every matrix has the product's sizes. The outputs are disjoint, and nothing else uses them or writes the operands meanwhile.
pub(super) unsafe fn multiply(engine: Engine, product: &Product) -> Result<()> {
    // SAFETY: the contract is the same, and a dense column is also a dense row.
    unsafe {
        if product.columns == 1 && product.rows > 1 {
            // A single column would fill one lane, so compute the transpose, which is a single row.
            let operands = |batch| {
                let original = (product.operands)(batch);
                Operands {
                    left: original.right.transposed(),
                    right: original.left.transposed(),
                    epilogue: original.epilogue.map(Matrix::transposed),
                    output: Target::new(original.output.start, product.rows),
                }
            };
            let transposed = Product { rows: 1, columns: product.rows, operands: &operands, ..*product };
            return multiply(engine, &transposed);
        }
        match few_rows::suits(product) {
            Some(by_columns) => few_rows::multiply(engine, product, by_columns),
            None => packed::multiply(engine, product, None),
        }
    }
}

//! Batches of matrix products in F32, and the choice of a kernel for them.

mod epilogue;
pub(super) mod few_rows;
pub(super) mod packed;
#[cfg(test)]
mod tests;
pub(super) mod tile;

pub(super) use epilogue::{Activation, Epilogue};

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

/// Computes `product`. The kernel, and so the order of each sum, depends only on its sizes and strides.
///
/// # Safety
/// Every matrix has the product's sizes. The outputs are disjoint, and nothing else uses them or writes the operands meanwhile.
pub(super) unsafe fn multiply(engine: Engine, product: &Product) -> Result<()> {
    let Operands { right, .. } = (product.operands)(0);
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
        // Each dot product ends in a sum across lanes, which only enough depth pays for.
        let dot_rows = (product.depth / 16).clamp(1, few_rows::MAX_DOT_ROWS);
        if right.row_step == 1 && product.rows <= dot_rows {
            few_rows::multiply(engine, product, true)
        } else if right.column_step == 1 && product.rows <= few_rows::MAX_ADD_ROWS {
            few_rows::multiply(engine, product, false)
        } else {
            packed::multiply(engine, product, None)
        }
    }
}

//! Convolution over two axes with vectors along the pixels, for filters too few to fill a vector.
//!
//! It is the product of the weights with patches that are gathered straight into panels.

mod depthwise;
mod patches;
#[cfg(test)]
mod tests;

use super::Axis;
use crate::Result;
use crate::backend::cpu::tuned::engine::Engine;
use crate::backend::cpu::tuned::matmul::{self, Operands, Product, packed};
use crate::backend::cpu::tuned::matrix::Matrix;

/// `product` has a batch for each group of each image, a row for each filter and a column for each output pixel.
/// Its depth runs over the channels and then the taps. Of a right operand, which is an F32 image,
/// the start is its first element and the row step is that of its channels.
///
/// # Safety
/// As for [`matmul::multiply`], with images of the sizes in `axes`.
pub(in crate::backend::cpu::tuned) unsafe fn convolve(
    engine: Engine,
    product: &Product,
    axes: [Axis; 2],
) -> Result<()> {
    let [y, x] = axes;
    let [down, across] = axes.map(|axis| axis.step * axis.stride as isize);
    // SAFETY: the contract is the same, and the packer is only given blocks of the product.
    unsafe {
        if y.is_pointwise() && x.is_pointwise() && (y.output == 1 || down == across * x.output as isize) {
            let operands = |batch| {
                let operands = (product.operands)(batch);
                Operands { right: Matrix { column_step: across, ..operands.right }, ..operands }
            };
            matmul::multiply(engine, &Product { operands: &operands, ..*product })
        } else if let Some(staging) = depthwise::Staging::new(product, axes) {
            staging.convolve(engine, product)
        } else {
            let packer = |image, depth, pixels, panel| patches::pack(engine.isa, &axes, image, depth, pixels, panel);
            packed::multiply(engine, product, Some(&packer))
        }
    }
}

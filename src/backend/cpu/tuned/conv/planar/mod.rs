//! Channels-first convolution over two axes, with vectors along the pixels, for filters too few to fill a vector.
//!
//! It is a GEMM of the weights with the matrix of image patches (im2col), which [`patches`] gathers straight into
//! panels. A pointwise convolution needs no gathering, and filters that read one channel go to [`depthwise`].

mod depthwise;
mod patches;
#[cfg(test)]
mod tests;

use super::Axis;
use crate::Result;
use crate::backend::cpu::tuned::engine::Engine;
use crate::backend::cpu::tuned::matmul::float::{self, Right};
use crate::backend::cpu::tuned::matmul::{self, Operands, Product};
use crate::backend::cpu::tuned::matrix::Matrix;

/// `product` has a batch for each group of each image, a row for each filter and a column for each output pixel.
/// Its k runs over the taps of each channel in turn. Each right operand is an F32 image: `start` is its first element,
/// and the row stride is that of its channels.
///
/// # Safety
/// The conditions of [`matmul::multiply`] hold, but that each right operand is an image with the sizes in `axes`.
pub(in crate::backend::cpu::tuned) unsafe fn convolve(
    engine: Engine,
    product: &Product,
    axes: [Axis; 2],
) -> Result<()> {
    let [y, x] = axes;
    let [down, across] = axes.map(|axis| axis.input_stride * axis.stride as isize);
    // SAFETY: the caller vouches for the product. An image is read as a matrix only if its pixels are evenly spaced and
    // are the patches themselves, and the driver gives the packer only blocks of the product.
    unsafe {
        if y.is_pointwise() && x.is_pointwise() && (y.output == 1 || down == across * x.output as isize) {
            let operands = |batch| {
                let operands = (product.operands)(batch);
                Operands { right: Matrix { column_stride: across, ..operands.right }, ..operands }
            };
            matmul::multiply(engine, &Product { operands: &operands, ..*product })
        } else if let Some(staging) = depthwise::Staging::new(product, axes) {
            staging.convolve(engine, product)
        } else {
            let packer = |image, terms, pixels, panel| patches::pack(engine.isa, &axes, image, terms, pixels, panel);
            float::multiply(engine, product, Right::Packer(&packer))
        }
    }
}

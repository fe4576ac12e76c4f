//! Convolution over two axes, as the product of the weights with patches that are gathered straight into panels.

mod depthwise;
mod patches;
#[cfg(test)]
mod tests;

use std::ops::Range;

use super::engine::Engine;
use super::matmul::{self, Operands, Product, packed};
use super::matrix::Matrix;
use crate::Result;

/// How the window moves along one axis of the image.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The zeros before the image.
    pub padding: usize,
    /// From one of the image's elements to the next.
    pub step: isize,
}

impl Axis {
    /// The height of a signal that has only a width.
    pub const SINGLE: Self = Self { input: 1, output: 1, taps: 1, stride: 1, dilation: 1, padding: 0, step: 0 };

    /// The input position that an output reads at a tap, which may be in the padding.
    #[inline(always)]
    fn source(&self, output: usize, tap: usize) -> isize {
        (output * self.stride + tap * self.dilation) as isize - self.padding as isize
    }

    /// The outputs that read the image, and not its padding, at a tap.
    fn inside(&self, tap: usize) -> Range<usize> {
        let first_at =
            |position: usize| (position + self.padding).saturating_sub(tap * self.dilation).div_ceil(self.stride);
        first_at(0)..first_at(self.input)
    }

    fn is_pointwise(&self) -> bool {
        self.taps == 1 && self.padding == 0 && self.output <= self.input.div_ceil(self.stride)
    }
}

/// `product` has a batch for each group of each image, a row for each filter and a column for each output pixel.
/// Its depth runs over the channels and then the taps. Of a right operand, which is an F32 image,
/// the start is its first element and the row step is that of its channels.
///
/// # Safety
/// As for [`matmul::multiply`], with images of the sizes in `axes`.
pub(super) unsafe fn convolve(engine: Engine, product: &Product, axes: [Axis; 2]) -> Result<()> {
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

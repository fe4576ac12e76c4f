//! Convolution with vectors along the filters, into a channels-last output, and the choice of a kernel for it.

mod axis;
mod depthwise;
mod direct;
#[cfg(test)]
mod hostile_tests;
mod image;
pub(super) mod planar;
#[cfg(test)]
mod tests;
mod winograd;

pub(super) use axis::Axis;
pub(super) use winograd::spare_len;

use super::engine::Engine;
use super::matmul::{Epilogue, Panels};
use super::matrix::{Matrix, Target};
use crate::Result;

/// Gives memory of this many bytes, aligned to a cache line, until the op ends.
pub(super) type Temporaries<'a> = &'a (dyn Fn(usize) -> Result<*mut u8> + Sync);

/// A convolution's sizes, none of which is 0.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    pub images: usize,
    pub groups: usize,
    /// In each group.
    pub channels: usize,
    pub filters: usize,
    /// Missing ones lead.
    pub axes: [Axis; 3],
    pub transposed: bool,
}

impl Geometry {
    /// Whether each filter has a channel to itself. The weights are then one group, with a column for each.
    pub fn is_depthwise(&self) -> bool {
        (self.channels, self.filters, self.axes[0].taps) == (1, 1, 1)
            && self.groups > 1
            && !self.transposed
            && self.is_flat()
    }

    /// Whether it has at most two axes.
    pub fn is_flat(&self) -> bool {
        let z = self.axes[0];
        (z.input, z.output, z.taps, z.padding) == (1, 1, 1, 0)
    }

    /// The pixels of one image of the output.
    pub fn pixels(&self) -> usize {
        self.axes.iter().map(|axis| axis.output).product()
    }
}

pub(super) struct Convolution<'a> {
    pub op: &'static str,
    pub geometry: Geometry,
    /// A row for each image and a column for each channel, at the first pixel. The axes lead to the others.
    pub input: Matrix,
    /// With their [`spare_len`].
    pub weights: Panels,
    /// With a row for each pixel of each image and a column for each filter, as the output has.
    pub epilogue: Epilogue,
    pub output: Target,
    pub temporaries: Temporaries<'a>,
}

impl Convolution<'_> {
    /// The kernel, and so the order of each sum, depends only on an image's sizes and values, unless a large batch
    /// makes images share the rows that are recomputed after Winograd's method.
    ///
    /// # Safety
    /// Every operand has its sizes, and [`Geometry::can_be_padded`]. Nothing else uses the output or writes the operands.
    pub unsafe fn compute(&self, engine: Engine) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe {
            if self.geometry.is_depthwise() {
                return depthwise::convolve(engine, self);
            }
            if !winograd::suits(&self.geometry) {
                let pixels = 0..self.geometry.images * self.geometry.pixels();
                return direct::convolve(engine, self, &self.image(engine, true)?, pixels);
            }
            let image = self.image(engine, false)?;
            let recompute = winograd::convolve(engine, self, &image)?;
            if recompute.pixels().next().is_none() {
                return Ok(());
            }
            let padded = self.image(engine, true)?;
            recompute.pixels().try_for_each(|pixels| direct::convolve(engine, self, &padded, pixels))
        }
    }
}

//! Convolution into a channels-last output, with vectors along the filters, and the choice of a kernel for it.
//!
//! [`direct`] takes any convolution, as a GEMM over windows of the image. [`winograd`] is faster for most 3×3 filters,
//! and [`depthwise`] for filters that each read one channel. All three read F32 [`Panels`] of the weights.
//! [`planar`] is separate: it writes a channels-first output, for filters that are too few to fill a vector.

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

/// Allocates this many bytes, aligned to a cache line, which last until the op ends.
pub(super) type Temporaries<'a> = &'a (dyn Fn(usize) -> Result<*mut u8> + Sync);

/// A convolution's sizes, none of which is 0.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    pub images: usize,
    pub groups: usize,
    /// The input channels and the filters of each group.
    pub channels: usize,
    pub filters: usize,
    /// The depth, the height and the width. With fewer axes, the first ones are [`Axis::SINGLE`].
    pub axes: [Axis; 3],
    pub transposed: bool,
}

impl Geometry {
    /// Whether each filter has a channel to itself. The weights are then packed as one group, with a column for each
    /// filter.
    pub fn is_depthwise(&self) -> bool {
        (self.channels, self.filters, self.axes[0].taps) == (1, 1, 1)
            && self.groups > 1
            && !self.transposed
            && self.is_flat()
    }

    /// Whether the convolution has at most two spatial axes.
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
    /// The first pixel, as a row for each image and a column for each channel. The axes' strides lead to the other
    /// pixels.
    pub input: Matrix,
    /// F32 panels, followed by [`spare_len`] floats.
    pub weights: Panels,
    /// Its matrices, like the output, have a row for each pixel of each image and a column for each filter.
    pub epilogue: Epilogue,
    pub output: Target,
    pub temporaries: Temporaries<'a>,
}

impl Convolution<'_> {
    /// Computes the convolution. The choice of a kernel, and so the order of each sum, depends only on an image's own
    /// sizes and values. The exception is a large batch, whose images can share a counter of the rows to recompute.
    ///
    /// # Safety
    /// Every operand has the geometry's sizes, and [`Geometry::can_be_padded`] holds. Nothing else uses the output or
    /// writes the operands meanwhile.
    pub unsafe fn compute(&self, engine: Engine) -> Result<()> {
        // SAFETY: the caller vouches for the operands. Each kernel gets only a geometry that it takes, and the direct
        // one gets a padded image.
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

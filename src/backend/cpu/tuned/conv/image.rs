//! The input as the kernels read it: F32 and channels-last, with its padding written out if they need that.
//! An input that is already so is read in place, and any other is copied to a temporary.

use super::{Axis, Convolution, Geometry};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, Workload, part};
use crate::backend::cpu::tuned::matrix::{Matrix, Target, copy_block, with_float};
use crate::backend::cpu::tuned::simd::{Float, MAX_LANES};

/// The floats of a row that are copied at once.
const UNIT_LEN: usize = 8192;
/// Copying an element takes about as long as this many multiply-adds.
const COPYING_COST: usize = 16;
/// The padded input may be this many times as large as the input and the output together. It bounds the copy's memory.
const MAX_GROWTH: usize = 32;

/// F32 images whose channels are adjacent.
pub(super) struct Image {
    /// A row for each image and a column for each channel, at the first pixel inside the padding.
    pub start: Matrix,
    /// The elements from one pixel to the next along each axis.
    pub strides: [isize; 3],
}

impl Geometry {
    /// How many zeros of padding the windows reach, before and after an axis.
    fn margins(&self, axis: &Axis) -> [usize; 2] {
        let (reach, last) = ((axis.taps - 1) * axis.dilation, axis.output - 1);
        let (before, end) = match self.transposed {
            true => (reach.saturating_sub(axis.padding) / axis.stride, (last + axis.padding) / axis.stride + 1),
            false => (axis.padding, (last * axis.stride + reach + 1).saturating_sub(axis.padding)),
        };
        [before, end.saturating_sub(axis.input)]
    }

    /// Whether any window reaches past the input.
    pub(super) fn has_margins(&self) -> bool {
        self.axes.iter().any(|axis| self.margins(axis) != [0; 2])
    }

    /// False if a huge stride or dilation reaches over far more padding than there is input or output.
    pub fn can_be_padded(&self) -> bool {
        let volume = |size: &dyn Fn(&Axis) -> usize| self.axes.iter().map(size).fold(1, usize::saturating_mul);
        let padded = volume(&|axis| axis.input + self.margins(axis).iter().sum::<usize>());
        padded / MAX_GROWTH <= volume(&|axis| axis.input) + self.pixels() + MAX_GROWTH
    }
}

impl Convolution<'_> {
    /// Gives the input in place if it can, or else a copy. With `padded`, every window lies within the result.
    ///
    /// # Safety
    /// The conditions of [`Self::compute`] hold.
    pub(super) unsafe fn image(&self, engine: Engine, padded: bool) -> Result<Image> {
        let Geometry { images, axes, .. } = self.geometry;
        let channels = self.geometry.groups * self.geometry.channels;
        let margins = axes.map(|axis| if padded { self.geometry.margins(&axis) } else { [0; 2] });
        if margins == [[0; 2]; 3] && self.input.has_f32_rows() {
            return Ok(Image { start: self.input, strides: axes.map(|axis| axis.input_stride) });
        }

        let [depth, height, width] = [0, 1, 2].map(|at| margins[at][0] + axes[at].input + margins[at][1]);
        let rows = images * depth * height;
        let copy = Target::new((self.temporaries)(rows * width * channels * size_of::<f32>())?.cast(), channels);
        let unit_pixels = (UNIT_LEN / channels).max(1).next_multiple_of(MAX_LANES);
        let pieces = width.div_ceil(unit_pixels);
        let unit_cost = unit_pixels.min(width) * channels * COPYING_COST;
        engine.spread(Workload { op: self.op, units: rows * pieces, unit_cost, scratch: 0 }, &|units, _| {
            for unit in units.flatten() {
                let (row, pixels) = (unit / pieces, part(unit % pieces, unit_pixels, width));
                let z = (row / height % depth).wrapping_sub(margins[0][0]);
                let y = (row % height).wrapping_sub(margins[1][0]);
                let (before, x) = (margins[2][0], axes[2]);
                let len = if z < axes[0].input && y < axes[1].input { x.input } else { 0 };
                let [start, end] = [before, before + len].map(|edge| edge.clamp(pixels.start, pixels.end));
                let to = copy.at(row * width, 0);
                // SAFETY: these pixels are this unit's part of the copy, and those that are read are inside the input.
                unsafe {
                    to.at(pixels.start, 0).start.write_bytes(0, (start - pixels.start) * channels);
                    if start < end {
                        let first = z as isize * axes[0].input_stride + y as isize * axes[1].input_stride;
                        let from = Matrix {
                            row_stride: x.input_stride,
                            ..self.input.at(row / height / depth, 0).offset(first)
                        };
                        copy_pixels(engine.isa, from.at(start - before, 0), [end - start, channels], to.at(start, 0));
                    }
                    to.at(end, 0).start.write_bytes(0, (pixels.end - end) * channels);
                }
            }
        })?;

        let strides = [height * width * channels, width * channels, channels];
        let first: usize = (0..3).map(|at| margins[at][0] * strides[at]).sum();
        let start = Matrix { row_stride: (depth * strides[0]) as isize, ..copy.at(0, first).matrix() };
        Ok(Image { start, strides: strides.map(|step| step as isize) })
    }
}

/// Copies pixels as dense F32. Unlike [`copy_block`], it writes no padding after a pixel's channels.
///
/// # Safety
/// Both matrices have these pixels and channels, the row stride of `to` is `channels`, and no other thread uses `to`.
unsafe fn copy_pixels(isa: Isa, from: Matrix, [pixels, channels]: [usize; 2], to: Target) {
    let whole = channels - channels % MAX_LANES;
    // SAFETY: the caller vouches for both blocks, and `copy_block` gets only whole vectors, which need no padding.
    unsafe {
        if from.has_f32_rows() && from.row_stride == channels as isize {
            return to.start.copy_from_nonoverlapping(from.row(0), pixels * channels);
        }
        if whole > 0 {
            copy_block(isa, from, [pixels, whole], to);
        }
        with_float!(from.dtype, T => for channel in whole..channels {
            let (from, to) = (from.at(0, channel), to.at(0, channel));
            for pixel in 0..pixels {
                *to.at(pixel, 0).start = (*from.row::<T>(pixel)).widen();
            }
        })
    }
}

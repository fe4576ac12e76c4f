//! Any convolution, as an implicit GEMM: each row of the left operand is a window of the padded image, read in place.
//!
//! A transposed convolution with stride `s` is `s` plain ones along each axis, called its phases. Each phase computes
//! every `s`th output, from the taps that land on it.

use std::ops::Range;

use super::image::Image;
use super::{Axis, Convolution};
use crate::Result;
use crate::backend::cpu::tuned::engine::Engine;
use crate::backend::cpu::tuned::matmul::float::{self, Right, Windows};
use crate::backend::cpu::tuned::matmul::{Epilogue, Operands, Product};
use crate::layout::Walk;

/// Evenly spaced outputs along one axis, which all have the same taps. Positions are in pixels.
#[derive(Clone, Copy)]
struct Phase {
    outputs: Progression,
    taps: Progression,
    /// What the first output reads at the first tap.
    input: isize,
    /// How far that position moves with each output, and with each tap.
    input_strides: [isize; 2],
}

/// The numbers `first`, `first + step`, and so on.
#[derive(Clone, Copy, PartialEq)]
struct Progression {
    first: usize,
    step: usize,
    count: usize,
}

impl Progression {
    fn below(end: usize, first: usize, step: usize) -> Self {
        Self { first, step, count: end.saturating_sub(first).div_ceil(step) }
    }

    /// `count` of its members, from the one at `index` on.
    fn part(self, index: usize, count: usize) -> Self {
        Self { first: self.first + index * self.step, count, ..self }
    }
}

impl Phase {
    /// The only phase of a plain convolution.
    fn whole(axis: &Axis) -> Self {
        Self {
            outputs: Progression::below(axis.output, 0, 1),
            taps: Progression::below(axis.taps, 0, 1),
            input: axis.source(0, 0),
            input_strides: [axis.stride as isize, axis.dilation as isize],
        }
    }

    /// The phase of a transposed convolution that has every `stride`th output from `first` on.
    fn transposed(axis: &Axis, first: usize) -> Self {
        let stride = axis.stride as isize;
        let position = |tap: usize| (first + axis.padding) as isize - (tap * axis.dilation) as isize;
        let mut taps = (0..axis.taps).filter(|&tap| position(tap) % stride == 0);
        let first_tap = taps.next().unwrap_or(axis.taps);
        let tap_step = taps.next().map_or(axis.taps, |second| second - first_tap);
        Self {
            outputs: Progression::below(axis.output, first, axis.stride),
            taps: Progression::below(axis.taps, first_tap, tap_step),
            input: position(first_tap) / stride,
            input_strides: [1, -((tap_step * axis.dilation) as isize) / stride],
        }
    }

    /// Cuts the phase into runs of outputs, each of which keeps only the taps that read inside the input.
    fn without_padding(self, axis: &Axis) -> Vec<Self> {
        let position = |output: usize, tap: usize| {
            self.input + output as isize * self.input_strides[0] + tap as isize * self.input_strides[1]
        };
        let mut runs: Vec<Self> = Vec::new();
        for output in 0..self.outputs.count {
            let inside = (0..self.taps.count).filter(|&tap| (0..axis.input as isize).contains(&position(output, tap)));
            let first_tap = inside.clone().next().unwrap_or(0);
            let taps = self.taps.part(first_tap, inside.count());
            match runs.last_mut() {
                Some(run) if run.taps == taps => run.outputs.count += 1,
                _ => runs.push(Self {
                    outputs: self.outputs.part(output, 1),
                    taps,
                    input: position(output, first_tap),
                    ..self
                }),
            }
        }
        runs
    }
}

/// Computes these pixels, counted over all images. A transposed convolution computes them all.
///
/// # Safety
/// The conditions of [`Convolution::compute`] hold, and the image is padded.
pub(super) unsafe fn convolve(engine: Engine, conv: &Convolution, image: &Image, pixels: Range<usize>) -> Result<()> {
    let axes = &conv.geometry.axes;
    if !conv.geometry.transposed {
        // SAFETY: every window of the whole convolution lies within the padded image.
        return unsafe { convolve_phase(engine, conv, image, axes.each_ref().map(Phase::whole), Some(pixels)) };
    }
    let counts = axes.map(|axis| axis.stride.min(axis.output));
    (0..counts.iter().product()).try_for_each(|phase: usize| {
        let firsts = [phase / counts[2] / counts[1], phase / counts[2] % counts[1], phase % counts[2]];
        let phases = [0, 1, 2].map(|at| Phase::transposed(&axes[at], firsts[at]));
        // SAFETY: the image is padded, and each axis's phase starts at one of its outputs.
        unsafe { convolve_transposed_phase(engine, conv, image, phases) }
    })
}

/// The zeros around the image are no terms of a transposed convolution. Multiplying them is faster than leaving them
/// out, and changes the result only where a weight is not finite. A tap that reads a zero for any output does so for
/// the first or the last, so a NaN shows in one of those. The phase is then computed again without the zeros.
///
/// # Safety
/// The conditions of [`convolve`] hold, and the phases are the convolution's own.
unsafe fn convolve_transposed_phase(
    engine: Engine,
    conv: &Convolution,
    image: &Image,
    phases: [Phase; 3],
) -> Result<()> {
    // SAFETY: the padding covers every window of the convolution's own phases.
    unsafe { convolve_phase(engine, conv, image, phases, None)? };
    let geometry = &conv.geometry;
    let has_nan = |is_last: bool| {
        let pixel = phases.iter().zip(&geometry.axes).fold(0, |pixel, (Phase { outputs, .. }, axis)| {
            pixel * axis.output + outputs.part(if is_last { outputs.count - 1 } else { 0 }, 1).first
        });
        // SAFETY: the first image's pixel has just been written, for every filter.
        let values =
            unsafe { std::slice::from_raw_parts(conv.output.at(pixel, 0).start, geometry.groups * geometry.filters) };
        values.iter().any(|value| value.is_nan())
    };
    if !geometry.has_margins() || !has_nan(false) && !has_nan(true) {
        return Ok(());
    }
    let [depths, heights, widths] = [0, 1, 2].map(|at| phases[at].without_padding(&geometry.axes[at]));
    for &z in &depths {
        for &y in &heights {
            // SAFETY: these are parts of the phase, and read only inside the input.
            widths.iter().try_for_each(|&x| unsafe { convolve_phase(engine, conv, image, [z, y, x], None) })?;
        }
    }
    Ok(())
}

/// Computes the outputs that the three axes' phases have in common, or of those only `pixels`.
///
/// # Safety
/// The conditions of [`Convolution::compute`] hold, and every window of the phases lies within the image.
unsafe fn convolve_phase(
    engine: Engine,
    conv: &Convolution,
    image: &Image,
    phases: [Phase; 3],
    pixels: Option<Range<usize>>,
) -> Result<()> {
    let (geometry, [_, y, x]) = (&conv.geometry, conv.geometry.axes);
    let (pixel_strides, tap_strides) = ([y.output * x.output, x.output, 1], [y.taps * x.taps, x.taps, 1]);
    let residual_stride = conv.epilogue.residual.map_or(0, |residual| residual.row_stride);
    let strides = |input: isize, pixels: usize| {
        [input, (pixels * conv.output.row_stride) as isize, pixels as isize * residual_stride, 0]
    };

    let mut rows = Walk::from_axes([(geometry.images, strides(image.start.row_stride, geometry.pixels()))]);
    let mut terms = Walk::from_axes([]);
    let (mut first_input, mut first_pixel) = (0, 0);
    for (at, Phase { outputs, taps, input, input_strides }) in phases.into_iter().enumerate() {
        let tap_rows = tap_strides[at] * geometry.channels;
        rows.push(outputs.count, strides(input_strides[0] * image.strides[at], outputs.step * pixel_strides[at]));
        terms.push(taps.count, [input_strides[1] * image.strides[at], (taps.step * tap_rows) as isize, 0, 0]);
        terms.origin[1] += taps.first * tap_rows;
        first_input += input * image.strides[at];
        first_pixel += outputs.first * pixel_strides[at];
    }
    terms.push(geometry.channels, [1, 1, 0, 0]);

    let epilogue = Epilogue { residual: conv.epilogue.residual.map(|added| added.at(first_pixel, 0)), ..conv.epilogue };
    let operands = |group: usize| Operands {
        left: image.start.offset(first_input).at(0, group * geometry.channels),
        right: conv.weights.panel(group, 0).matrix(),
        epilogue: epilogue.map(|matrix| matrix.at(0, group * geometry.filters)),
        output: conv.output.at(first_pixel, group * geometry.filters).matrix(),
    };
    let pixels = pixels.unwrap_or(0..rows.len());
    let (m, n, k) = (pixels.len(), geometry.filters, terms.len());
    let product = Product { op: conv.op, batches: geometry.groups, m, n, k, operands: &operands };
    let windows = Windows { rows: &rows, first_row: pixels.start, terms: &terms };
    // SAFETY: each window lies within the image, the panels have a row for each tap of each channel, and each group
    // writes its own filters of the phase's pixels.
    unsafe { float::multiply(engine, &product, Right::Convolution(conv.weights, &windows)) }
}

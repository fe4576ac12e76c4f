//! Any convolution, as a product whose left rows are windows of the padded image, read in place.

use std::ops::Range;

use super::image::Image;
use super::{Axis, Convolution};
use crate::Result;
use crate::backend::cpu::tuned::engine::Engine;
use crate::backend::cpu::tuned::matmul::{Epilogue, Gathered};
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::layout::Walk;

/// Evenly spaced outputs along one axis, which all have the same taps. Positions are in pixels.
#[derive(Clone, Copy)]
struct Phase {
    outputs: Progression,
    taps: Progression,
    /// What the first output reads at the first tap.
    input: isize,
    /// How far that moves with each output, and with each tap.
    input_steps: [isize; 2],
}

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
    /// All of a plain convolution.
    fn whole(axis: &Axis) -> Self {
        Self {
            outputs: Progression::below(axis.output, 0, 1),
            taps: Progression::below(axis.taps, 0, 1),
            input: axis.source(0, 0),
            input_steps: [axis.stride as isize, axis.dilation as isize],
        }
    }

    /// Of a transposed convolution, every `stride`th output from `first`. It is a plain one with fewer taps.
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
            input_steps: [1, -((tap_step * axis.dilation) as isize) / stride],
        }
    }

    /// Cuts it into runs of outputs that keep only the taps which read the input.
    fn without_padding(self, axis: &Axis) -> Vec<Self> {
        let position = |output: usize, tap: usize| {
            self.input + output as isize * self.input_steps[0] + tap as isize * self.input_steps[1]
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
/// As for [`Convolution::compute`], and the image is padded.
pub(super) unsafe fn convolve(engine: Engine, conv: &Convolution, image: &Image, pixels: Range<usize>) -> Result<()> {
    let axes = &conv.geometry.axes;
    if !conv.geometry.transposed {
        // SAFETY: the contract is the same.
        return unsafe { convolve_phase(engine, conv, image, axes.each_ref().map(Phase::whole), Some(pixels)) };
    }
    let counts = axes.map(|axis| axis.stride.min(axis.output));
    (0..counts.iter().product()).try_for_each(|phase: usize| {
        let firsts = [phase / counts[2] / counts[1], phase / counts[2] % counts[1], phase % counts[2]];
        let phases = [0, 1, 2].map(|at| Phase::transposed(&axes[at], firsts[at]));
        // SAFETY: the contract is the same.
        unsafe { convolve_transposed_phase(engine, conv, image, phases) }
    })
}

/// The zeros around the image are no terms of a transposed convolution. Multiplying them is faster than leaving them
/// out, and changes the result only where a weight is not finite. A tap that reads a zero for any output does so for the
/// first or the last, so a NaN shows in one of those. The phase is then computed again without the zeros.
unsafe fn convolve_transposed_phase(
    engine: Engine,
    conv: &Convolution,
    image: &Image,
    phases: [Phase; 3],
) -> Result<()> {
    // SAFETY: the contract is that of `convolve`.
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

unsafe fn convolve_phase(
    engine: Engine,
    conv: &Convolution,
    image: &Image,
    phases: [Phase; 3],
    pixels: Option<Range<usize>>,
) -> Result<()> {
    let (geometry, [_, y, x]) = (&conv.geometry, conv.geometry.axes);
    let (pixel_steps, tap_steps) = ([y.output * x.output, x.output, 1], [y.taps * x.taps, x.taps, 1]);
    let residual_step = conv.epilogue.residual.map_or(0, |residual| residual.row_step);
    let steps = |input: isize, pixels: usize| {
        [input, (pixels * conv.output.row_step) as isize, pixels as isize * residual_step, 0]
    };

    let mut rows = Walk::from_axes([(geometry.images, steps(image.start.row_step, geometry.pixels()))]);
    let mut depth = Walk::from_axes([]);
    let (mut first_input, mut first_pixel) = (0, 0);
    for (at, Phase { outputs, taps, input, input_steps }) in phases.into_iter().enumerate() {
        let tap_rows = tap_steps[at] * geometry.channels;
        rows.push(outputs.count, steps(input_steps[0] * image.steps[at], outputs.step * pixel_steps[at]));
        depth.push(taps.count, [input_steps[1] * image.steps[at], (taps.step * tap_rows) as isize, 0, 0]);
        depth.origin[1] += taps.first * tap_rows;
        first_input += input * image.steps[at];
        first_pixel += outputs.first * pixel_steps[at];
    }
    depth.push(geometry.channels, [1, 1, 0, 0]);

    let product = Gathered {
        op: conv.op,
        weights: conv.weights,
        left: Matrix { row_step: geometry.channels as isize, ..image.start.offset(first_input) },
        wanted: pixels.unwrap_or(0..rows.len()),
        rows: &rows,
        depth: &depth,
        epilogue: Epilogue { residual: conv.epilogue.residual.map(|added| added.at(first_pixel, 0)), ..conv.epilogue },
        output: conv.output.at(first_pixel, 0),
    };
    // SAFETY: each window lies in the padded image, and each pixel is in one phase.
    unsafe { product.multiply(engine) }
}

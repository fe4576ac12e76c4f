//! Depthwise convolution of a channels-last image, with vectors along the channels.
//!
//! A unit of work is a piece of one output row. Up to [`PIXELS`] adjacent pixels are summed in registers at once. The
//! image is read in place, and near its edges the taps that fall in the padding are skipped.

use std::ops::Range;

use super::{Axis, Convolution};
use crate::Result;
use crate::backend::cpu::tuned::engine::{Engine, Workload, even_size, part, parts};
use crate::backend::cpu::tuned::lanes::Lanes;
use crate::backend::cpu::tuned::matmul::RegisterEpilogue;
use crate::backend::cpu::tuned::matmul::float::tile::RowStart;
use crate::backend::cpu::tuned::simd::{Vector, each_vector, with_vector};

/// The pixels that are summed together, to share their weights and to hide the adder's latency.
const PIXELS: usize = 6;
/// The most floats in a unit, so that its epilogue finds them in cache: 64 KiB.
const UNIT_LEN: usize = 16 * 1024;
/// Reading and writing an element takes about as long as this many multiply-adds.
const MOVING_COST: usize = 16;

/// # Safety
/// The conditions of [`Convolution::compute`] hold, and the geometry is depthwise.
pub(super) unsafe fn convolve(engine: Engine, conv: &Convolution) -> Result<()> {
    let (channels, [_, y, x]) = (conv.geometry.groups, conv.geometry.axes);
    // Taps in the padding are skipped, unless a weight is not finite: its product with a zero there is NaN.
    // SAFETY: a convolution's panels are F32, and have been packed.
    let reads_padding = conv.geometry.has_margins() && !unsafe { conv.weights.are_finite(engine.isa) };
    // SAFETY: the caller vouches for the input's sizes.
    let image = unsafe { conv.image(engine, reads_padding)? };
    let taps_of = |axis: &Axis, output: usize| if reads_padding { 0..axis.taps } else { taps_inside(axis, output) };
    let unit_pixels = even_size(x.output, UNIT_LEN / channels, PIXELS);
    let pieces = x.output.div_ceil(unit_pixels);
    let load = Workload {
        op: conv.op,
        units: conv.geometry.images * y.output * pieces,
        unit_cost: (unit_pixels * channels).saturating_mul(2 * y.taps * x.taps + MOVING_COST),
        scratch: 0,
    };
    let whole_windows = x.inside(0).start..x.inside(x.taps - 1).end;
    engine.spread(load, &|units, _| {
        let in_registers = conv.epilogue.in_registers();
        for unit in units.flatten() {
            let (line, pixels) = (unit / pieces, part(unit % pieces, unit_pixels, x.output));
            let row = OutputRow {
                conv,
                epilogue: in_registers.unwrap_or(RegisterEpilogue::NONE),
                input: image
                    .start
                    .row::<f32>(line / y.output)
                    .wrapping_offset(y.source(line % y.output, 0) * image.strides[1]),
                strides: [image.strides[1], image.strides[2]],
                taps: taps_of(&y, line % y.output),
                first_pixel: line * x.output,
            };
            // SAFETY: only taps inside the image or its written padding are read, and no other unit has these pixels.
            unsafe {
                with_vector!(engine.isa, V => {
                    let (mut pixel, end) = (pixels.start, whole_windows.end.min(pixels.end));
                    while pixel < pixels.end {
                        let together = if pixel < whole_windows.start { 0 } else { end.saturating_sub(pixel) };
                        pixel += match together {
                            PIXELS.. => row.filter::<V, PIXELS>(pixel, 0..x.taps),
                            3.. => row.filter::<V, 3>(pixel, 0..x.taps),
                            _ => row.filter::<V, 1>(pixel, taps_of(&x, pixel)),
                        };
                    }
                });
                if in_registers.is_none() {
                    let corner = [row.first_pixel + pixels.start, 0];
                    conv.epilogue.apply(engine.isa, conv.output.matrix(), corner, [pixels.len(), channels]);
                }
            }
        }
    })
}

/// The taps of an output that read the image, and not its padding.
#[inline]
fn taps_inside(axis: &Axis, output: usize) -> Range<usize> {
    let first_at =
        |position: usize| (position + axis.padding).saturating_sub(output * axis.stride).div_ceil(axis.dilation);
    first_at(0)..first_at(axis.input).min(axis.taps)
}

/// One row of the output.
struct OutputRow<'a> {
    conv: &'a Convolution<'a>,
    epilogue: RegisterEpilogue,
    /// The row of the image that the first tap reads. It lies outside the image if that tap is in the padding.
    input: *const f32,
    /// The image's strides along the height and the width.
    strides: [isize; 2],
    /// The taps along the height that are summed.
    taps: Range<usize>,
    first_pixel: usize,
}

impl OutputRow<'_> {
    /// Computes `COUNT` pixels from `pixel` on, using these taps along the width. Returns `COUNT`.
    ///
    /// # Safety
    /// For each of those pixels the taps read inside the image or its written padding, and no other thread has it.
    #[inline(always)]
    unsafe fn filter<V: Vector, const COUNT: usize>(&self, pixel: usize, taps: Range<usize>) -> usize {
        let (conv, [_, y, x]) = (self.conv, self.conv.geometry.axes);
        let (down, across) = (y.dilation as isize * self.strides[0], x.dilation as isize * self.strides[1]);
        let first = self.taps.start as isize * down + x.source(pixel, taps.start) * self.strides[1];
        let (input, pixel_stride) = (self.input.wrapping_offset(first), x.stride as isize * self.strides[1]);
        let residual_stride = conv.epilogue.residual.map_or(0, |residual| residual.row_stride);
        let output = conv.output.at(self.first_pixel + pixel, 0).start;
        let rows = RowStart::spaced::<COUNT>([0, conv.output.row_stride as isize, residual_stride]);
        let epilogue = self.epilogue.offset_residual((self.first_pixel + pixel) as isize * residual_stride);
        let (height, width) = (self.taps.len(), taps.len());
        let shares_inputs = COUNT > 1 && width == 3 && across == pixel_stride;
        for channels in parts(conv.weights.layout.width, conv.weights.n) {
            let panel = conv.weights.panel(0, channels.start).at(self.taps.start * x.taps + taps.start, 0);
            each_vector::<V>(
                channels.len(),
                #[inline(always)]
                |within, count| {
                    let channel = channels.start + within;
                    let mut sums = [[V::splat(0.0)]; COUNT];
                    // SAFETY: the taps read inside the image. It has `count` channels from here on, as have the output
                    // and the epilogue's operands, and the panel's rows are whole vectors.
                    unsafe {
                        for tap_y in 0..height {
                            let mut weight = panel.at(tap_y * x.taps, within).start;
                            let mut at = input.wrapping_add(channel).wrapping_offset(tap_y as isize * down);
                            if shares_inputs {
                                add_three_taps(&mut sums, (weight, panel.row_stride), (at, across), count);
                                continue;
                            }
                            for _ in 0..width {
                                let factor = V::load(weight);
                                for (index, [sum]) in sums.iter_mut().enumerate() {
                                    let from = at.wrapping_offset(index as isize * pixel_stride);
                                    *sum = factor.mul_add(V::read(from, count), *sum);
                                }
                                (weight, at) = (weight.wrapping_add(panel.row_stride), at.wrapping_offset(across));
                            }
                        }
                        epilogue.at_column(channel).store(sums, output.wrapping_add(channel), &rows, count);
                    }
                },
            );
        }
        COUNT
    }
}

/// Adds a row of three taps to pixels whose windows overlap, reading each input once. Each pair of arguments is an
/// address and a stride.
///
/// # Safety
/// There are three whole vectors of weights, and `COUNT + 2` pixels of `count` channels.
#[inline(always)]
unsafe fn add_three_taps<V: Vector, const COUNT: usize>(
    sums: &mut [[V; 1]; COUNT],
    (weight, weight_stride): (*const f32, usize),
    (input, pixel_stride): (*const f32, isize),
    count: usize,
) {
    // SAFETY: the loads reach the third vector of weights, and pixel `COUNT + 1`.
    unsafe {
        let factors = [V::load(weight), V::load(weight.add(weight_stride)), V::load(weight.add(2 * weight_stride))];
        let mut window = [V::splat(0.0), V::read(input, count), V::read(input.wrapping_offset(pixel_stride), count)];
        for (index, [sum]) in sums.iter_mut().enumerate() {
            window = [window[1], window[2], V::read(input.wrapping_offset((index as isize + 2) * pixel_stride), count)];
            *sum = factors[2].mul_add(window[2], factors[1].mul_add(window[1], factors[0].mul_add(window[0], *sum)));
        }
    }
}

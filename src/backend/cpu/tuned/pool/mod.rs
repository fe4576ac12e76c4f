//! Max and average pooling over two axes.
//!
//! The output is cut into tiles for the threads. An image is either a *plane*, whose vectors run along a row, or
//! channels-last *pixels*, whose vectors run along the channels. A tile of another dtype or layout is staged in scratch
//! memory. A *tap* is one element of a window.

mod kernels;

use std::ops::Range;

use super::block::move_block;
use super::engine::{Engine, MAX_SCRATCH, Workload, even_size, part};
use super::matrix::Matrix;
use super::simd::{MAX_LANES, with_vector};
use super::view::View;
use crate::layout::Walk;
use crate::op::{Pooling, WindowAxis};
use crate::{DType, Result};
use kernels::PoolTile;

/// The most taps along an axis of an average. They are summed serially, as in the shader, so more would lose accuracy.
const MAX_SUMMED_TAPS: usize = 64;
/// Roughly the number of input elements that a tile reads.
const TILE_ELEMENTS: usize = 1 << 14;
/// The most channels of a tile.
const MAX_CHANNELS: usize = 512;

/// One axis that the window slides along.
#[derive(Clone, Copy)]
pub(super) struct PoolAxis {
    pub geometry: WindowAxis,
    /// The input's size along the axis, and below it the output's.
    pub input: usize,
    pub output: usize,
    /// The input's stride.
    pub memory_stride: isize,
}

impl PoolAxis {
    /// An axis of size 1, which makes a 1-D pool a 2-D one.
    pub const SINGLE: Self = Self {
        geometry: WindowAxis { kernel: 1, stride: 1, dilation: 1, padding: [0, 0] },
        input: 1,
        output: 1,
        memory_stride: 0,
    };

    /// Whether pooling leaves this axis as it is: each window is the one input at its own position.
    pub fn is_identity(&self) -> bool {
        (self.geometry.kernel, self.geometry.stride, self.geometry.padding) == (1, 1, [0, 0])
    }

    /// The number of positions that this many neighbouring windows span, padding included.
    pub fn extent(&self, windows: usize) -> usize {
        (windows - 1) * self.geometry.stride + (self.geometry.kernel - 1) * self.geometry.dilation + 1
    }

    /// How many taps of a window come before `limit`, which counts from the start of the padding.
    #[inline(always)]
    fn taps_before(&self, window: usize, limit: usize) -> usize {
        let room = limit.saturating_sub(window * self.geometry.stride);
        (if self.geometry.dilation == 1 { room } else { room.div_ceil(self.geometry.dilation) })
            .min(self.geometry.kernel)
    }

    /// The position of a window's first tap inside the input, and how many are inside.
    #[inline(always)]
    fn inside(&self, window: usize) -> (usize, usize) {
        let WindowAxis { stride, dilation, padding: [before, _], .. } = self.geometry;
        let skipped = self.taps_before(window, before);
        let first = (window * stride + skipped * dilation).saturating_sub(before);
        (first, self.taps_before(window, before + self.input) - skipped)
    }

    /// This axis's factor of the divisor of a window's average.
    #[inline(always)]
    fn counted(&self, window: usize, pooling: Pooling) -> f32 {
        let [before, after] = self.geometry.padding;
        let taps = match pooling {
            Pooling::Average { count_padding: true } => self.taps_before(window, before + self.input + after),
            _ => self.inside(window).1,
        };
        taps as i32 as f32
    }

    /// The positions of the input that these windows span.
    #[inline(always)]
    fn span(&self, windows: &Range<usize>) -> Range<usize> {
        let corner = windows.start * self.geometry.stride;
        let inside = |padded: usize| padded.saturating_sub(self.geometry.padding[0]).min(self.input);
        inside(corner)..inside(corner + self.extent(windows.len()))
    }
}

pub(super) struct Pool<'a> {
    pub op: &'static str,
    pub pooling: Pooling,
    pub x: View<'a>,
    /// The walk over the images of `x`.
    pub images: Walk,
    pub axes: [PoolAxis; 2],
    /// The number of channels in a pixel, and their stride. A plane has one.
    pub channels: (usize, isize),
    /// The output, which is contiguous: `[images, rows, columns, channels]`.
    pub output: View<'a>,
}

impl Pool<'_> {
    /// Pools every image, or declines if the windows are too large.
    ///
    /// # Safety
    /// The axes and the channels have the views' sizes and strides, and the dtype casts to F32 and back. Nothing else
    /// uses the output or writes `x` meanwhile.
    pub unsafe fn compute(&self, engine: Engine) -> Option<Result<()>> {
        let ([down, along], (channels, channel_stride)) = (self.axes, self.channels);
        if self.pooling != Pooling::Max && down.geometry.kernel.max(along.geometry.kernel) > MAX_SUMMED_TAPS {
            return None;
        }
        let is_planar = channels == 1;
        let depth = even_size(channels, MAX_CHANNELS, MAX_LANES).min(channels);
        let width =
            even_size(along.output, TILE_ELEMENTS / 2 / depth / along.geometry.stride, MAX_LANES).min(along.output);
        let span = along.extent(width);
        let height = even_size(down.output, TILE_ELEMENTS / span.checked_mul(depth)? / down.geometry.stride, 1);
        let tiles = [down.output.div_ceil(height), along.output.div_ceil(width), channels.div_ceil(depth)];

        let is_adjacent = if is_planar { along.memory_stride == 1 || along.input == 1 } else { channel_stride == 1 };
        let (stages_input, stages_output) = (self.x.dtype != DType::F32 || !is_adjacent, self.x.dtype != DType::F32);
        let inputs = down.extent(height).min(down.input) * span.min(along.input) * depth;
        let room = [
            if stages_input { inputs } else { 0 },
            if stages_output { height * width * depth } else { 0 },
            if is_planar { kernels::row_len(span).checked_mul(height + 1)? } else { 0 },
        ]
        .map(|floats| floats.next_multiple_of(MAX_LANES));
        let (scratch, taps) = (room.iter().sum(), down.geometry.kernel.saturating_mul(along.geometry.kernel));
        let unit_cost = (height * width * depth).saturating_mul(taps.saturating_add(2)).saturating_mul(4);
        let load =
            Workload { op: self.op, units: self.images.len() * tiles.iter().product::<usize>(), unit_cost, scratch };
        let work = |unit: usize, scratch: *mut f32| {
            let [image, band, strip] = [tiles[0] * tiles[1], tiles[1], 1].map(|inner| unit / tiles[2] / inner);
            let windows = [part(band % tiles[0], height, down.output), part(strip % tiles[1], width, along.output)];
            let layers = part(unit % tiles[2], depth, channels);
            let pixel = (image * down.output + windows[0].start) * along.output + windows[1].start;
            let results =
                self.output.matrix(self.output.layout.offset + pixel * channels + layers.start, [channels as isize, 1]);
            let results = Pixels { first_row: results, row_stride: (along.output * channels) as isize };
            let x =
                self.x.matrix(self.images.locate(image)[0], [along.memory_stride, channel_stride]).at(0, layers.start);
            let x = Pixels { first_row: x, row_stride: down.memory_stride };
            let size = [windows[0].len(), windows[1].len(), layers.len()];

            let mut input = x.image();
            // SAFETY: `windows` and `layers` are within the output, and `span` clamps their inputs to `x`. The scratch
            // has the three regions of `room`, sized for the largest tile, and no other unit has this tile.
            unsafe {
                if stages_input {
                    let spans = [down.span(&windows[0]), along.span(&windows[1])];
                    let staged = Pixels::dense(scratch, spans[1].len(), layers.len());
                    let corner = spans.each_ref().map(|span| span.start as isize);
                    x.at(corner).move_to(engine, staged, [spans[0].len(), spans[1].len(), layers.len()]);
                    input = staged.at(corner.map(|position| -position)).image();
                }
                let output =
                    if stages_output { Pixels::dense(scratch.add(room[0]), size[1], size[2]) } else { results };
                let (axes, pooling, scratch) = (self.axes, self.pooling, scratch.add(room[0] + room[1]));
                let tile =
                    PoolTile { axes, pooling, windows, channels: layers.len(), input, output: output.image(), scratch };
                match (is_planar, pooling == Pooling::Max) {
                    (true, true) => with_vector!(engine.isa, V => tile.plane::<V, true>()),
                    (true, false) => with_vector!(engine.isa, V => tile.plane::<V, false>()),
                    (false, true) => with_vector!(engine.isa, V => tile.pixels::<V, true>()),
                    (false, false) => with_vector!(engine.isa, V => tile.pixels::<V, false>()),
                }
                if stages_output {
                    output.move_to(engine, results, size);
                }
            }
        };
        (scratch <= MAX_SCRATCH)
            .then(|| engine.spread(load, &|units, scratch| units.flatten().for_each(|unit| work(unit, scratch))))
    }
}

/// An image of any dtype. Each of its rows is a matrix of pixels by channels.
#[derive(Clone, Copy)]
struct Pixels {
    first_row: Matrix,
    row_stride: isize,
}

impl Pixels {
    fn dense(start: *mut f32, columns: usize, channels: usize) -> Self {
        Self { first_row: Matrix::row_major(start, DType::F32, channels), row_stride: (columns * channels) as isize }
    }

    fn at(self, [row, column]: [isize; 2]) -> Self {
        Self { first_row: self.first_row.offset(row * self.row_stride + column * self.first_row.row_stride), ..self }
    }

    /// The first channel, as a matrix of rows by columns.
    fn image(self) -> Matrix {
        Matrix { row_stride: self.row_stride, column_stride: self.first_row.row_stride, ..self.first_row }
    }

    /// # Safety
    /// Both images have this many rows, columns and channels, and meet the contract of [`move_block`] in each row.
    unsafe fn move_to(self, engine: Engine, target: Self, [rows, columns, channels]: [usize; 3]) {
        // SAFETY: each arm moves only the pixels and channels that the caller guarantees, and an empty block is
        // skipped.
        unsafe {
            match (rows * columns, channels) {
                (0, _) => {}
                (_, 1) => move_block(engine.isa, self.image(), target.image(), [rows, columns]),
                _ => (0..rows as isize).for_each(|row| {
                    move_block(
                        engine.isa,
                        self.at([row, 0]).first_row,
                        target.at([row, 0]).first_row,
                        [columns, channels],
                    )
                }),
            }
        }
    }
}

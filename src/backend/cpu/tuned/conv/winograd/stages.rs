//! The three transforms of a unit of work: its inputs and weights to the points of a tile, and its products to outputs.
//!
//! Each applies a one-dimensional transform along both axes in turn, to a vector of channels or filters at a time.
#![expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use std::ops::Range;

use super::guard::ByClass;
use super::{SIDE, SPAN, WinogradWorker, transforms};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::matmul::RegisterEpilogue;
use crate::backend::cpu::tuned::matmul::float::tile::RowStart;
use crate::backend::cpu::tuned::matrix::LINE_BYTES;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, each_vector, with_vector};

/// A tile's place in the output.
#[derive(Clone, Copy)]
pub(super) struct TilePlace {
    image: usize,
    /// The row of tiles that it is in, counted over all images.
    pub band: usize,
    /// The row and column of its first output, and how many outputs it has down and across.
    corner: [usize; 2],
    pub size: [usize; 2],
}

/// The pixels that a tile reads. Those in the padding read zeros.
pub(super) struct Pixels {
    starts: [[*const f32; SPAN]; SPAN],
    /// Masks for the channel's index. In the padding the mask is 0, so every channel reads the same vector of zeros.
    masks: [[usize; SPAN]; SPAN],
}

impl Pixels {
    /// # Safety
    /// The image has `count` channels from `channel` on, and that is at most a vector.
    #[inline(always)]
    pub unsafe fn load<V: Vector>(&self, y: usize, x: usize, channel: usize, count: usize) -> V {
        let from = self.starts[y][x].wrapping_add(channel & self.masks[y][x]);
        // SAFETY: a pixel of the image has these channels, and one in the padding reads a whole vector of zeros.
        unsafe { if count == V::LANES { V::load(from) } else { V::load_first(from, count) } }
    }
}

impl WinogradWorker<'_> {
    #[inline(always)]
    fn place(&self, tile: usize) -> TilePlace {
        let ([_, y, x], band) = (self.conv.geometry.axes, tile / self.grid[1]);
        let corner = [band % self.grid[0] * SIDE, tile % self.grid[1] * SIDE];
        let size = [SIDE.min(y.output - corner[0]), SIDE.min(x.output - corner[1])];
        TilePlace { image: band / self.grid[0], band, corner, size }
    }

    /// The first channel of one of a tile's input pixels, unless that is in the padding.
    #[inline(always)]
    pub(super) fn pixel(&self, place: &TilePlace, row: usize, column: usize) -> Option<*const f32> {
        let ([_, y, x], [_, down, across]) = (&self.conv.geometry.axes, self.image.strides);
        let (top, left) = (y.source(place.corner[0], row), x.source(place.corner[1], column));
        let is_inside = (top as usize) < y.input && (left as usize) < x.input;
        is_inside.then(|| self.image.start.row::<f32>(place.image).wrapping_offset(top * down + left * across))
    }

    #[inline(always)]
    fn pixels(&self, place: &TilePlace) -> Pixels {
        static ZEROS: [f32; MAX_LANES] = [0.0; MAX_LANES];
        let mut pixels = Pixels { starts: [[ZEROS.as_ptr(); SPAN]; SPAN], masks: [[0; SPAN]; SPAN] };
        for row in 0..SPAN {
            for column in 0..SPAN {
                if let Some(start) = self.pixel(place, row, column) {
                    pixels.starts[row][column] = start;
                    pixels.masks[row][column] = usize::MAX;
                }
            }
        }
        pixels
    }

    /// Computes `V` for each tile, and the norms that the guard needs.
    ///
    /// # Safety
    /// The tiles are those of one unit.
    pub(super) unsafe fn transform_inputs(&self, isa: Isa, tiles: Range<usize>) {
        let channels = self.conv.geometry.channels;
        with_vector!(isa, V => for (index, tile) in tiles.enumerate() {
            let (pixels, mut powers) = (self.pixels(&self.place(tile)), ByClass::<V>::for_powers());
            // SAFETY: the pixels have these channels, and the scratch has them padded to whole vectors.
            unsafe {
                each_vector::<V>(channels, #[inline(always)] |channel, count| {
                    let mut columns = [[V::splat(0.0); SPAN]; SPAN];
                    for x in 0..SPAN {
                        let mut column = [V::splat(0.0); SPAN];
                        for y in 0..SPAN {
                            column[y] = pixels.load(y, x, channel, count);
                        }
                        columns[x] = transforms::inputs(column);
                    }
                    for y in 0..SPAN {
                        let to = self.inputs.at(y * SPAN, index, channel);
                        for (x, value) in transforms::inputs(across(&columns, y)).into_iter().enumerate() {
                            value.store(to.wrapping_add(x * self.inputs.point_stride));
                            powers.add_fourth_power([y, x], value);
                        }
                    }
                });
                (*self.tile_norms.add(index)).measure(&pixels, channels, &powers);
            }
        })
    }

    /// Computes `U` for one row of points.
    ///
    /// # Safety
    /// `channels` is at most a block, and `filters` are those of one panel.
    pub(super) unsafe fn transform_weights(
        &self,
        isa: Isa,
        row: usize,
        channels: Range<usize>,
        filters: &Range<usize>,
    ) {
        let panel = self.conv.weights.panel(0, filters.start);
        let (tap_stride, weights) = (self.conv.geometry.channels * panel.row_stride, self.weights);
        with_vector!(isa, V => for (index, channel) in channels.enumerate() {
            for filter in (0..panel.row_stride).step_by(V::LANES) {
                // SAFETY: the panel and the scratch have whole vectors for these channels.
                unsafe {
                    let points = transforms::taps::<V>(panel.at(channel, filter).start, tap_stride, row);
                    for (x, value) in points.into_iter().enumerate() {
                        value.store(weights.at(x, index, filter).start);
                    }
                }
            }
        })
    }

    /// Turns each tile's products into outputs, guards them, and stores them with the epilogue.
    ///
    /// # Safety
    /// The tiles and filters are those of the unit whose products are in the scratch, and no other thread has their
    /// outputs.
    pub(super) unsafe fn transform_outputs(&self, isa: Isa, tiles: Range<usize>, filters: Range<usize>) {
        let (conv, [_, y, x]) = (self.conv, self.conv.geometry.axes);
        let in_registers = conv.epilogue.in_registers();
        let epilogue = in_registers.unwrap_or(RegisterEpilogue::NONE);
        let residual_stride = conv.epilogue.residual.map_or(0, |residual| residual.row_stride);
        with_vector!(isa, V => for (index, tile) in tiles.enumerate() {
            let place @ TilePlace { image, band, corner, size: [height, width] } = self.place(tile);
            if self.recompute.is_marked(band) {
                continue;
            }
            let first = (image * y.output + corner[0]) * x.output + corner[1];
            for pixel in (0..height).flat_map(|row| (0..SIDE).map(move |column| first + row * x.output + SIDE + column)) {
                for filter in filters.clone().step_by(LINE_BYTES / size_of::<f32>()) {
                    V::prefetch(conv.output.at(pixel, filter).start.cast());
                }
            }
            // Every product contributes to the first or the last output of a row. Those outputs times zero are added
            // up here, which gives NaN unless all the products are finite.
            let mut zero = V::splat(0.0);
            // SAFETY: the scratch has whole vectors, and only pixels and filters that exist are stored.
            unsafe {
                each_vector::<V>(filters.len(), #[inline(always)] |within, count| {
                    let (mut columns, mut magnitudes) = ([[V::splat(0.0); SIDE]; SPAN], ByClass::<V>::splat(-0.0));
                    for x in 0..SPAN {
                        let mut column = [V::splat(0.0); SPAN];
                        for y in 0..SPAN {
                            column[y] = V::load(self.products.at(y * SPAN + x, index, within).start);
                            magnitudes.add([y, x], column[y].abs());
                        }
                        columns[x] = transforms::outputs(column);
                    }
                    let mut outputs = [[V::splat(0.0); SIDE]; SIDE];
                    for row in 0..SIDE {
                        outputs[row] = transforms::outputs(across(&columns, row));
                        zero = (outputs[row][0] + outputs[row][SIDE - 1]).mul_add(V::splat(0.0), zero);
                    }
                    self.guard((&place, &mut *self.tile_norms.add(index)), (&filters, within), magnitudes, &mut outputs);
                    let filter = filters.start + within;
                    let epilogue = epilogue.at_column(filter);
                    for row in 0..height {
                        for column in 0..width {
                            let pixel = first + row * x.output + column;
                            let start = RowStart { left: 0, output: 0, residual: pixel as isize * residual_stride };
                            epilogue.store([[outputs[row][column]]], conv.output.at(pixel, filter).start, &[start], count);
                        }
                    }
                });
                for row in (0..height).filter(|_| in_registers.is_none()) {
                    conv.epilogue.apply(isa, conv.output.matrix(), [first + row * x.output, filters.start], [width, filters.len()]);
                }
            }
            if zero.sum().is_nan() {
                self.recompute.mark(band);
            }
        })
    }
}

/// One row of a matrix that is stored by columns.
#[inline(always)]
fn across<V: Vector, const LEN: usize>(columns: &[[V; LEN]; SPAN], row: usize) -> [V; SPAN] {
    [columns[0][row], columns[1][row], columns[2][row], columns[3][row], columns[4][row], columns[5][row]]
}

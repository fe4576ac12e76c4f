//! 3×3 convolution by Winograd's method: a tile of 4×4 outputs takes 36 multiplications for each channel, not 144.
//!
//! The weights are transformed as they are needed, a cache's worth at a time. Kept that way they would be four
//! times as large, and slower to read than they are to compute.
//!
//! An output's rounding error follows its whole tile, not only its window. So a tile is left to the direct kernel
//! if one of its windows is far smaller than the rest, or if anything in it is not finite.

mod doubts;
mod stages;
mod transforms;

use std::ops::Range;

use super::image::Image;
use super::{Convolution, Geometry};
use crate::Result;
use crate::backend::cpu::tuned::engine::{Engine, Workload, even_size, part, parts};
use crate::backend::cpu::tuned::matmul::Lookahead;
use crate::backend::cpu::tuned::matmul::tile::{PREFETCH_PERIOD, TILE_ROWS, Tile, strips};
use crate::backend::cpu::tuned::matrix::{Matrix, Target};
use crate::backend::cpu::tuned::simd::{MAX_LANES, with_vector};
use crate::op;
use doubts::Doubts;

/// The outputs along a side of a tile, and the inputs.
const SIDE: usize = 4;
const SPAN: usize = 6;
const POINTS: usize = SPAN * SPAN;
const TAPS: usize = 9;

/// The channels whose weights are transformed at once. Those of a row of points are then 192 KiB with AVX-512.
const BLOCK_CHANNELS: usize = 128;
/// The most tiles in a unit, and the most channels that they have together, which bounds a thread's scratch to 3 MiB.
const UNIT_TILES: usize = 9 * TILE_ROWS;
const UNIT_CHANNELS: usize = 16 * 1024;
/// Transforming a weight takes about as long as multiplying it for this many tiles.
const WEIGHT_COST: usize = 5;
/// Transforming a tile's inputs or outputs takes about as long as multiplying them by this many filters or channels.
const TILE_COST: usize = 6;

/// Whether the method applies, and saves enough.
pub(super) fn suits(geometry: &Geometry) -> bool {
    let Geometry { groups, channels, filters, axes: [_, y, x], transposed, .. } = *geometry;
    let applies = groups == 1
        && !transposed
        && geometry.is_flat()
        && [y, x].iter().all(|axis| (axis.taps, axis.stride, axis.dilation) == (3, 1, 1))
        && channels * TAPS > op::Conv::PLAIN_TERMS
        && channels * TILE_ROWS <= UNIT_CHANNELS;
    let (tiles, filters) = (y.output.div_ceil(SIDE) * x.output.div_ceil(SIDE), filters.next_multiple_of(MAX_LANES));
    let cost = || POINTS * (tiles * (channels + TILE_COST) * (filters + TILE_COST) + WEIGHT_COST * channels * filters);
    applies && cost() < TAPS * geometry.pixels() * channels * filters / 8 * 7
}

/// # Safety
/// As for [`Convolution::compute`], for a geometry that [`suits`].
pub(super) unsafe fn convolve(engine: Engine, conv: &Convolution, image: &Image) -> Result<Doubts> {
    let Geometry { images, channels, filters, axes: [_, y, x], .. } = conv.geometry;
    let (grid, width) = ([y.output.div_ceil(SIDE), x.output.div_ceil(SIDE)], conv.weights.width);
    let (tiles, panels) = (images * grid[0] * grid[1], filters.div_ceil(width));
    let tile_cost = POINTS * channels * width.min(filters);
    let threads = engine.threads_for(tile_cost.saturating_mul((tiles + WEIGHT_COST) * panels));
    let mut blocks = tiles.div_ceil(UNIT_TILES.min(UNIT_CHANNELS / channels));
    // Units are long, so each thread should get as many as the others.
    while !(blocks * panels).is_multiple_of(threads) && blocks * panels < 4 * threads && tiles > blocks * TILE_ROWS {
        blocks += 1;
    }
    let unit_tiles = tiles.div_ceil(blocks);

    // The extra lines keep the points in different cache sets.
    let pitch = channels.next_multiple_of(MAX_LANES);
    let block_channels = even_size(channels, BLOCK_CHANNELS, 1);
    let steps = [unit_tiles * pitch, unit_tiles * width, block_channels * width].map(|len| len | MAX_LANES);
    let load = Workload {
        op: conv.op,
        units: tiles.div_ceil(unit_tiles) * panels,
        unit_cost: tile_cost * (unit_tiles + WEIGHT_COST),
        scratch: POINTS * (steps[0] + steps[1]) + SPAN * steps[2],
    };
    let doubts = Doubts::none(&conv.geometry);
    engine.spread(load, &|units, scratch| {
        let worker = Worker {
            conv,
            image,
            grid,
            doubts: &doubts,
            inputs: Points { first: Target::new(scratch, pitch), step: steps[0] },
            products: Points { first: Target::new(scratch.wrapping_add(POINTS * steps[0]), width), step: steps[1] },
            weights: Points {
                first: Target::new(scratch.wrapping_add(POINTS * (steps[0] + steps[1])), width),
                step: steps[2],
            },
        };
        let mut transformed = None;
        for unit in units.flatten() {
            let (tiles, filters) = (part(unit / panels, unit_tiles, tiles), part(unit % panels, width, filters));
            // SAFETY: the scratch fits a unit, and no other has these outputs.
            unsafe {
                if transformed.replace(tiles.start) != Some(tiles.start) {
                    worker.transform_inputs(engine.isa, tiles.clone());
                }
                for block in parts(block_channels, channels) {
                    worker.multiply(engine, tiles.len(), block, &filters);
                }
                worker.transform_outputs(engine.isa, tiles, filters);
            }
        }
    })?;
    Ok(doubts)
}

/// A matrix for each point of a tile.
#[derive(Clone, Copy)]
struct Points {
    first: Target,
    step: usize,
}

impl Points {
    #[inline(always)]
    fn at(self, point: usize, row: usize, column: usize) -> Target {
        self.first.at(row, point.wrapping_mul(self.step).wrapping_add(column))
    }
}

/// One thread's state.
struct Worker<'a> {
    conv: &'a Convolution<'a>,
    image: &'a Image,
    /// The tiles down and across an image.
    grid: [usize; 2],
    doubts: &'a Doubts,
    /// `[tiles, channels]`.
    inputs: Points,
    /// `[tiles, filters]`.
    products: Points,
    /// `[channels, filters]`, for one row of points.
    weights: Points,
}

impl Worker<'_> {
    /// Adds these channels' share to the products of a unit's tiles.
    unsafe fn multiply(&self, engine: Engine, tiles: usize, channels: Range<usize>, filters: &Range<usize>) {
        let mut upcoming = self.weights_after(&channels, filters);
        for row in 0..SPAN {
            // SAFETY: the scratch has these channels, tiles and filters for each point.
            unsafe {
                self.transform_weights(engine.isa, row, channels.clone(), filters);
                with_vector!(engine.isa, V => for column in 0..SPAN {
                    let (point, panel) = (row * SPAN + column, self.weights.at(column, 0, 0));
                    for strip in strips(tiles) {
                        let left = self.inputs.at(point, strip.start, channels.start).matrix();
                        let size = [strip.len(), channels.len(), filters.len().next_multiple_of(MAX_LANES).min(panel.row_step)];
                        let prefetch = upcoming.take(channels.len() / PREFETCH_PERIOD).unwrap_or((left.start, 0));
                        let tile = Tile::of(left, panel, size, self.products.at(point, strip.start, 0));
                        Tile { accumulate: channels.start > 0, prefetch, ..tile }.multiply::<V>();
                    }
                })
            }
        }
    }

    /// The weights that will be transformed next.
    fn weights_after(&self, channels: &Range<usize>, filters: &Range<usize>) -> Lookahead {
        let (all, weights) = (self.conv.geometry.channels, &self.conv.weights);
        let (channel, filter) = if channels.end < all { (channels.end, filters.start) } else { (0, filters.end) };
        if filter == weights.columns {
            return Lookahead::NONE;
        }
        let panel = weights.panel(0, filter);
        let taps = Matrix { row_step: (all * panel.row_step) as isize, ..panel.at(channel, 0).matrix() };
        Lookahead::over(taps, TAPS, channels.len().min(all - channel) * panel.row_step)
    }
}

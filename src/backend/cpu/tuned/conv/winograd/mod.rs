//! 3×3 convolution by Winograd's F(4×4, 3×3): a tile of 4×4 outputs takes 36 multiplications for each channel, not 144.
//!
//! The method is from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015). A unit of work is
//! some tiles and one panel of filters:
//!
//! 1. Each tile's 6×6 inputs `d` become `V = BᵀdB`, whose 36 elements are called the tile's *points*.
//! 2. Each filter's 3×3 taps `g` become `U = GgGᵀ`. This is done a cache's worth at a time, in every call: stored, the
//!    transformed weights would be four times as large, and slower to read than they are to compute.
//! 3. At each point, a GEMM sums `U × V` over the channels into `M`.
//! 4. The outputs are `AᵀMA`.
//!
//! An output's rounding error follows its whole tile, not only its window. So the [`guard`] checks each output, and has
//! those that may be too far off computed directly. Tiles in which anything is not finite are computed directly too.

mod few_tiles;
mod guard;
mod recompute;
mod stages;
mod transforms;

use std::ops::Range;

use super::image::Image;
use super::{Convolution, Geometry};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, Workload, even_size, part, parts};
use crate::backend::cpu::tuned::matmul::float::TILE_ROWS;
use crate::backend::cpu::tuned::matmul::float::tile::{RowStart, Tiles};
use crate::backend::cpu::tuned::matrix::Target;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};
use crate::layout::Layout;
use crate::op;
#[cfg(test)]
pub(super) use guard::MAX_ERROR;
use guard::{FilterNorms, TileNorms};
use recompute::RowsToRecompute;

/// The number of outputs along a side of a tile, and the number of inputs.
const SIDE: usize = 4;
const SPAN: usize = 6;
const POINTS: usize = SPAN * SPAN;
const TAPS: usize = 9;

/// The channels whose weights are transformed at once. With AVX-512, a row of points then takes
/// 6 × 128 channels × 64 filters × 4 bytes = 192 KiB, which stay in L2.
const BLOCK_CHANNELS: usize = 128;
/// The most tiles in a unit, and the most channels that they have together, which bounds a thread's scratch to 4 MiB.
const UNIT_TILES: usize = 9 * TILE_ROWS;
const UNIT_CHANNELS: usize = 16 * 1024;
/// Up to this many groups of tiles, [`few_tiles`] is faster.
const FEW_GROUPS: usize = 2;
/// Transforming a weight takes about as long as multiplying it for this many tiles.
const WEIGHT_COST: usize = 5;
/// Transforming a tile's inputs or outputs takes about as long as multiplying them by this many filters or channels.
const TILE_COST: usize = 6;

/// The guard's estimate holds up to this many channels. With 2,688, weights that repeat every three channels gave an
/// error above its bound.
const MAX_CHANNELS: usize = 1024;
const _: () = assert!(MAX_CHANNELS * TILE_ROWS <= UNIT_CHANNELS);

fn takes_channels(channels: usize) -> bool {
    channels * TAPS > op::Conv::PLAIN_TERMS && channels <= MAX_CHANNELS
}

/// The floats that the panels of a weight's view must have to spare, in case the method is used with them.
pub(in crate::backend::cpu::tuned) fn spare_len(view: &Layout) -> usize {
    match view.shape[..] {
        [1, channels, ref taps @ .., filters] if takes_channels(channels) && taps.iter().product::<usize>() == TAPS => {
            FilterNorms::spare_len(filters)
        }
        _ => 0,
    }
}

/// Whether the method applies, and is estimated to take under 7/8 of the direct kernel's time.
pub(super) fn suits(geometry: &Geometry) -> bool {
    let Geometry { groups, channels, filters, axes: [_, y, x], transposed, .. } = *geometry;
    let applies = groups == 1
        && !transposed
        && geometry.is_flat()
        && [y, x].iter().all(|axis| (axis.taps, axis.stride, axis.dilation) == (3, 1, 1))
        && takes_channels(channels);
    let (tiles, filters) = (y.output.div_ceil(SIDE) * x.output.div_ceil(SIDE), filters.next_multiple_of(MAX_LANES));
    let cost = || POINTS * (tiles * (channels + TILE_COST) * (filters + TILE_COST) + WEIGHT_COST * channels * filters);
    applies && cost() < TAPS * geometry.pixels() * channels * filters / 8 * 7
}

/// Computes the convolution, but for the rows that it returns, which the direct kernel must compute.
///
/// # Safety
/// The conditions of [`Convolution::compute`] hold, the geometry [`suits`] the method, and `image` is its input.
pub(super) unsafe fn convolve(engine: Engine, conv: &Convolution, image: &Image) -> Result<RowsToRecompute> {
    let Geometry { images, channels, filters, axes: [_, y, x], .. } = conv.geometry;
    let (grid, width) = ([y.output.div_ceil(SIDE), x.output.div_ceil(SIDE)], conv.weights.layout.width);
    let (tiles, panels) = (images * grid[0] * grid[1], filters.div_ceil(width));
    let tile_cost = POINTS * channels * width.min(filters);
    let threads = engine.threads_for(tile_cost.saturating_mul((tiles + WEIGHT_COST) * panels));
    let mut blocks = tiles.div_ceil(UNIT_TILES.min(UNIT_CHANNELS / channels));
    // Units are long, so each thread should get as many as the others.
    while !(blocks * panels).is_multiple_of(threads) && blocks * panels < 4 * threads && tiles > blocks * TILE_ROWS {
        blocks += 1;
    }
    let group = with_vector!(engine.isa, V => V::TILE_VECTORS);
    let are_few = tiles.div_ceil(blocks) <= FEW_GROUPS * group;
    let unit_tiles = tiles.div_ceil(blocks).next_multiple_of(if are_few { group } else { 1 });

    // An odd number of cache lines between the points keeps them in different cache sets.
    let padded_channels = channels.next_multiple_of(MAX_LANES);
    let block_channels = even_size(channels, BLOCK_CHANNELS, MAX_LANES);
    let strides = [unit_tiles * padded_channels, unit_tiles * width, block_channels * width].map(|len| len | MAX_LANES);
    let norms_start = POINTS * (strides[0] + strides[1]) + SPAN * strides[2];
    let load = Workload {
        op: conv.op,
        units: tiles.div_ceil(unit_tiles) * panels,
        unit_cost: tile_cost * (unit_tiles + WEIGHT_COST),
        scratch: norms_start + unit_tiles * size_of::<TileNorms>() / size_of::<f32>(),
    };
    let starts = RowStart::spaced::<UNIT_TILES>([padded_channels as isize, width as isize, 0]);
    let recompute = RowsToRecompute::none(&conv.geometry);
    // SAFETY: the panels of a geometry that suits the method were given `spare_len` floats.
    let filter_norms = unsafe { FilterNorms::of(engine, conv)? };
    engine.spread(load, &|units, scratch| {
        let worker = WinogradWorker {
            conv,
            image,
            grid,
            recompute: &recompute,
            filter_norms,
            tile_norms: scratch.wrapping_add(norms_start).cast(),
            inputs: if are_few {
                Inputs::grouped(scratch, group, padded_channels)
            } else {
                Inputs::matrices(scratch, strides[0], padded_channels)
            },
            products: Points {
                first: Target::new(scratch.wrapping_add(POINTS * strides[0]), width),
                stride: strides[1],
            },
            weights: Points {
                first: Target::new(scratch.wrapping_add(POINTS * (strides[0] + strides[1])), width),
                stride: strides[2],
            },
        };
        let mut transformed = None;
        for unit in units.flatten() {
            let (tiles, filters) = (part(unit / panels, unit_tiles, tiles), part(unit % panels, width, filters));
            if (tiles.start / grid[1]..tiles.end.div_ceil(grid[1])).all(|band| recompute.is_marked(band)) {
                continue;
            }
            // SAFETY: the scratch fits a unit, whose inputs are transformed before they are used, and no other unit has
            // these outputs.
            unsafe {
                if transformed.replace(tiles.start) != Some(tiles.start) {
                    worker.transform_inputs(engine.isa, tiles.clone());
                }
                for block in parts(block_channels, channels) {
                    match are_few {
                        true => worker.multiply_few(engine.isa, tiles.len(), block, &filters),
                        false => worker.multiply(engine.isa, &starts[..tiles.len()], block, &filters),
                    }
                }
                worker.transform_outputs(engine.isa, tiles, filters);
            }
        }
    })?;
    Ok(recompute)
}

/// A matrix for each point of a tile, `stride` floats apart.
#[derive(Clone, Copy)]
struct Points {
    first: Target,
    stride: usize,
}

impl Points {
    #[inline(always)]
    fn at(self, point: usize, row: usize, column: usize) -> Target {
        self.first.at(row, point.wrapping_mul(self.stride).wrapping_add(column))
    }
}

/// Where the transformed inputs are. A cache line has adjacent channels of one tile at one point.
#[derive(Clone, Copy)]
struct Inputs {
    start: *mut f32,
    /// How many tiles have their cache lines side by side. It is a power of two.
    group: usize,
    group_stride: usize,
    point_stride: usize,
    line_stride: usize,
}

impl Inputs {
    /// The layout that the GEMM tile reads: a matrix of `[tiles, channels]` for each point.
    fn matrices(start: *mut f32, point_stride: usize, padded_channels: usize) -> Self {
        Self { start, group: 1, group_stride: padded_channels, point_stride, line_stride: MAX_LANES }
    }

    /// The layout that [`few_tiles`] reads. A group's points are at constant offsets, so one address serves them all.
    fn grouped(start: *mut f32, group: usize, padded_channels: usize) -> Self {
        let point_stride = group * MAX_LANES;
        Self {
            start,
            group,
            group_stride: POINTS * group * padded_channels,
            point_stride,
            line_stride: POINTS * point_stride,
        }
    }

    #[inline(always)]
    fn at(self, point: usize, tile: usize, channel: usize) -> *mut f32 {
        let first = (tile >> self.group.trailing_zeros()) * self.group_stride + (tile & (self.group - 1)) * MAX_LANES;
        self.start.wrapping_add(
            first + point * self.point_stride + channel / MAX_LANES * self.line_stride + channel % MAX_LANES,
        )
    }
}

/// One thread's view of the convolution and of its scratch memory.
struct WinogradWorker<'a> {
    conv: &'a Convolution<'a>,
    image: &'a Image,
    /// The numbers of tiles down and across an image.
    grid: [usize; 2],
    recompute: &'a RowsToRecompute,
    filter_norms: FilterNorms,
    /// One for each tile of a unit.
    tile_norms: *mut TileNorms,
    inputs: Inputs,
    /// `M`, as `[tiles, filters]`.
    products: Points,
    /// `U`, as `[channels, filters]`, for one row of points.
    weights: Points,
}

impl WinogradWorker<'_> {
    /// Adds these channels' terms to the products of a unit's tiles.
    ///
    /// # Safety
    /// The tiles' inputs have been transformed, `channels` is at most a block, and `filters` are those of one panel.
    unsafe fn multiply(&self, isa: Isa, tiles: &[RowStart], channels: Range<usize>, filters: &Range<usize>) {
        let upcoming = self.weights_after(&channels, filters);
        let size = [channels.len(), self.conv.weights.panel(0, filters.start).row_stride];
        for point in 0..POINTS {
            let (left, panel) =
                (self.inputs.at(point, 0, channels.start), self.weights.at(point % SPAN, 0, 0).matrix());
            let mut tiles = Tiles::of(tiles, left, panel, size, self.products.at(point, 0, 0).start);
            tiles.accumulate = channels.start > 0;
            if let Some((upcoming, len)) = upcoming {
                let (shares, tap) =
                    (POINTS / TAPS, upcoming.at(point / (POINTS / TAPS) * self.conv.geometry.channels, 0));
                let start = tap.at(0, point % shares * len / shares).start;
                tiles.prefetch_some(start.cast_const().cast(), len / shares * size_of::<f32>());
            }
            // SAFETY: the scratch has these channels, tiles and filters for each point.
            unsafe {
                if point % SPAN == 0 {
                    self.transform_weights(isa, point / SPAN, channels.clone(), filters);
                }
                with_vector!(isa, V => tiles.multiply::<V, f32>());
            }
        }
    }

    /// The first tap of the weights that will be transformed next, and how many floats each tap has.
    #[inline]
    fn weights_after(&self, channels: &Range<usize>, filters: &Range<usize>) -> Option<(Target, usize)> {
        let (all, weights) = (self.conv.geometry.channels, &self.conv.weights);
        let (channel, filter) = if channels.end < all { (channels.end, filters.start) } else { (0, filters.end) };
        let first = (filter < weights.n).then(|| weights.panel(0, filter).at(channel, 0))?;
        Some((first, channels.len().min(all - channel) * first.row_stride))
    }
}

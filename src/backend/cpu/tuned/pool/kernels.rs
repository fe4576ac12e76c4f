//! The loops that pool one tile of F32. `MAX` selects a max pool, and otherwise they average.

use std::convert::identity;
use std::ops::Range;

use super::PoolAxis;
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, each_vector};
use crate::op::Pooling;

/// The vectors of a pixel's channels that are pooled together.
const VECTORS: usize = 4;

pub(super) struct PoolTile {
    pub axes: [PoolAxis; 2],
    pub pooling: Pooling,
    /// The tile's rows and columns of the output.
    pub windows: [Range<usize>; 2],
    pub channels: usize,
    /// The input's rows and columns of pixels, addressed from the corner of the whole image. Only what the tile's
    /// windows span need exist.
    pub input: Matrix,
    /// The output, addressed from the corner of the tile.
    pub output: Matrix,
    /// For a plane, [`row_len`] floats for each of the tile's rows and for one more.
    pub scratch: *mut f32,
}

/// The floats of a scratch row whose windows span this many positions. It has room for vectors that run past the end.
pub(super) fn row_len(span: usize) -> usize {
    span.next_multiple_of(MAX_LANES) + 2 * MAX_LANES
}

/// The identity of the fold, which is what a tap in the padding counts as.
const fn neutral<const MAX: bool>() -> f32 {
    if MAX { f32::NEG_INFINITY } else { -0.0 }
}

#[inline(always)]
fn fold<V: Vector, const MAX: bool>(total: V, value: V) -> V {
    if MAX { value.maximum(total) } else { total + value }
}

/// Folds `taps` taps, at least one, that are `stride` apart. `load` gives the `N` vectors at a tap's address.
///
/// # Safety
/// `load` may read at the address of each tap.
#[inline(always)]
unsafe fn fold_taps<V: Vector, const MAX: bool, const N: usize>(
    mut at: *const f32,
    (taps, memory_stride): (usize, isize),
    load: impl Fn(*const f32) -> [V; N],
) -> [V; N] {
    let mut totals = load(at);
    for _ in 1..taps {
        at = at.wrapping_offset(memory_stride);
        for (total, value) in totals.iter_mut().zip(load(at)) {
            *total = fold::<V, MAX>(*total, value);
        }
    }
    totals
}

impl PoolTile {
    /// Pools a plane in two steps: it folds the rows of each window into one padded scratch row, and then folds along
    /// that.
    ///
    /// # Safety
    /// The input has all that the tile's windows span, in contiguous rows. The output has the tile, the scratch has the
    /// size that its field gives, and nothing else uses those two.
    #[inline(always)]
    pub unsafe fn plane<V: Vector, const MAX: bool>(&self) {
        let ([down, along], [rows, columns], pooling) = (self.axes, self.windows.clone(), self.pooling);
        let (input, output, width) = (self.input, self.output, columns.len());
        let (span, extent) = (along.span(&columns), along.extent(width));
        let lead =
            (span.start + along.geometry.padding[0]).saturating_sub(columns.start * along.geometry.stride).min(extent);
        let (pitch, filler) = (row_len(extent), V::splat(neutral::<MAX>()));
        // SAFETY: the input is read only in `span`, at the rows that `inside` gives. Whole vectors are used only in
        // scratch rows of `pitch`, which has two vectors to spare after `extent`, and the output gets `width` elements
        // a row.
        unsafe {
            let (counts, folded) = (self.scratch, self.scratch.add(pitch));
            for (index, column) in columns.enumerate().filter(|_| !MAX) {
                *counts.add(index) = along.counted(column, pooling);
            }
            for (index, row) in rows.clone().enumerate() {
                let ((first, taps), to) = (down.inside(row), folded.add(index * pitch));
                let (from, len) = (input.element::<f32>(first, span.start), if taps == 0 { 0 } else { span.len() });
                let taps = (taps, input.row_stride * down.geometry.dilation as isize);
                (0..lead).step_by(V::LANES).for_each(
                    #[inline(always)]
                    |at| filler.store(to.add(at)),
                );
                each_vector::<V>(
                    len,
                    #[inline(always)]
                    move |at, count| {
                        let [total] = fold_taps::<V, MAX, 1>(
                            from.add(at),
                            taps,
                            #[inline(always)]
                            |tap| [V::load_first(tap, count)],
                        );
                        total.store(to.add(lead + at));
                    },
                );
                (lead + len..extent).step_by(V::LANES).for_each(
                    #[inline(always)]
                    |at| filler.store(to.add(at)),
                );
            }
            let (taps, stride) = ((along.geometry.kernel, along.geometry.dilation as isize), along.geometry.stride);
            for (index, row) in rows.enumerate() {
                let (from, to) = (folded.add(index * pitch), output.row_mut::<f32>(index));
                let counted = V::splat(if MAX { 1.0 } else { down.counted(row, pooling) });
                each_vector::<V>(
                    width,
                    #[inline(always)]
                    move |at, count| {
                        let from = from.add(at * stride);
                        let [total] = match stride {
                            1 => fold_taps::<V, MAX, 1>(
                                from,
                                taps,
                                #[inline(always)]
                                |tap| [V::load(tap)],
                            ),
                            2 => fold_taps::<V, MAX, 1>(
                                from,
                                taps,
                                #[inline(always)]
                                |tap| [V::load(tap).evens(V::load(tap.add(V::LANES)))],
                            ),
                            _ => [V::load(strided_windows::<MAX>(from, taps, stride, count).as_ptr())],
                        };
                        let result = if MAX { total } else { total / (counted * V::load(counts.add(at))) };
                        result.store_first(to.add(at), count);
                    },
                );
            }
        }
    }

    /// Pools channels-last pixels, a window at a time and a few vectors of channels at a time.
    ///
    /// # Safety
    /// The input has all that the tile's windows span, with contiguous channels. The output has the tile, and nothing
    /// else uses it.
    #[inline(always)]
    pub unsafe fn pixels<V: Vector, const MAX: bool>(&self) {
        let ([down, along], [rows, columns], pooling) = (self.axes, self.windows.clone(), self.pooling);
        let (input, output, channels) = (self.input, self.output, self.channels);
        let strides = [
            input.row_stride * down.geometry.dilation as isize,
            input.column_stride * along.geometry.dilation as isize,
        ];
        let whole = channels - channels % (VECTORS * V::LANES);
        for (row_index, row) in rows.enumerate() {
            let ((top, height), counted) = (down.inside(row), down.counted(row, pooling));
            for (column_index, column) in columns.clone().enumerate() {
                let (left, width) = along.inside(column);
                let window = Window {
                    from: input.element::<f32>(top, left),
                    to: output.element::<f32>(row_index, column_index).cast_mut(),
                    taps: [(height, strides[0]), (width, strides[1])],
                    divisor: if MAX { 1.0 } else { counted * along.counted(column, pooling) },
                };
                // SAFETY: `inside` keeps the window's taps within the input, the pixel is in the tile, and both loops
                // stop at `channels`.
                unsafe {
                    for at in (0..whole).step_by(VECTORS * V::LANES) {
                        window.pool::<V, MAX, VECTORS>(at, V::LANES);
                    }
                    each_vector::<V>(
                        channels - whole,
                        #[inline(always)]
                        |at, count| window.pool::<V, MAX, 1>(whole + at, count),
                    );
                }
            }
        }
    }
}

/// Pools `count` windows one at a time, for strides above 2, which no shuffle serves.
///
/// # Safety
/// `from` has every tap of `count` windows that are `stride` apart.
#[inline(never)]
unsafe fn strided_windows<const MAX: bool>(
    from: *const f32,
    (taps, memory_stride): (usize, isize),
    stride: usize,
    count: usize,
) -> [f32; MAX_LANES] {
    let mut totals = [neutral::<MAX>(); MAX_LANES];
    for (window, total) in totals.iter_mut().enumerate().take(count) {
        for tap in 0..taps as isize {
            // SAFETY: `window` is below `count` and `tap` below `taps`, and the caller guarantees each such tap.
            let value = unsafe { *from.add(window * stride).offset(tap * memory_stride) };
            let greater = if *total < value { value } else { *total };
            *total = if MAX && !value.is_nan() { greater } else { *total + value };
        }
    }
    totals
}

/// The part of a window that is inside the input.
#[derive(Clone, Copy)]
struct Window {
    from: *const f32,
    to: *mut f32,
    /// The number of taps and their stride, down the rows and along the columns.
    taps: [(usize, isize); 2],
    divisor: f32,
}

impl Window {
    /// Pools `N` vectors of `count` channels each, from `channel` on.
    ///
    /// # Safety
    /// Each of the window's taps and its output pixel have those channels, and `count` is at most `V::LANES`.
    #[inline(always)]
    unsafe fn pool<V: Vector, const MAX: bool, const N: usize>(self, channel: usize, count: usize) {
        let mut totals = [V::splat(neutral::<MAX>()); N];
        // SAFETY: the caller guarantees these channels at each tap and in the output, and a window with no tap reads
        // nothing.
        unsafe {
            let pixel = identity(
                #[inline(always)]
                move |tap: *const f32| {
                    let mut values = totals;
                    for (index, value) in values.iter_mut().enumerate() {
                        *value = V::load_first(tap.add(index * V::LANES), count);
                    }
                    values
                },
            );
            if self.taps[0].0 > 0 && self.taps[1].0 > 0 {
                let row = identity(
                    #[inline(always)]
                    move |first| fold_taps::<V, MAX, N>(first, self.taps[1], pixel),
                );
                totals = fold_taps::<V, MAX, N>(self.from.add(channel), self.taps[0], row);
            }
            for (index, total) in totals.into_iter().enumerate() {
                let result = if MAX { total } else { total / V::splat(self.divisor) };
                result.store_first(self.to.add(channel + index * V::LANES), count);
            }
        }
    }
}

//! The loops that pool one tile of F32.

use std::convert::identity;
use std::ops::Range;

use super::Axis;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, each_vector};
use crate::op::Pooling;

/// The vectors of a pixel that are folded together.
const VECTORS: usize = 4;

/// Pixels whose channels are adjacent, or a plane whose columns are.
#[derive(Clone, Copy)]
pub(super) struct Image {
    pub start: *mut f32,
    /// From row to row and from column to column.
    pub steps: [isize; 2],
}

impl Image {
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_offset(row as isize * self.steps[0] + column as isize * self.steps[1])
    }
}

pub(super) struct Tile {
    pub axes: [Axis; 2],
    pub pooling: Pooling,
    /// The tile's rows and columns of the output.
    pub windows: [Range<usize>; 2],
    pub channels: usize,
    /// From the corner of the whole input. Only what the tile's windows span need exist.
    pub input: Image,
    /// From the corner of the tile.
    pub output: Image,
    /// For a plane, a [`row_len`] for each of the tile's rows, and one more.
    pub scratch: *mut f32,
}

/// The floats for a row of which windows span this many. Vectors run past its end.
pub(super) fn row_len(span: usize) -> usize {
    span.next_multiple_of(MAX_LANES) + 2 * MAX_LANES
}

/// What a tap in the padding counts as.
const fn nothing<const MAX: bool>() -> f32 {
    if MAX { f32::NEG_INFINITY } else { -0.0 }
}

#[inline(always)]
fn fold<V: Vector, const MAX: bool>(total: V, value: V) -> V {
    if MAX { value.maximum(total) } else { total + value }
}

/// Folds at least one tap, `step` apart, for each of `N` vectors.
#[inline(always)]
unsafe fn fold_taps<V: Vector, const MAX: bool, const N: usize>(
    mut at: *const f32,
    (taps, step): (usize, isize),
    load: impl Fn(*const f32) -> [V; N],
) -> [V; N] {
    let mut totals = load(at);
    for _ in 1..taps {
        at = at.wrapping_offset(step);
        for (total, value) in totals.iter_mut().zip(load(at)) {
            *total = fold::<V, MAX>(*total, value);
        }
    }
    totals
}

impl Tile {
    /// Folds each window's rows into one padded row, and then along that row.
    #[inline(always)]
    pub unsafe fn plane<V: Vector, const MAX: bool>(&self) {
        let ([down, along], [rows, columns], pooling) = (self.axes, self.windows.clone(), self.pooling);
        let (input, output, width) = (self.input, self.output, columns.len());
        let (span, extent) = (along.span(&columns), along.extent(width));
        let lead = (span.start + along.slide.padding[0]).saturating_sub(columns.start * along.slide.stride).min(extent);
        let (pitch, filler) = (row_len(extent), V::splat(nothing::<MAX>()));
        // SAFETY: the input has the span, and the scratch its padded rows.
        unsafe {
            let (counts, folded) = (self.scratch, self.scratch.add(pitch));
            for (index, column) in columns.enumerate().filter(|_| !MAX) {
                *counts.add(index) = along.counted(column, pooling);
            }
            for (index, row) in rows.clone().enumerate() {
                let ((first, taps), to) = (down.inside(row), folded.add(index * pitch));
                let (from, len) = (input.at(first, span.start), if taps == 0 { 0 } else { span.len() });
                let taps = (taps, input.steps[0] * down.slide.dilation as isize);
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
            let (taps, stride) = ((along.slide.kernel, along.slide.dilation as isize), along.slide.stride);
            for (index, row) in rows.enumerate() {
                let (from, to) = (folded.add(index * pitch), output.at(index, 0));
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
                            _ => [V::load(far_windows::<MAX>(from, taps, stride, count).as_ptr())],
                        };
                        let result = if MAX { total } else { total / (counted * V::load(counts.add(at))) };
                        result.store_first(to.add(at), count);
                    },
                );
            }
        }
    }

    /// Folds each window's pixels, some vectors of channels at a time.
    #[inline(always)]
    pub unsafe fn pixels<V: Vector, const MAX: bool>(&self) {
        let ([down, along], [rows, columns], pooling) = (self.axes, self.windows.clone(), self.pooling);
        let (input, output, channels) = (self.input, self.output, self.channels);
        let steps = [input.steps[0] * down.slide.dilation as isize, input.steps[1] * along.slide.dilation as isize];
        let whole = channels - channels % (VECTORS * V::LANES);
        for (row_index, row) in rows.enumerate() {
            let ((top, height), counted) = (down.inside(row), down.counted(row, pooling));
            for (column_index, column) in columns.clone().enumerate() {
                let (left, width) = along.inside(column);
                let window = Window {
                    from: input.at(top, left),
                    to: output.at(row_index, column_index),
                    taps: [(height, steps[0]), (width, steps[1])],
                    divisor: if MAX { 1.0 } else { counted * along.counted(column, pooling) },
                };
                // SAFETY: the input has the taps that are inside it, and the output has the pixel.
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

/// Up to a vector of windows that are too far apart for shuffles.
#[inline(never)]
unsafe fn far_windows<const MAX: bool>(
    from: *const f32,
    (taps, step): (usize, isize),
    stride: usize,
    count: usize,
) -> [f32; MAX_LANES] {
    let mut totals = [nothing::<MAX>(); MAX_LANES];
    for (window, total) in totals.iter_mut().enumerate().take(count) {
        for tap in 0..taps as isize {
            // SAFETY: the caller has the windows.
            let value = unsafe { *from.add(window * stride).offset(tap * step) };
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
    /// Their number and their step, down and along.
    taps: [(usize, isize); 2],
    divisor: f32,
}

impl Window {
    /// Does `N` vectors of `count` channels each.
    #[inline(always)]
    unsafe fn pool<V: Vector, const MAX: bool, const N: usize>(self, channel: usize, count: usize) {
        let mut totals = [V::splat(nothing::<MAX>()); N];
        // SAFETY: every pixel has these channels.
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

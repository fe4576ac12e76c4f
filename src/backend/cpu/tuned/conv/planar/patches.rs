//! Gathering a panel of the patch matrix, whose rows are a channel at a tap and whose columns are output pixels.
//!
//! The masked loads that fill the panel are the same for every channel, so they are listed once and then replayed.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::Axis;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::parts;
use crate::backend::cpu::tuned::matrix::{Matrix, Target};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};

/// Enough for all the taps of a 7×7 window. More are done in several rounds.
const MAX_LOADS: usize = 256;

/// One masked load: those lanes of a vector of the panel whose elements are evenly spaced in the image.
#[derive(Clone, Copy)]
struct Load {
    /// The offset of lane 0 from the channel's first element, even if that lane is masked out.
    source: isize,
    /// The offset of the vector from the channel's first row of the panel.
    target: usize,
    /// A bit for each lane. With a stride of 2, the bits are spaced like the elements.
    mask: u32,
}

struct LoadList {
    /// The elements of the image from one lane to the next.
    stride: isize,
    /// The first load of every vector, even of one that is all padding.
    firsts: ArrayVec<Load, MAX_LOADS>,
    /// The further loads of vectors that span several rows of the image. An output as wide as the input needs none.
    others: ArrayVec<Load, MAX_LOADS>,
}

impl LoadList {
    /// Lists the loads for one tap's row of the panel. The caller has checked that both lists have room for them.
    #[inline(never)]
    fn add_tap(&mut self, [y, x]: &[Axis; 2], tap: usize, pixels: &Range<usize>, lanes: usize, row_start: usize) {
        let (tap_y, tap_x) = (tap / x.taps, tap % x.taps);
        let (rows, columns) = (y.inside(tap_y), x.inside(tap_x));
        let (spacing, spaced) = if self.stride == 2 { (2, 0x5555_5555) } else { (1, u32::MAX) };
        let (mut row, mut column) = (pixels.start / x.output, pixels.start % x.output);
        for vector in parts(lanes, pixels.len()) {
            let mut first = Load { source: 0, target: row_start + vector.start, mask: 0 };
            let mut lane = 0;
            while lane < vector.len() {
                let len = (vector.len() - lane).min(x.output - column);
                let inside = columns.start.max(column)..columns.end.min(column + len);
                if rows.contains(&row) && !inside.is_empty() {
                    let source = y.source(row, tap_y) * y.input_stride + x.source(column, tap_x) * x.input_stride
                        - lane as isize * self.stride;
                    let bits = spaced >> (32 - spacing * inside.len());
                    let mask = bits << (spacing * (lane + inside.start - column));
                    if first.mask == 0 || first.source == source {
                        (first.source, first.mask) = (source, first.mask | mask);
                    } else {
                        self.others.push(Load { source, mask, ..first });
                    }
                }
                (lane, column) = (lane + len, column + len);
                if column == x.output {
                    (row, column) = (row + 1, 0);
                }
            }
            self.firsts.push(first);
        }
    }

    /// Fills those of a channel's vectors whose offsets from `to` are in `wanted`.
    ///
    /// # Safety
    /// Those vectors lie within a panel that no other thread uses.
    #[inline(always)]
    unsafe fn replay<V: Vector>(
        &self,
        plane: *const f32,
        to: *mut f32,
        wanted: Range<usize>,
        fetch: impl Fn(*const f32, u32) -> V,
    ) {
        for load in &self.firsts {
            if wanted.contains(&load.target) {
                // SAFETY: the wanted vectors are in the panel.
                unsafe { fetch(plane.wrapping_offset(load.source), load.mask).store(to.wrapping_add(load.target)) }
            }
        }
        for load in &self.others {
            if wanted.contains(&load.target) {
                let to = to.wrapping_add(load.target);
                // SAFETY: the wanted vectors are in the panel.
                unsafe { (V::load(to) + fetch(plane.wrapping_offset(load.source), load.mask)).store(to) }
            }
        }
    }
}

/// Writes the panel of the patch matrix that has these rows (`terms`) and columns (`pixels`).
///
/// # Safety
/// The image has these channels and the sizes in `axes`, and the panel has room for the padded rows.
pub(super) unsafe fn pack(
    isa: Isa,
    axes: &[Axis; 2],
    image: Matrix,
    terms: Range<usize>,
    pixels: Range<usize>,
    panel: Target,
) {
    let taps = axes[0].taps * axes[1].taps;
    let stride = axes[1].input_stride * axes[1].stride as isize;
    let mut loads = LoadList { stride, firsts: ArrayVec::new(), others: ArrayVec::new() };
    with_vector!(isa, V => for tap in 0..taps {
        loads.add_tap(axes, tap, &pixels, V::LANES, tap * panel.row_stride);
        let has_room = loads.firsts.remaining_capacity() >= V::TILE_VECTORS && loads.others.remaining_capacity() >= pixels.len();
        if has_room && tap + 1 < taps {
            continue;
        }
        for channel in terms.start / taps..terms.end.div_ceil(taps) {
            let (plane, first_row) = (image.row::<f32>(channel), channel * taps);
            let to = panel.at(first_row.wrapping_sub(terms.start), 0).start;
            let wanted = terms.start.saturating_sub(first_row) * panel.row_stride..(terms.end - first_row) * panel.row_stride;
            // SAFETY: a load's lanes are inside the image, and the wanted rows are the panel's.
            unsafe {
                match stride {
                    1 => loads.replay(plane, to, wanted, #[inline(always)] |from, mask| V::load_lanes(from, mask)),
                    2 => loads.replay(plane, to, wanted, #[inline(always)] |from, mask| {
                        V::load_lanes(from, mask).evens(V::load_lanes(from.wrapping_add(V::LANES), mask >> V::LANES))
                    }),
                    _ => loads.replay(plane, to, wanted, #[inline(always)] |from, mask| {
                        let mut lanes = [0.0; MAX_LANES];
                        for lane in (0..V::LANES).filter(|lane| mask >> lane & 1 == 1) {
                            lanes[lane] = *from.wrapping_offset(lane as isize * stride);
                        }
                        V::load(lanes.as_ptr())
                    }),
                }
            }
        }
        loads.firsts.clear();
        loads.others.clear();
    })
}

//! Convolution where a filter sees one channel, which has too little depth to repay packing.
//!
//! Some rows of the channel are copied with their padding, and with each row's columns sorted by their
//! remainder modulo the stride. Every tap then reads whole vectors, at a fixed offset from its outputs.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::Axis;
use crate::Result;
use crate::backend::cpu::tuned::engine::{Engine, Workload, even_size, part};
use crate::backend::cpu::tuned::matmul::{Operands, Product};
use crate::backend::cpu::tuned::matrix::{Format, Matrix, Target};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, each_vector, with_vector};

/// With more filters for each channel, the matmul's tile is faster.
const MAX_FILTERS: usize = 4;
const MAX_TAPS: usize = 256;
/// The floats that are staged at once, if a few rows fit: 16 KiB, half of L1.
const STAGED: usize = 4096;
/// Past this, the packed path is left to do it in bounded memory.
const MAX_STAGED: usize = 1 << 17;
/// The output rows that are summed together, to hide the adder's latency.
const ROWS: usize = 4;

/// The layout of the copy.
pub(super) struct Staging {
    axes: [Axis; 2],
    /// The floats in a row's columns of one remainder.
    phase_len: usize,
    /// The output rows that a copy serves.
    band: usize,
    /// Where each tap finds its input, for the band's first output.
    offsets: ArrayVec<usize, MAX_TAPS>,
}

impl Staging {
    /// `None` unless this path suits the convolution.
    pub fn new(product: &Product, axes @ [y, x]: [Axis; 2]) -> Option<Self> {
        if product.depth != y.taps * x.taps || product.depth > MAX_TAPS || product.rows > MAX_FILTERS {
            return None;
        }
        let phase_len =
            (x.output.next_multiple_of(MAX_LANES) + (x.taps - 1) * x.dilation / x.stride).next_multiple_of(MAX_LANES);
        let row_len = phase_len.checked_mul(x.stride)?;
        let band = even_size(y.output, STAGED / row_len.checked_mul(y.stride)?, ROWS);
        let mut staging = Self { axes, phase_len, band, offsets: ArrayVec::new() };
        if staging.height(band).checked_mul(row_len)? > MAX_STAGED {
            return None;
        }
        staging.offsets.extend((0..product.depth).map(|tap| {
            let (down, across) = (tap / x.taps * y.dilation, tap % x.taps * x.dilation);
            down * row_len + across % x.stride * phase_len + across / x.stride
        }));
        Some(staging)
    }

    /// The padded rows that this many output rows read.
    fn height(&self, outputs: usize) -> usize {
        let y = &self.axes[0];
        (outputs - 1) * y.stride + (y.taps - 1) * y.dilation + 1
    }

    /// # Safety
    /// As for [`super::convolve`].
    pub unsafe fn convolve(&self, engine: Engine, product: &Product) -> Result<()> {
        let [y, x] = self.axes;
        let (bands, row_len) = (y.output.div_ceil(self.band), self.phase_len * x.stride);
        let load = Workload {
            op: product.op,
            units: product.batches * bands,
            unit_cost: self.band * self.phase_len * (2 * product.rows * product.depth + MAX_LANES),
            scratch: self.height(self.band) * row_len,
        };
        let scratch_len = load.scratch;
        engine.spread(load, &|units, scratch| {
            let staged = Target::new(scratch, row_len);
            // SAFETY: the scratch is this long. No unit writes to the padding at the sides.
            unsafe { scratch.write_bytes(0, scratch_len) };
            for unit in units.flatten() {
                let operands = (product.operands)(unit / bands);
                let rows = part(unit % bands, self.band, y.output);
                // SAFETY: the band lies within the image and fits the scratch, and no other unit has its outputs.
                unsafe {
                    with_vector!(engine.isa, V => {
                        self.stage::<V>(operands.right.row(0), &rows, staged);
                        for filter in 0..product.rows {
                            self.filter::<V>(&operands, filter, &rows, staged);
                        }
                    });
                    let (corner, size) = ([0, rows.start * x.output], [product.rows, rows.len() * x.output]);
                    operands.epilogue.apply(engine.isa, operands.output, corner, size);
                }
            }
        })
    }

    #[inline(always)]
    unsafe fn stage<V: Vector>(&self, plane: *const f32, outputs: &Range<usize>, staged: Target) {
        let [y, x] = self.axes;
        let (phases, step) = (Axis { dilation: 1, ..x }, x.step * x.stride as isize);
        for phase in 0..x.stride {
            let inside = phases.inside(phase);
            let len = inside.end.min(self.phase_len).saturating_sub(inside.start);
            for row in 0..self.height(outputs.len()) {
                let source = y.source(outputs.start, 0) + row as isize;
                let is_padding = !(0..y.input as isize).contains(&source);
                let from = plane.wrapping_offset(source * y.step + phases.source(inside.start, phase) * x.step);
                let to = staged.at(row, phase * self.phase_len + inside.start).start;
                // SAFETY: only positions inside the image are read, and the phase has room for them.
                each_vector::<V>(
                    len,
                    #[inline(always)]
                    |at, count| unsafe {
                        let values = if is_padding {
                            V::splat(0.0)
                        } else {
                            load_pixels(from.wrapping_offset(at as isize * step), step, count)
                        };
                        values.store_first(to.wrapping_add(at), count);
                    },
                );
            }
        }
    }

    #[inline(always)]
    unsafe fn filter<V: Vector>(&self, operands: &Operands, filter: usize, outputs: &Range<usize>, staged: Target) {
        let [y, x] = self.axes;
        let (weights, weight_step) = (operands.left.row::<f32>(filter), operands.left.column_step);
        let staged = Target::new(staged.start, staged.row_step * y.stride);
        let output = Target::new(operands.output.at(filter, outputs.start * x.output).start, x.output);
        for first in (0..outputs.len()).step_by(ROWS) {
            for column in (0..x.output).step_by(V::LANES) {
                let mut sums = [V::splat(0.0); ROWS];
                // SAFETY: the band is whole groups of rows and its rows are whole vectors; only real outputs are stored.
                unsafe {
                    let mut weight = weights;
                    for &offset in &self.offsets {
                        let (factor, inputs) = (V::splat(*weight), staged.at(first, column.wrapping_add(offset)));
                        for (row, sum) in sums.iter_mut().enumerate() {
                            *sum = factor.mul_add(V::load(inputs.at(row, 0).start), *sum);
                        }
                        weight = weight.wrapping_offset(weight_step);
                    }
                    for (row, sum) in sums.iter().enumerate() {
                        if first + row < outputs.len() {
                            sum.store_first(output.at(first + row, column).start, V::LANES.min(x.output - column));
                        }
                    }
                }
            }
        }
    }
}

/// Up to a vector of elements that are `step` apart, with zeros after them.
#[inline(always)]
unsafe fn load_pixels<V: Vector>(first: *const f32, step: isize, count: usize) -> V {
    // SAFETY: the caller has these elements, and so those between them.
    unsafe {
        if step == 2 {
            let span = 2 * count - 1;
            let next = V::load_first(first.wrapping_add(V::LANES), span.saturating_sub(V::LANES));
            return V::load_first(first, span.min(V::LANES)).evens(next);
        }
        Matrix { start: first.cast(), format: Format::F32, row_step: 0, column_step: step }.load::<V, f32>(0, 0, count)
    }
}

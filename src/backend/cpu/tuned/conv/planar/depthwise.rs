//! Channels-first convolution where each filter reads one channel, and so has too few terms to repay packing.
//!
//! Some rows of the channel are copied with their padding, and with each row's columns sorted by their
//! remainder modulo the stride. Every tap then reads whole vectors, at a fixed offset from its outputs.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::Axis;
use crate::DType;
use crate::Result;
use crate::backend::cpu::tuned::engine::{Engine, Workload, even_size, part};
use crate::backend::cpu::tuned::matmul::{Operands, Product};
use crate::backend::cpu::tuned::matrix::{Matrix, Target};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, each_vector, with_vector};

/// With more filters for each channel, the matmul's tile is faster.
const MAX_FILTERS: usize = 4;
const MAX_TAPS: usize = 256;
/// The floats that are staged at once, if a few rows fit: 16 KiB, half of L1.
const STAGED: usize = 4096;
/// A convolution that would stage more floats than this is left to the GEMM, whose scratch memory is bounded.
const MAX_STAGED: usize = 1 << 17;
/// The output rows that are summed together, to hide the adder's latency.
const ROWS: usize = 4;

/// The layout of the staged copy. A *phase* is the columns of a row that have one remainder modulo the stride.
pub(super) struct Staging {
    axes: [Axis; 2],
    /// The floats in one phase of a row.
    phase_len: usize,
    /// The number of output rows that one copy serves.
    band: usize,
    /// Where each tap finds its input, for the band's first output.
    offsets: ArrayVec<usize, MAX_TAPS>,
}

impl Staging {
    /// `None` unless this path suits the convolution.
    pub fn new(product: &Product, axes @ [y, x]: [Axis; 2]) -> Option<Self> {
        if product.k != y.taps * x.taps || product.k > MAX_TAPS || product.m > MAX_FILTERS {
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
        staging.offsets.extend((0..product.k).map(|tap| {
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
    /// The conditions of [`super::convolve`] hold, and this staging was made for the product.
    pub unsafe fn convolve(&self, engine: Engine, product: &Product) -> Result<()> {
        let [y, x] = self.axes;
        let (bands, row_len) = (y.output.div_ceil(self.band), self.phase_len * x.stride);
        let load = Workload {
            op: product.op,
            units: product.batches * bands,
            unit_cost: self.band * self.phase_len * (2 * product.m * product.k + MAX_LANES),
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
                        for filter in 0..product.m {
                            self.filter::<V>(&operands, filter, &rows, staged);
                        }
                    });
                    let (corner, size) = ([0, rows.start * x.output], [product.m, rows.len() * x.output]);
                    operands.epilogue.apply(engine.isa, operands.output, corner, size);
                }
            }
        })
    }

    /// Copies the rows of a channel that these output rows read.
    ///
    /// # Safety
    /// `plane` has the axes' input sizes, and `staged` has room for a band.
    #[inline(always)]
    unsafe fn stage<V: Vector>(&self, plane: *const f32, outputs: &Range<usize>, staged: Target) {
        let [y, x] = self.axes;
        let (phases, stride) = (Axis { dilation: 1, ..x }, x.input_stride * x.stride as isize);
        for phase in 0..x.stride {
            let inside = phases.inside(phase);
            let len = inside.end.min(self.phase_len).saturating_sub(inside.start);
            for row in 0..self.height(outputs.len()) {
                let source = y.source(outputs.start, 0) + row as isize;
                let is_padding = !(0..y.input as isize).contains(&source);
                let from = plane
                    .wrapping_offset(source * y.input_stride + phases.source(inside.start, phase) * x.input_stride);
                let to = staged.at(row, phase * self.phase_len + inside.start).start;
                // SAFETY: only positions inside the image are read, and the phase has room for them.
                each_vector::<V>(
                    len,
                    #[inline(always)]
                    |at, count| unsafe {
                        let values = if is_padding {
                            V::splat(0.0)
                        } else {
                            load_pixels(from.wrapping_offset(at as isize * stride), stride, count)
                        };
                        values.store_first(to.wrapping_add(at), count);
                    },
                );
            }
        }
    }

    /// Computes these output rows of one filter from the staged copy.
    ///
    /// # Safety
    /// The rows have been staged, the operands have this filter, and no other thread has these rows of the output.
    #[inline(always)]
    unsafe fn filter<V: Vector>(&self, operands: &Operands, filter: usize, outputs: &Range<usize>, staged: Target) {
        let [y, x] = self.axes;
        let (weights, weight_stride) = (operands.left.row::<f32>(filter), operands.left.column_stride);
        let staged = Target::new(staged.start, staged.row_stride * y.stride);
        let output = Target::new(operands.output.target().at(filter, outputs.start * x.output).start, x.output);
        for first in (0..outputs.len()).step_by(ROWS) {
            for column in (0..x.output).step_by(V::LANES) {
                let mut sums = [V::splat(0.0); ROWS];
                // SAFETY: the band is whole groups of rows and its rows are whole vectors; only real outputs are
                // stored.
                unsafe {
                    let mut weight = weights;
                    for &offset in &self.offsets {
                        let (factor, inputs) = (V::splat(*weight), staged.at(first, column.wrapping_add(offset)));
                        for (row, sum) in sums.iter_mut().enumerate() {
                            *sum = factor.mul_add(V::load(inputs.at(row, 0).start), *sum);
                        }
                        weight = weight.wrapping_offset(weight_stride);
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

/// Loads up to a vector of elements that are `stride` apart, followed by zeros.
///
/// # Safety
/// The `count` elements lie within one buffer.
#[inline(always)]
unsafe fn load_pixels<V: Vector>(first: *const f32, stride: isize, count: usize) -> V {
    // SAFETY: the elements lie within one buffer, so those between them, which a stride of 2 also reads, do too.
    unsafe {
        if stride == 2 {
            let span = 2 * count - 1;
            let next = V::load_first(first.wrapping_add(V::LANES), span.saturating_sub(V::LANES));
            return V::load_first(first, span.min(V::LANES)).evens(next);
        }
        Matrix { start: first.cast(), dtype: DType::F32, row_stride: 0, column_stride: stride }
            .load::<V, f32>(0, 0, count)
    }
}

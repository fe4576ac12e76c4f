//! Resampling along one axis, for `resize`: each element of an output line is a weighted sum of a run of consecutive
//! input elements, its *taps*. The kernel has a line in each lane.

use std::convert::identity;

use super::{Batch, LineKernels, Lines};
use crate::backend::cpu::tuned::engine::parts;
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::backend::cpu::tuned::simd::{Vector, each_vector, with_vector};
use crate::{DType, Result};

/// The taps are summed in blocks of this many, since a serial sum's error grows with its length.
const RUN: usize = 32;
/// With more taps than this, the serial sum of the blocks would lose too much as well, so the shader takes the op.
pub(in crate::backend::cpu::tuned) const MAX_TAPS: usize = 64 * RUN;

impl Lines<'_> {
    /// # Safety
    /// The dtypes widen to F32. For each position of an output line, `runs` has a row of two U32, the start and the
    /// length of its run, and `weights` has a row of `taps` F32. Nothing else uses the output or writes the inputs
    /// meanwhile.
    pub unsafe fn resample(&self, runs: Matrix, weights: Matrix, taps: usize) -> Option<Result<()>> {
        let (isa, positions) = (self.engine.isa, self.output.layout.shape[self.axis]);
        let tables = &[runs, weights];
        // SAFETY: the caller guarantees the views and the tables, and `run_batches` gives an `across` kernel batches of
        // F32 whose columns are its lines.
        unsafe {
            let across = |batch| with_vector!(isa, V => across::<V>(batch, *tables, [positions, taps]));
            self.run_batches(LineKernels {
                dtype: DType::F32,
                along: None,
                across: Some(&across),
                cost: 16,
                scratch: 0,
            })
        }
    }
}

/// # Safety
/// The batch's input has `len` rows and its output `positions` rows, each of `lines` F32. The tables are as
/// [`Lines::resample`] requires.
#[inline(always)]
unsafe fn across<V: Vector>(batch: Batch, [runs, weights]: [Matrix; 2], [positions, taps]: [usize; 2]) {
    for position in 0..positions {
        // SAFETY: both tables have a row for `position`. Its run is clamped to the input's rows and to the `taps`
        // weights, so even a wrong table reads nothing outside them.
        unsafe {
            let [start, len] = (*runs.row::<u32>(position).cast::<[u32; 2]>()).map(|word| word as usize);
            let (len, output) =
                (len.min(taps).min(batch.len.saturating_sub(start)), batch.output.row_mut::<f32>(position));
            let (input, weights) = (batch.input.row::<f32>(start), weights.row::<f32>(position));
            let term = identity(
                #[inline(always)]
                move |sum: V, tap: usize, at: usize, count: usize| {
                    let from = input.offset((tap as isize).wrapping_mul(batch.input.row_stride)).add(at);
                    V::load_first(from, count).mul_add(V::splat(*weights.add(tap)), sum)
                },
            );
            let zero = V::splat(0.0);
            each_vector::<V>(
                batch.lines,
                #[inline(always)]
                move |at, count| {
                    let mut total = zero;
                    if len == 2 {
                        total = term(term(zero, 0, at, count), 1, at, count);
                    } else {
                        for run in parts(RUN, len) {
                            let mut sum = zero;
                            for tap in run {
                                sum = term(sum, tap, at, count);
                            }
                            total = total + sum;
                        }
                    }
                    total.store_first(output.add(at), count);
                },
            );
        }
    }
}

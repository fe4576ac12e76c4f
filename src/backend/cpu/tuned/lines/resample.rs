//! Resampling: each position of a line is a weighted sum of a run of the input's.

use std::convert::identity;

use super::{Batch, Lines, Sweeps};
use crate::backend::cpu::tuned::block::Grid;
use crate::backend::cpu::tuned::engine::parts;
use crate::backend::cpu::tuned::simd::{Vector, each_vector, with_vector};
use crate::{DType, Result};

/// The taps that are summed apart from the rest, since a serial sum's error grows with its length.
const RUN: usize = 32;
/// Past this many taps, the sums of those would drift too.
pub(in crate::backend::cpu::tuned) const MAX_TAPS: usize = 64 * RUN;

impl Lines<'_> {
    /// # Safety
    /// See [`Lines`]. The dtypes widen to F32. For each position of the output, `runs` has a row of two U32, its start
    /// and its length, and `weights` a row of `taps` F32.
    pub unsafe fn resample(&self, runs: Grid, weights: Grid, taps: usize) -> Option<Result<()>> {
        let (isa, positions) = (self.engine.isa, self.output.layout.shape[self.axis]);
        let tables = &[runs, weights];
        // SAFETY: `sweep` gives the kernel its kind of batch.
        unsafe {
            let across = |batch| with_vector!(isa, V => across::<V>(batch, *tables, [positions, taps]));
            self.sweep(Sweeps { dtype: DType::F32, along: None, across: Some(&across), cost: 16, scratch: 0 })
        }
    }
}

#[inline(always)]
unsafe fn across<V: Vector>(batch: Batch, [runs, weights]: [Grid; 2], [positions, taps]: [usize; 2]) {
    for position in 0..positions {
        // SAFETY: the tables have the position, and its run is held to the input and to the weights.
        unsafe {
            let [start, len] = (*runs.row::<u32>(position).cast::<[u32; 2]>()).map(|word| word as usize);
            let (len, output) = (len.min(taps).min(batch.len.saturating_sub(start)), batch.output.row::<f32>(position));
            let (input, weights) = (batch.input.row::<f32>(start), weights.row::<f32>(position));
            let term = identity(
                #[inline(always)]
                move |sum: V, tap: usize, at: usize, count: usize| {
                    let from = input.offset((tap as isize).wrapping_mul(batch.input.steps[0])).add(at);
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

//! `softmax` and `log_softmax`, in three passes: find the greatest element, sum the weights `e^(x - greatest)`, and
//! write the results.
//!
//! The first pass may miss a NaN. That does no harm, since the NaN reaches the sum and so the whole line anyway.

use std::convert::identity;
use std::marker::PhantomData;

use super::pipeline::{self, Results, RowPasses, Summaries, held_row};
use super::{Batch, LineKernels, Lines};
use crate::backend::cpu::tuned::engine::parts;
use crate::backend::cpu::tuned::lanes::{Lanes, Real, fold_rounds};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, each_vector, with_vector};
use crate::{DType, Result};

/// When lines lie side by side, the rows that a pass takes together.
const BAND: usize = 8;

impl Lines<'_> {
    /// # Safety
    /// The dtypes widen to F32. Nothing else uses the output or writes the input meanwhile.
    pub unsafe fn softmax(&self, log: bool) -> Option<Result<()>> {
        let isa = self.engine.isa;
        // SAFETY: the caller guarantees the views. `run_batches` gives `along` batches whose rows are lines, and
        // `across` batches whose columns are, with the three floats of scratch for each line.
        unsafe {
            self.run_batches(LineKernels {
                dtype: DType::F32,
                along: Some(&|batch| match log {
                    true => with_vector!(isa, V => pipeline::run::<V, _>(Rows::<V, true>(PhantomData), batch)),
                    false => with_vector!(isa, V => pipeline::run::<V, _>(Rows::<V, false>(PhantomData), batch)),
                }),
                across: Some(&|batch| with_vector!(isa, V => across::<V>(batch, log))),
                cost: 16,
                scratch: 3,
            })
        }
    }
}

/// Computes `count` results. `normaliser` is the logarithm of the weights' sum if `log`, and otherwise its reciprocal.
///
/// # Safety
/// `input`, if `log`, or else `weights` has `count` readable floats, from 1 to a vector of them.
#[inline(always)]
unsafe fn finish<V: Vector>(
    input: *const f32,
    weights: *const f32,
    count: usize,
    [greatest, normaliser]: [V; 2],
    log: bool,
) -> V {
    // SAFETY: each branch reads `count` floats from the pointer that the caller guarantees for it.
    unsafe { if log { V::read(input, count) - greatest - normaliser } else { V::read(weights, count) * normaliser } }
}

#[derive(Clone, Copy)]
struct Rows<V, const LOG: bool>(PhantomData<V>);

impl<V: Vector, const LOG: bool> RowPasses for Rows<V, LOG> {
    /// The greatest element, and the logarithm or the reciprocal of the sum.
    type Summary = [f32; 2];

    #[inline(always)]
    unsafe fn passes<const FIRST: bool, const SECOND: bool, const THIRD: bool>(
        self,
        batch: Batch,
        rows: [usize; 3],
        summaries: &mut Summaries<[f32; 2]>,
    ) {
        let (inputs, held) = (rows.map(|row| batch.input.row::<f32>(row)), rows.map(|row| held_row(batch, row)));
        let (greatest, [top, normaliser]) = (V::splat(summaries.of(rows[1])[0]), *summaries.of(rows[2]));
        let summary = [V::splat(top), V::splat(normaliser)];
        let results = Results::new(batch, rows[2]);
        let finished = identity(
            #[inline(always)]
            // SAFETY: `Results` calls this only for elements of the third row, whose input and held weights both have
            // `batch.len`.
            move |at: usize, count: usize| unsafe { finish(inputs[2].add(at), held[2].add(at), count, summary, LOG) },
        );
        let mut next_top = V::splat(f32::NEG_INFINITY);
        let [sum] = fold_rounds(
            batch.len,
            0.0,
            V::add,
            #[inline(always)]
            |start, groups, count| {
                let mut weights = [V::splat(0.0); 4];
                // SAFETY: `fold_rounds` keeps each of the `groups` vectors within `batch.len`, and a row is accessed
                // only if its pass is switched on.
                unsafe {
                    for (group, weight) in weights[..groups].iter_mut().enumerate() {
                        let at = start.wrapping_add(group * V::LANES);
                        if FIRST {
                            let value = V::read(inputs[0].add(at), count).padded(count, f64::NEG_INFINITY);
                            // Without the pin, the compiler would hold `value` in a register all through the
                            // exponentials.
                            next_top = next_top.at_least(value).pinned();
                        }
                        if FIRST && THIRD {
                            V::prefetch_ahead(inputs[0].add(at));
                            if batch.streaming.is_none() {
                                V::prefetch_ahead(held[1].add(at));
                            }
                        }
                        if SECOND {
                            *weight = V::read(inputs[1].add(at), count) - greatest;
                        }
                        if THIRD {
                            results.write(at, count, finished);
                        }
                    }
                    if SECOND {
                        V::weigh(&mut weights, groups);
                    }
                    for (group, weight) in weights[..if SECOND && !LOG { groups } else { 0 }].iter().enumerate() {
                        weight.write(held[1].add(start).add(group * V::LANES), count);
                    }
                }
                weights.map(
                    #[inline(always)]
                    |weight| [weight],
                )
            },
        );
        if THIRD {
            // SAFETY: the third pass is switched on, so the caller guarantees that its row is in the batch.
            unsafe { results.write_ends(finished) };
        }
        if FIRST {
            summaries.of(rows[0])[0] = next_top.folded(V::at_least).first_lane();
        }
        if SECOND {
            summaries.of(rows[1])[1] = if LOG { sum.first_lane().ln() } else { sum.first_lane().recip() };
        }
    }
}

/// The softmax of lines that lie side by side, with a line in each lane.
///
/// # Safety
/// The batch's matrices have `len` rows of `lines` F32, and its scratch has three floats for each line, padded to whole
/// vectors. Nothing else uses the output or the scratch.
#[inline(always)]
unsafe fn across<V: Vector>(batch: Batch, log: bool) {
    let Batch { input, output, lines, len, scratch, .. } = batch;
    let padded = lines.next_multiple_of(MAX_LANES);
    // SAFETY: the matrices are accessed at rows below `len`, and only for the `count` lines that exist. Whole vectors
    // are used only in the three padded rows of the scratch.
    unsafe {
        let (greatest, sums, excess) = (scratch, scratch.add(padded), scratch.add(2 * padded));
        std::slice::from_raw_parts_mut(greatest, padded).fill(f32::NEG_INFINITY);
        sums.write_bytes(0, 2 * padded);
        for rows in parts(BAND, len) {
            each_vector::<V>(
                lines,
                #[inline(always)]
                |at, count| {
                    let mut top = V::load(greatest.add(at));
                    for row in rows.clone() {
                        top = top.at_least(V::read(input.row::<f32>(row).add(at), count));
                    }
                    top.store(greatest.add(at));
                },
            );
        }
        for rows in parts(BAND, len) {
            each_vector::<V>(
                lines,
                #[inline(always)]
                |at, count| {
                    let (top, mut part) = (V::load(greatest.add(at)), V::splat(0.0));
                    for row in rows.clone() {
                        let weight = (V::read(input.row::<f32>(row).add(at), count) - top).weight();
                        weight.write(output.row_mut::<f32>(row).add(at), count);
                        part = part + weight;
                    }
                    // Kahan's summation: the error that rounding added to the total is subtracted from the next band's
                    // sum.
                    let (before, part) = (V::load(sums.add(at)), part - V::load(excess.add(at)));
                    let after = before + part;
                    after.store(sums.add(at));
                    (after - before - part).store(excess.add(at));
                },
            );
        }
        for at in (0..lines).step_by(V::LANES) {
            let sum = V::load(sums.add(at));
            (if log { sum.logarithm(lines - at) } else { V::splat(1.0) / sum }).store(sums.add(at));
        }
        for row in 0..len {
            let (input, output) = (input.row::<f32>(row), output.row_mut::<f32>(row));
            each_vector::<V>(
                lines,
                #[inline(always)]
                move |at, count| {
                    let summary = [V::load(greatest.add(at)), V::load(sums.add(at))];
                    finish(input.add(at), output.add(at), count, summary, log).write(output.add(at), count)
                },
            );
        }
    }
}

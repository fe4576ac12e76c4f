//! softmax and log_softmax, in three sweeps: for the greatest element, for the sum of the weights, and for the results.
//!
//! A NaN need not be the greatest: it spoils the sum, and so the whole line, anyway.

use std::marker::PhantomData;

use super::pipeline::{self, Results, Stages, Summaries, held_row, inlined};
use super::{Batch, Lines, Sweeps};
use crate::backend::cpu::tuned::engine::parts;
use crate::backend::cpu::tuned::lanes::{Lanes, Real, first_lane, fold_rounds, plus};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, each_vector, with_vector};
use crate::{DType, Result};

/// The rows of side-by-side lines that go through a sweep together.
const BAND: usize = 8;

impl Lines<'_> {
    /// # Safety
    /// See [`Lines`]. The dtypes widen to F32.
    pub unsafe fn softmax(&self, log: bool) -> Option<Result<()>> {
        let isa = self.engine.isa;
        // SAFETY: `sweep` gives each kernel its kind of batch.
        unsafe {
            self.sweep(Sweeps {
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

/// The results from their inputs or their weights, and the logarithm or the reciprocal of the sum.
#[inline(always)]
unsafe fn finish<V: Vector>(
    input: *const f32,
    weights: *const f32,
    count: usize,
    [greatest, last_step]: [V; 2],
    log: bool,
) -> V {
    // SAFETY: the caller has `count` elements of each.
    unsafe { if log { V::read(input, count) - greatest - last_step } else { V::read(weights, count) * last_step } }
}

#[derive(Clone, Copy)]
struct Rows<V, const LOG: bool>(PhantomData<V>);

impl<V: Vector, const LOG: bool> Stages for Rows<V, LOG> {
    /// The greatest element, and the logarithm or the reciprocal of the sum.
    type Summary = [f32; 2];

    #[inline(always)]
    unsafe fn sweep<const FIRST: bool, const SECOND: bool, const THIRD: bool>(
        self,
        batch: Batch,
        rows: [usize; 3],
        summaries: &mut Summaries<[f32; 2]>,
    ) {
        let (inputs, held) = (rows.map(|row| batch.input.row::<f32>(row)), rows.map(|row| held_row(batch, row)));
        let (greatest, [top, last_step]) = (V::splat(summaries.of(rows[1])[0]), *summaries.of(rows[2]));
        let summary = [V::splat(top), V::splat(last_step)];
        let results = Results::new(batch, rows[2]);
        let finished = inlined(
            #[inline(always)]
            // SAFETY: it is asked for elements of the third row.
            move |at, count| unsafe { finish(inputs[2].add(at), held[2].add(at), count, summary, LOG) },
        );
        let mut next_top = V::splat(f32::NEG_INFINITY);
        let [sum] = fold_rounds(
            batch.len,
            0.0,
            plus,
            #[inline(always)]
            |start, groups, count| {
                let mut weights = [V::splat(0.0); 4];
                // SAFETY: each sweep that is on stays within its row.
                unsafe {
                    for (group, weight) in weights[..groups].iter_mut().enumerate() {
                        let at = start.wrapping_add(group * V::LANES);
                        if FIRST {
                            let value = V::read(inputs[0].add(at), count).padded(count, f64::NEG_INFINITY);
                            // Pinned, or it would hold its register all through the exponentials.
                            next_top = next_top.at_least(value).pinned();
                        }
                        if FIRST && THIRD {
                            V::fetch_ahead(inputs[0].add(at));
                            if batch.streaming.is_none() {
                                V::fetch_ahead(held[1].add(at));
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
            // SAFETY: the third row is the batch's.
            unsafe { results.write_ends(finished) };
        }
        if FIRST {
            summaries.of(rows[0])[0] = first_lane(next_top.folded(V::at_least));
        }
        if SECOND {
            summaries.of(rows[1])[1] = if LOG { first_lane(sum).ln() } else { first_lane(sum).recip() };
        }
    }
}

#[inline(always)]
unsafe fn across<V: Vector>(batch: Batch, log: bool) {
    let Batch { input, output, lines, len, scratch, .. } = batch;
    let padded = lines.next_multiple_of(MAX_LANES);
    // SAFETY: each sweep stays within the batch, and the scratch has three padded rows.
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
                        weight.write(output.row::<f32>(row).add(at), count);
                        part = part + weight;
                    }
                    // Kahan's sum: what rounding added to the total comes off the next part.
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
            let (input, output) = (input.row::<f32>(row), output.row::<f32>(row));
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

//! Layer and RMS normalisation.
//!
//! As in the shader, the variance is summed around a first estimate of the mean, whose error the same sweep measures.

use std::marker::PhantomData;

use super::pipeline::{self, Results, Stages, Summaries, inlined};
use super::{Batch, Lines, Sweeps};
use crate::backend::cpu::tuned::block::Grid;
use crate::backend::cpu::tuned::lanes::{Lanes, first_lane, fold_line, plus};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};
use crate::{DType, Result};

#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Norm {
    /// Whether the mean is taken off.
    pub centred: bool,
    pub eps: f32,
    /// One row of adjacent F32 each.
    pub weight: Option<Grid>,
    /// Only if it is centred.
    pub bias: Option<Grid>,
}

impl Lines<'_> {
    /// # Safety
    /// See [`Lines`]. The dtypes widen to F32, and the weight and the bias are as long as a line.
    pub unsafe fn normalize(&self, norm: Norm) -> Option<Result<()>> {
        let isa = self.engine.isa;
        // SAFETY: `sweep` gives the kernel its kind of batch.
        unsafe {
            let along = |batch| match norm.centred {
                true => with_vector!(isa, V => pipeline::run::<V, _>(Rows::<V, true>(norm, PhantomData), batch)),
                false => with_vector!(isa, V => pipeline::run::<V, _>(Rows::<V, false>(norm, PhantomData), batch)),
            };
            self.sweep(Sweeps { dtype: DType::F32, along: Some(&along), across: None, cost: 12, scratch: 0 })
        }
    }
}

#[derive(Clone, Copy)]
struct Rows<V, const CENTRED: bool>(Norm, PhantomData<V>);

#[derive(Clone, Copy, Default)]
struct Summary {
    centre: f32,
    scale: f32,
    /// What is added after scaling, to make up for the centre's error.
    shift: f32,
}

impl<V: Vector, const CENTRED: bool> Stages for Rows<V, CENTRED> {
    type Summary = Summary;

    #[inline(always)]
    unsafe fn sweep<const FIRST: bool, const SECOND: bool, const THIRD: bool>(
        self,
        batch: Batch,
        rows: [usize; 3],
        summaries: &mut Summaries<Summary>,
    ) {
        let (inputs, output) = (rows.map(|row| batch.input.row::<f32>(row)), batch.output.row::<f32>(rows[2]));
        // A missing parameter is one vector, which every position is masked down to.
        let parameter = |row: Option<Grid>, missing: &'static [f32; MAX_LANES]| match row {
            Some(row) => (row.row::<f32>(0).cast_const(), usize::MAX),
            None => (missing.as_ptr(), 0),
        };
        let (weight, bias) = (parameter(self.0.weight, &[1.0; MAX_LANES]), parameter(self.0.bias, &[-0.0; MAX_LANES]));
        let (estimate, Summary { centre, scale, shift }) =
            (V::splat(summaries.of(rows[1]).centre), *summaries.of(rows[2]));
        let (centre, scale, shift) = (V::splat(centre), V::splat(scale), V::splat(shift));
        let results = &Results::new(batch, rows[2]);
        let normalized = inlined(
            #[inline(always)]
            // SAFETY: it is asked for elements of the third row, which is as long as the weight and the bias.
            move |at, count| unsafe {
                let (value, weight) = (V::read(inputs[2].add(at), count), V::read(weight.0.add(at & weight.1), count));
                match CENTRED {
                    true => {
                        (value - centre).mul_add(scale, shift).mul_add(weight, V::read(bias.0.add(at & bias.1), count))
                    }
                    false => value * scale * weight,
                }
            },
        );
        let [sum, distance, squares] = fold_line(
            batch.len,
            -0.0,
            plus,
            #[inline(always)]
            move |at, count| {
                let (mut first, mut second) = (V::splat(-0.0), V::splat(-0.0));
                // SAFETY: each sweep that is on stays within its row.
                unsafe {
                    if FIRST && CENTRED {
                        first = V::read(inputs[0].add(at), count);
                    }
                    if SECOND {
                        second = V::read(inputs[1].add(at), count);
                        second = if CENTRED { second - estimate } else { second };
                    }
                    if FIRST && THIRD {
                        V::fetch_ahead(inputs[usize::from(!CENTRED)].add(at));
                        if batch.streaming.is_none() {
                            V::fetch_ahead(output.add(at));
                        }
                    }
                    if THIRD {
                        results.write(at, count, normalized);
                    }
                }
                [first, second, second * second]
            },
        );
        if THIRD {
            // SAFETY: the third row is the batch's.
            unsafe { results.write_ends(normalized) };
        }
        let len = batch.len as i32 as f32;
        if FIRST && CENTRED {
            summaries.of(rows[0]).centre = first_lane(sum) / len;
        }
        if SECOND {
            let error = if CENTRED { first_lane(distance) / len } else { 0.0 };
            let (mean_square, summary) = (first_lane(squares) / len, summaries.of(rows[1]));
            // If the mean square has overflowed, the error's square may have too, and their difference would be NaN.
            let variance = if mean_square == f32::INFINITY { mean_square } else { mean_square - error * error };
            summary.scale = (if variance < 0.0 { 0.0 } else { variance } + self.0.eps).sqrt().recip();
            summary.shift = -error * summary.scale;
        }
    }
}

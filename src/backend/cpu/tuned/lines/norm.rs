//! Layer and RMS normalisation, in the three passes of `pipeline`.
//!
//! 1. Sum the row, for a first estimate of its mean. RMS normalisation skips this.
//! 2. Sum the distances from that estimate, and their squares. The first sum measures the estimate's error, which
//!    corrects both the mean and the variance, as in the shader.
//! 3. Write `(x - mean) / sqrt(variance + eps) * weight + bias`.

use std::convert::identity;
use std::marker::PhantomData;

use super::pipeline::{self, Results, RowPasses, Summaries};
use super::{Batch, LineKernels, Lines};
use crate::backend::cpu::tuned::lanes::{Lanes, fold_line};
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};
use crate::{DType, Result};

#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Norm {
    /// Whether the mean is subtracted, as in a layer norm.
    pub centred: bool,
    pub eps: f32,
    /// The weight, as one row of contiguous F32.
    pub weight: Option<Matrix>,
    /// The bias, in the same form. Only a centred norm has one.
    pub bias: Option<Matrix>,
}

impl Lines<'_> {
    /// # Safety
    /// The dtypes widen to F32, and the weight and the bias are as long as a line. Nothing else uses the output or
    /// writes the inputs meanwhile.
    pub unsafe fn normalize(&self, norm: Norm) -> Option<Result<()>> {
        let isa = self.engine.isa;
        // SAFETY: the caller guarantees the views. `run_batches` gives an `along` kernel batches of F32 whose rows are
        // its lines, as `pipeline::run` requires.
        unsafe {
            let along = |batch| match norm.centred {
                true => with_vector!(isa, V => pipeline::run::<V, _>(Rows::<V, true>(norm, PhantomData), batch)),
                false => with_vector!(isa, V => pipeline::run::<V, _>(Rows::<V, false>(norm, PhantomData), batch)),
            };
            self.run_batches(LineKernels { dtype: DType::F32, along: Some(&along), across: None, cost: 12, scratch: 0 })
        }
    }
}

#[derive(Clone, Copy)]
struct Rows<V, const CENTRED: bool>(Norm, PhantomData<V>);

#[derive(Clone, Copy, Default)]
struct Summary {
    centre: f32,
    scale: f32,
    /// What is added after scaling, to correct the error of `centre`.
    shift: f32,
}

impl<V: Vector, const CENTRED: bool> RowPasses for Rows<V, CENTRED> {
    type Summary = Summary;

    #[inline(always)]
    unsafe fn passes<const FIRST: bool, const SECOND: bool, const THIRD: bool>(
        self,
        batch: Batch,
        rows: [usize; 3],
        summaries: &mut Summaries<Summary>,
    ) {
        let (inputs, output) = (rows.map(|row| batch.input.row::<f32>(row)), batch.output.row::<f32>(rows[2]));
        // Each parameter comes with a mask for its index. A missing one is a single vector, with a mask of 0.
        let parameter = |row: Option<Matrix>, missing: &'static [f32; MAX_LANES]| match row {
            Some(row) => (row.row::<f32>(0), usize::MAX),
            None => (missing.as_ptr(), 0),
        };
        let (weight, bias) = (parameter(self.0.weight, &[1.0; MAX_LANES]), parameter(self.0.bias, &[-0.0; MAX_LANES]));
        let (estimate, Summary { centre, scale, shift }) =
            (V::splat(summaries.of(rows[1]).centre), *summaries.of(rows[2]));
        let (centre, scale, shift) = (V::splat(centre), V::splat(scale), V::splat(shift));
        let results = &Results::new(batch, rows[2]);
        let normalized = identity(
            #[inline(always)]
            // SAFETY: `Results` calls this only for elements of the third row, which is as long as the weight and the
            // bias. A missing parameter is read at index 0 of `MAX_LANES` floats.
            move |at: usize, count: usize| unsafe {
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
            V::add,
            #[inline(always)]
            move |at, count| {
                let (mut first, mut second) = (V::splat(-0.0), V::splat(-0.0));
                // SAFETY: `at + count` is at most `batch.len`, and a row is accessed only if its pass is switched on.
                unsafe {
                    if FIRST && CENTRED {
                        first = V::read(inputs[0].add(at), count);
                    }
                    if SECOND {
                        second = V::read(inputs[1].add(at), count);
                        second = if CENTRED { second - estimate } else { second };
                    }
                    if FIRST && THIRD {
                        V::prefetch_ahead(inputs[usize::from(!CENTRED)].add(at));
                        if batch.streaming.is_none() {
                            V::prefetch_ahead(output.add(at));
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
            // SAFETY: the third pass is switched on, so the caller guarantees that its row is in the batch.
            unsafe { results.write_ends(normalized) };
        }
        let len = batch.len as i32 as f32;
        if FIRST && CENTRED {
            summaries.of(rows[0]).centre = sum.first_lane() / len;
        }
        if SECOND {
            let error = if CENTRED { distance.first_lane() / len } else { 0.0 };
            let (mean_square, summary) = (squares.first_lane() / len, summaries.of(rows[1]));
            // If the mean square has overflowed, the error's square may have too, and their difference would be NaN.
            let variance = if mean_square == f32::INFINITY { mean_square } else { mean_square - error * error };
            summary.scale = (if variance < 0.0 { 0.0 } else { variance } + self.0.eps).sqrt().recip();
            summary.shift = -error * summary.scale;
        }
    }
}

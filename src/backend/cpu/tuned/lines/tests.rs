//! Tests softmax and the norms against their definitions, on inputs where rounding and special values matter.

use super::super::testing::{check_on_every_engine, noise};
use super::norm::Norm;
use super::*;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::threads::Threads;
use crate::layout::{Layout, Shape};

const LENGTHS: [usize; 8] = [1, 3, 15, 16, 17, 100, 1025, 20_000];

/// Plain rows, then rows far from 0, with infinities, and with NaN.
fn inputs(len: usize) -> Vec<f32> {
    let changes: [fn(usize, f32) -> f32; 7] = [
        |_, x| 8.0 * x,
        |_, x| x + 20_000.0,
        |_, x| x - 90_000.0,
        |at, x| if at % 37 == 2 { x } else { f32::NEG_INFINITY },
        |_, _| f32::NEG_INFINITY,
        |at, x| if at == 0 { f32::INFINITY } else { x },
        |at, x| if at == 2 { f32::NAN } else { x },
    ];
    let values = noise(changes.len() * len, 1).into_iter().enumerate();
    values.map(|(at, x)| changes[at / len](at % len, x)).collect()
}

type Op<'a> = &'a dyn Fn(&Lines) -> Option<Result<()>>;

/// Runs `op` along axis 1 of `input`, and gives the output in the same layout.
fn run(engine: Engine, op: Op, layout: &Layout, input: &[f32]) -> Vec<f32> {
    let mut results = vec![7.0; input.len()];
    let view = |start: *mut f32| View { dtype: DType::F32, layout, buffer: start.cast() };
    let (x, output) = (view(input.as_ptr().cast_mut()), view(results.as_mut_ptr()));
    op(&Lines { engine, op: "test", x, output, axis: 1 }).unwrap().unwrap();
    results
}

/// Checks an op on contiguous lines, and on lines that lie side by side.
fn check(len: usize, atol: f64, op: Op, reference: impl Fn(&[f64]) -> Vec<f64>) {
    let input = inputs(len);
    let wide: Vec<_> = input.iter().copied().map(f64::from).collect();
    let expected: Vec<_> = wide.chunks(len).flat_map(reference).map(|x| (x, atol + 2e-6 * x.abs())).collect();
    let count = input.len() / len;
    for layout in
        [Layout::dense(Shape::from_iter([count, len])), Layout::dense(Shape::from_iter([len, count])).select([1, 0])]
    {
        let place = |at: usize| at / len * layout.strides[0] as usize + at % len * layout.strides[1] as usize;
        let mut stored = input.clone();
        input.iter().enumerate().for_each(|(at, &value)| stored[place(at)] = value);
        check_on_every_engine(&layout, &expected, |engine| {
            let results = run(engine, op, &layout, &stored);
            (0..results.len()).map(|at| results[place(at)]).collect()
        });
    }
}

#[test]
fn softmax_matches_its_definition_at_the_edges_too() {
    for len in LENGTHS {
        for (log, atol) in [(false, 0.0), (true, 1e-6)] {
            let reference = |row: &[f64]| {
                let greatest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
                let log_sum = row.iter().map(|x| (x - greatest).exp()).sum::<f64>().ln();
                let logs = row.iter().map(|x| x - greatest - log_sum);
                logs.map(|x| if log { x } else { x.exp() }).collect()
            };
            // SAFETY: `check` passes F32 views of two local vectors with one shape.
            check(len, atol, &|lines| unsafe { lines.softmax(log) }, reference);
        }
    }
}

#[test]
fn norms_match_their_definitions_and_do_not_cancel() {
    for len in LENGTHS {
        for centred in [true, false] {
            let [weight, bias] = [2, 3].map(|seed| noise(len, seed));
            let row = |values: &[f32]| Matrix::row_major(values.as_ptr(), DType::F32, len);
            let norm = Norm { centred, eps: 1e-5, weight: Some(row(&weight)), bias: centred.then(|| row(&bias)) };
            let reference = |row: &[f64]| {
                let mean = if centred { row.iter().sum::<f64>() / len as f64 } else { 0.0 };
                let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / len as f64;
                let value = |at: usize| {
                    let bias = if centred { f64::from(bias[at]) } else { 0.0 };
                    (row[at] - mean) / (variance + 1e-5).sqrt() * f64::from(weight[at]) + bias
                };
                (0..len).map(value).collect()
            };
            // SAFETY: `check` passes F32 views of two local vectors, whose lines have `len` elements as the weight and
            // the bias do.
            check(len, 1e-6, &|lines| unsafe { lines.normalize(norm) }, reference);
        }
    }
}

#[test]
fn non_temporal_stores_give_the_same_bits_as_plain_ones() {
    let [weight, bias] = [2, 3].map(|seed| noise(1003, seed));
    let normalize = |lines: &Lines, centred: bool| {
        let row = |values: &[f32]| Matrix::row_major(values.as_ptr(), DType::F32, lines.x.layout.shape[1]);
        let norm = Norm { centred, eps: 1e-5, weight: Some(row(&weight)), bias: centred.then(|| row(&bias)) };
        // SAFETY: `apply` passes F32 views of two separate vectors, whose lines are no longer than the weight and the
        // bias.
        unsafe { lines.normalize(norm) }
    };
    // SAFETY: `apply` passes F32 views of two separate vectors with one shape.
    let softmax = |lines: &Lines, log| unsafe { lines.softmax(log) };
    let ops: [Op; 4] =
        [&|l| softmax(l, false), &|l| softmax(l, true), &|l| normalize(l, true), &|l| normalize(l, false)];
    // Repeating an odd number of rows puts each of them at every alignment, and in every slot of the held rows.
    for (len, op) in [131, 500, 1003].into_iter().flat_map(|len| ops.map(|op| (len, op))) {
        let few = noise(7 * len, 1);
        let many = few.repeat(CACHED_BYTES / (2 * size_of_val(&few[..])) + 1);
        for isa in Isa::available() {
            let apply = |input: &[f32]| {
                let layout = Layout::dense(Shape::from_iter([input.len() / len, len]));
                run(Engine { isa, threads: &Threads::Current }, op, &layout, input)
            };
            let expected = apply(&few);
            assert!(apply(&many).chunks(few.len()).all(|rows| rows == expected), "{isa:?}, lines of {len}");
        }
    }
}

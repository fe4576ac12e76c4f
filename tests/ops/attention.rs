//! Tests scaled dot-product attention, with masks and grouped queries, against a naive reference in f64.

use test_support::{Outcome, Suite, Target, is_full_run, tests, tests_on};
use wgtensor::{Attention, DType, ErrorKind, Tensor};

use crate::kit::*;

/// Batch, query heads, key heads, queries, keys, head size, value size.
#[rustfmt::skip]
const SIZES: [[usize; 7]; 24] = [
    [2, 3, 3, 5, 7, 6, 6], [1, 1, 1, 1, 1, 1, 1], [0, 2, 2, 3, 3, 4, 4], [1, 2, 2, 0, 3, 4, 4], [1, 2, 2, 3, 0, 4, 4],
    [1, 6, 2, 4, 4, 8, 8], [2, 4, 1, 3, 9, 5, 3], [1, 2, 2, 9, 4, 4, 12], [1, 2, 2, 15, 17, 16, 16],
    [1, 2, 1, 16, 16, 32, 32], [1, 1, 1, 17, 15, 33, 31], [1, 2, 2, 31, 33, 32, 32], [1, 1, 1, 32, 64, 64, 64],
    [1, 1, 1, 33, 63, 17, 65], [1, 1, 1, 65, 65, 64, 64], [1, 1, 1, 7, 31, 128, 128], [1, 1, 1, 3, 18, 257, 260],
    [1, 1, 1, 257, 255, 4, 4], [2, 9, 3, 1, 32, 64, 64], [1, 4, 2, 1, 257, 16, 16], [1, 2, 1, 1, 1025, 8, 8],
    [1, 1, 1, 2, 4097, 4, 4], [1, 1, 1, 20, 1024, 3, 3], [1, 1, 1, 1, 22_001, 1, 1],
];

pub fn register(suite: &mut Suite) {
    conform(suite, "attention", SIZES, attention);
    tests_on!(suite, Target::ALL;
        a_value_that_is_not_finite_spoils_only_the_queries_that_see_it,
        the_last_of_very_many_keys_counts,
        attention_neither_copies_grouped_keys_nor_stores_the_scores,
        heads_that_were_split_by_a_view_are_joined_by_a_view,
    );
    tests!(suite; heads_and_masks_that_do_not_fit_are_named);
}

fn attention(case: &mut Case, &[batch, heads, key_heads, queries, keys, size, value_size]: &[usize; 7]) -> Outcome {
    let k = case.input(&[batch, key_heads, keys, size], Values::FINITE)?;
    let q = case.input(&[batch, heads, queries, size], Values::FINITE)?;
    let v = case.input(&[batch, key_heads, keys, value_size], Values::FINITE)?;
    let mask = case.sometimes(|case| random_mask(case, &[batch, heads, queries, keys]))?;
    let (causal, scale) = case.note(|rng| (rng.one_in(2), rng.pick(&[None, None, Some(0.3), Some(-1.0), Some(20.0)])));
    let op = || {
        let mut options = Attention::default().causal(causal);
        if let Some(mask) = &mask {
            options = options.mask(&mask.tensor);
        }
        if let Some(scale) = scale {
            options = options.scale(scale);
        }
        q.tensor.attention(&k.tensor, &v.tensor, options)
    };
    case.check(op, || reference([&q, &k, &v], mask.as_deref(), causal, scale))
}

/// A random Bool or additive mask. Some hide nearly all keys, so that whole rows and whole tiles are masked.
fn random_mask(case: &mut Case, scores: &[usize]) -> Outcome<Input> {
    let widened = if case.dtype.size() == 2 { DType::F32 } else { case.dtype };
    let (shape, dtype) =
        (case.rng.broadcastable(scores), case.rng.pick(&[DType::Bool, DType::Bool, case.dtype, widened]));
    let hidden = case.note(|rng| rng.pick(&[0.2, 0.5, 0.97]));
    let mask = Array::from_fn(dtype, &shape, |_| {
        let attends = case.rng.between(0.0, 1.0) > hidden;
        let added = if attends { case.rng.between(-2.0, 2.0) } else { f64::NEG_INFINITY };
        if dtype == DType::Bool { attends.into() } else { dtype.fit(Num::Float(added)) }
    });
    case.place(mask)
}

/// Computes `softmax(q kᵀ * scale + mask) v`. A causal mask is aligned with the last key, and a query that sees no key
/// gives zeros.
pub fn reference([q, k, v]: [&Array; 3], mask: Option<&Array>, causal: bool, scale: Option<f64>) -> Expected {
    let (queries, keys, size, value_size) = (q.shape[2], k.shape[2], q.shape[3], v.shape[3]);
    let scale = scale.unwrap_or(1.0 / (size as f64).sqrt());
    let (mut values, rounds_terms) = (vec![], Contract::of("attention").rounds_terms);
    for_each_index(&q.shape[..3], &mut |row| {
        let (batch, head, query) = (row[0], row[1], row[2]);
        let shared = head / (q.shape[1] / k.shape[1]);
        // A score's rounding error grows with the size of its terms, and becomes a relative error in the weight. So the
        // tolerance is widened by the largest such size.
        let mut largest_terms = 0.0_f64;
        let score = |key: usize| {
            let term = |i| q.at(&[batch, head, query, i]).float() * k.at(&[batch, shared, key, i]).float();
            let dot = Sum::of((0..size).map(term));
            largest_terms = largest_terms.max(dot.magnitude * scale.abs());
            let added = match mask.map(|mask| mask.at(&[batch, head, query, key])) {
                _ if causal && key + queries > query + keys => f64::NEG_INFINITY,
                Some(Num::Int(0)) => f64::NEG_INFINITY,
                Some(Num::Float(added)) => added,
                _ => 0.0,
            };
            dot.total() * scale + added
        };
        let scores: Vec<f64> = (0..keys).map(score).collect();
        let top = scores.iter().copied().fold(f64::MIN, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score - top).exp()).collect();
        let total = Sum::of(weights.iter().copied()).total().max(f64::MIN_POSITIVE);
        values.extend((0..value_size).map(|i| {
            let seen = (0..keys).filter(|&key| scores[key] != f64::NEG_INFINITY);
            let sum = Sum::of(seen.map(|key| weights[key] / total * v.at(&[batch, shared, key, i]).float()));
            Want { rounds_terms, ..Want::scaled(sum.total(), sum.magnitude * (1.0 + largest_terms)) }
        }));
    });
    Array { dtype: q.dtype, shape: vec![q.shape[0], q.shape[1], queries, value_size], values }
}

/// A masked key has weight 0, and 0 times NaN or infinity must not reach the result. The sizes reach the kernel for few
/// queries, the tiled kernel, and the kernels that split the keys.
fn a_value_that_is_not_finite_spoils_only_the_queries_that_see_it(target: Target) -> Outcome {
    let (device, mut rng) = (target.open()?, Rng::seeded("hidden values"));
    let sizes = [[3, 300], [70, 70]].into_iter().chain(is_full_run().then_some([9, 20_000]));
    for ([queries, keys], mask) in
        sizes.flat_map(|size| [None, Some(DType::Bool), Some(DType::F32)].map(|mask| (size, mask)))
    {
        let shapes = [[1, 2, queries, 8], [1, 1, keys, 8], [1, 1, keys, 40]];
        let [q, k, mut v] = shapes.map(|shape| Values::FINITE.array(DType::F32, &shape, &mut rng));
        for (key, column, value) in [(keys - 1, 0, f64::NAN), (keys - 2, 5, f64::INFINITY), (40, 39, f64::NEG_INFINITY)]
        {
            v.values[key * 40 + column] = Num::Float(value);
        }
        // The first query sees no key, and each other query sees every second key.
        let mask = mask.map(|dtype| {
            Array::from_fn(dtype, &[queries, keys], |at| match (at[0] > 0 && (at[0] + at[1]) % 2 == 0, dtype) {
                (attends, DType::Bool) => attends.into(),
                (attends, _) => Num::Float(if attends { 0.5 } else { f64::NEG_INFINITY }),
            })
        });
        let placed = mask.as_ref().map(|mask| mask.upload(&device)).transpose()?;
        let options = placed.iter().fold(Attention::default().causal(mask.is_none()), Attention::mask);
        let result = q.upload(&device)?.attention(&k.upload(&device)?, &v.upload(&device)?, options)?;
        let expected = reference([&q, &k, &v], mask.as_ref(), mask.is_none(), None);
        let what = format!("{queries} queries, the mask {:?}", mask.map(|mask| mask.dtype));
        assert_within(&what, &result, &expected, Contract::of("attention").tolerance)?;
    }
    Ok(())
}

fn the_last_of_very_many_keys_counts(target: Target) -> Outcome {
    let (device, keys) = (target.open()?, 250_000);
    let mut values = vec![1.0_f32; keys];
    values[keys - 1] += keys as f32;
    let (q, k) = (ones(&[1; 4], &device)?, ones(&[1, 1, keys, 1], &device)?);
    let v = Tensor::from_vec(values, k.shape(), &device)?;
    assert_values(&q.attention(&k, &v, Attention::default())?, &[2.0], 1e-6)
}

fn attention_neither_copies_grouped_keys_nor_stores_the_scores(target: Target) -> Outcome {
    let device = target.open()?;
    let (queries, keys) = (64, 4096);
    let q = ones(&[1, 8, queries, 8], &device)?;
    let cache = ones(&[1, 1, 2 * keys, 8], &device)?;
    let used = cache.narrow(2, 0, keys)?;
    device.synchronize()?;
    let before = device.stats().peak_bytes;
    let result = q.attention(&used, &used, Attention::default().causal(true))?;
    device.synchronize()?;
    // The bound is the size of the keys if they were copied for each of the 8 heads. The scores would take 8 times as
    // much.
    assert!(device.stats().peak_bytes - before < (8 * keys * 8 * 4) as u64);
    assert_values(&result, &[1.0; 8 * 64 * 8], 1e-5)
}

fn heads_that_were_split_by_a_view_are_joined_by_a_view(target: Target) -> Outcome {
    let device = target.open()?;
    let x = Values::FINITE.array(DType::F32, &[2, 9, 3, 8], &mut Rng::seeded("joined heads")).upload(&device)?;
    let (heads, options) = (x.transpose(1, 2)?, Attention::default);
    let result = heads.attention(&heads, &heads, options())?;
    let before = device.stats().launches;
    let joined = result.transpose(1, 2)?.reshape([2, 9, 24])?.contiguous()?.eval()?;
    assert_eq!(device.stats().launches, before);
    let expected = heads.contiguous()?.attention(&heads, &heads, options())?.transpose(1, 2)?;
    assert_values(&joined, &Vec::from_iter(expected.to_vec::<f32>()?.into_iter().map(f64::from)), 1e-5)
}

fn heads_and_masks_that_do_not_fit_are_named() -> Outcome {
    let device = Target::Cpu.open()?;
    let of = |shape: &[usize]| ones(shape, &device);
    let (q, kv) = (of(&[1, 4, 3, 8])?, of(&[1, 2, 5, 8])?);
    let plain = |k: &Tensor, v: &Tensor| q.attention(k, v, Attention::default());
    for shape in [&[1, 3, 5, 8][..], &[1, 0, 5, 8], &[1, 2, 5, 7], &[2, 2, 5, 8], &[2, 5, 8]] {
        refuses(plain(&of(shape)?, &of(shape)?), ErrorKind::Shape, "attention", &[&format!("{shape:?}")]);
    }
    refuses(plain(&kv, &of(&[1, 2, 6, 8])?), ErrorKind::Shape, "attention", &["[1, 2, 6, 8]"]);
    refuses(plain(&kv, &kv.cast(DType::F64)?), ErrorKind::DType, "attention", &["F32", "F64"]);
    let masked = |mask: &Tensor| q.attention(&kv, &kv, Attention::default().mask(mask));
    refuses(masked(&of(&[3, 4])?), ErrorKind::Shape, "attention", &["[3, 4]"]);
    refuses(masked(&of(&[3, 5])?.cast(DType::I32)?), ErrorKind::DType, "attention", &["I32"]);
    Ok(())
}

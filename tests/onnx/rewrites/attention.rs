//! Attention, written out.

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::DType::{Bool, F16, F32};

use super::Checker;
use super::Launches::{Only, With, Without};
use super::net::{Array, Net, Value};
use crate::kit::TWO_DEVICES;

pub const LOWEST: f64 = f32::MIN as f64;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, TWO_DEVICES;
        each_spelling_of_attention_is_one_op,
        a_fully_masked_row_gives_what_the_graph_says,
        grouped_heads_are_not_copied,
    );
    tests!(suite; a_lookalike_of_attention_is_left_alone, layers_share_the_work_on_their_mask);
}

/// The queries, the transposed keys and the values, for 3 queries and 5 keys.
fn operands<'a>(net: &'a Net, batch: &[usize]) -> [Value<'a>; 3] {
    [[3, 4], [4, 5], [5, 4]].map(|matrix| net.input(&[batch, &matrix].concat()))
}

/// Attention whose logits `logits` computes from the queries and the transposed keys.
fn attend<'a>(net: &'a Net, logits: impl Fn(Value<'a>, Value<'a>) -> Value<'a>) -> Value<'a> {
    let [q, k, v] = operands(net, &[2, 2]);
    logits(q, k).softmax(-1).matmul(v)
}

pub fn guarded(weights: Value) -> Value {
    weights.op("IsNaN").select(weights.number(0.0), weights)
}

/// A mask that has `seen` up to a diagonal and `hidden` past it. The first query sees no key.
fn triangle(seen: f64, hidden: f64) -> Array {
    Array::from_shape_fn(&[3, 5][..], |at| if at[1] < 2 * at[0] { seen } else { hidden })
}

/// An input of the shape `stored`, expanded to `[2, 2, 3, 5, 4]` and then reshaped to `merged`.
fn repeated<'a>(net: &'a Net, stored: &[usize], merged: &[i64]) -> Value<'a> {
    let x = net.input(stored);
    let expanded = x.array().broadcast(&[2, 2, 3, 5, 4][..]).unwrap().to_owned();
    x.node("Expand", &[net.integers(&[2, 2, 3, 5, 4])], expanded, |node| node).reshape(merged)
}

fn grouped_heads_are_not_copied(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    let (grouped, interleaved, heads) = ([2, 2, 1, 5, 4], [2, 1, 3, 5, 4], [2, 6, 5, 4]);
    let copied = Only(&["copy", "copy", "attention"]);
    for (launches, k_shape, v_shape, merged) in [
        (Only(&["attention"]), grouped, grouped, heads),
        (Only(&["attention"]), grouped, grouped, [2, -1, 5, 4]),
        // These repeat the heads in another order, or merge other axes.
        (copied, interleaved, interleaved, heads),
        (copied, grouped, interleaved, heads),
        (copied, grouped, grouped, [1, 6, 10, 4]),
    ] {
        checker.check(launches, |net| {
            let (k, v) = (repeated(net, &k_shape, &merged), repeated(net, &v_shape, &merged));
            (net.input(&[2, 6, 3, 4]).matmul(k.transpose(&[0, 1, 3, 2])) * 0.5).softmax(-1).matmul(v)
        });
    }
    checker.finish()
}

fn each_spelling_of_attention_is_one_op(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    let one = Only(&["attention"]);
    checker.check(one, |net| attend(net, |q, k| q.matmul(k)));
    checker.check(one, |net| attend(net, |q, k| q.matmul(k) / 3.0));
    checker.check(one, |net| attend(net, |q, k| (q * 0.3).matmul(k)));
    checker.check(one, |net| attend(net, |q, k| q.matmul(0.3 * k)));
    checker.check(one, |net| attend(net, |q, k| (q * 0.6).matmul(k * 0.6) * 0.5));
    checker.check(one, |net| {
        let [q, k, v] = operands(net, &[6]);
        q.matmul(k).softmax(2).op("Dropout").matmul(v)
    });
    checker.check(one, |net| {
        let [_, k, v] = operands(net, &[1, 1]);
        net.input(&[2, 2, 3, 4]).matmul(k).softmax(-1).matmul(v)
    });
    // PyTorch's newer exporter. The keys are a view, which merging the batch with the heads would copy.
    checker.check(one, |net| {
        let ([q, _, v], k) = (operands(net, &[2, 2]), net.input(&[2, 5, 2, 4]).transpose(&[0, 2, 1, 3]));
        let k = k.reshape(&[-1, 5, 4]).transpose(&[0, 2, 1]).reshape(&[2, 2, 4, 5]);
        guarded(((q * 0.7).matmul(k * 0.7) + net.input(&[2, 1, 1, 5])).softmax(-1)).matmul(v)
    });
    checker.check(With("attention"), |net| attend(net, |q, k| net.input(&[2, 3, 5]) + q.matmul(k) + net.input(&[5])));
    checker.check(With("attention"), |net| attend(net, |q, k| (q * 0.3).output().matmul(k)));
    checker.check(one, |net| {
        attend(net, |q, k| net.input_of(triangle(1.0, 0.0), Bool).select(q.matmul(k), q.number(-3.0)))
    });
    checker.check(Only(&["mul", "attention"]), |net| attend(net, |q, k| (q * 3.0).matmul(k)));
    checker.dtype = F16;
    checker.check(one, |net| {
        let [q, k, v] = operands(net, &[2, 2]);
        (q.matmul(k) * 0.25).cast(F32).softmax(-1).cast(F16).matmul(v)
    });
    checker.finish()
}

/// A row that is masked with `-inf` gives NaN, or zeros under the guard. One that is masked with a finite number gives
/// the mean of the values.
fn a_fully_masked_row_gives_what_the_graph_says(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    let guards: [fn(Value) -> Value; 2] = [|weights| weights, guarded];
    for (guard, hidden) in guards.into_iter().flat_map(|guard| [(guard, f64::NEG_INFINITY), (guard, LOWEST)]) {
        let mut check = |mask: for<'a> fn(&'a Net, Value<'a>, f64) -> Value<'a>| {
            checker.check(With("attention"), |net| {
                let [q, k, v] = operands(net, &[2, 2]);
                guard(mask(net, q.matmul(k), hidden).softmax(-1)).matmul(v)
            });
        };
        check(|net, scores, hidden| scores + net.input_of(triangle(0.0, hidden), F32));
        check(|net, scores, hidden| net.input_of(triangle(1.0, 0.0), Bool).select(scores, scores.number(hidden)));
        check(|net, scores, hidden| net.input_of(triangle(0.0, 1.0), Bool).select(scores.number(hidden), scores));
        check(|net, scores, hidden| {
            let biased = scores + net.input(&[5]);
            net.input_of(triangle(1.0, 0.0), Bool).select(biased, scores.number(hidden)) + net.input(&[3, 5])
        });
    }
    checker.check(With("attention"), |net| {
        attend(net, |q, k| net.input_of(triangle(1.0, 0.0), Bool).select(q.matmul(k) * 30.0, q.number(-1e9)))
    });
    checker.finish()
}

fn layers_share_the_work_on_their_mask() -> Outcome {
    let mut checker = Checker::on(Target::Cpu)?;
    checker.check(Only(&["add", "attention", "attention"]), |net| {
        let ([q, k, v], bias, mask) = (operands(net, &[2, 2]), net.input(&[3, 5]), net.input(&[5]));
        (0..2).fold(q, |q, _| (q.matmul(k) + bias + mask).softmax(-1).matmul(v))
    });
    checker.finish()
}

fn a_lookalike_of_attention_is_left_alone() -> Outcome {
    let mut checker = Checker::on(Target::Cpu)?;
    let plain = Without("attention");
    checker.check(plain, |net| attend(net, |q, k| q.matmul(k).output()));
    checker.check(plain, |net| attend(net, |q, k| q.matmul(k) * net.input(&[5])));
    checker.check(plain, |net| attend(net, |q, k| q.matmul(k) + net.input(&[3, 1, 1, 1, 5])));
    checker.check(plain, |net| {
        attend(net, |q, k| {
            let scores = q.matmul(k);
            scores + scores
        })
    });
    let weighings: [fn(Value) -> Value; 3] = [
        |scores| scores.softmax(2),
        |scores| scores.softmax(-1).output(),
        |scores| {
            let weights = scores.softmax(-1);
            weights.op("IsNaN").select(weights.number(1.0), weights)
        },
    ];
    for weigh in weighings {
        checker.check(plain, |net| {
            let [q, k, v] = operands(net, &[2, 2]);
            weigh(q.matmul(k)).matmul(v)
        });
    }
    // Queries, and then values, that are broadcast.
    for (q_batch, v_batch) in [([1, 1], [2, 2]), ([2, 2], [2, 1])] {
        checker.check(plain, |net| {
            let ([q, ..], [_, k, _], [.., v]) =
                (operands(net, &q_batch), operands(net, &[2, 2]), operands(net, &v_batch));
            q.matmul(k).softmax(-1).matmul(v)
        });
    }
    // These reshapes around a transpose do more than swap the last two axes.
    checker.check(plain, |net| net.input(&[2, 3, 4]).reshape(&[-1, 4, 3]).transpose(&[0, 2, 1]).reshape(&[2, 4, 3]));
    checker.check(plain, |net| net.input(&[2, 3, 4]).reshape(&[-1, 3, 4]).transpose(&[0, 2, 1]).reshape(&[2, 3, 4]));
    checker.finish()
}

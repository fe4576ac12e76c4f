//! Fused attention gives what the graph says for scores that are NaN, infinite or huge.

use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::DType::{Bool, F32};

use super::Checker;
use super::Launches::{Only, With};
use super::attention::{LOWEST, guarded};
use super::net::{Array, Net, Value, array};

const NAN: f64 = f64::NAN;
const INFINITY: f64 = f64::INFINITY;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL;
        a_where_replaces_a_score_whatever_it_is,
        an_undefined_softmax_gives_nan_or_under_a_guard_zeros,
        scales_before_the_product_keep_it_from_overflowing,
        every_kernel_follows_the_graph_for_extreme_scores,
    );
}

/// Checks the attention of one query to two keys, whose values are 5 and 7. `weigh` computes the weights from the query
/// and the keys.
#[track_caller]
fn check_two_keys(
    checker: &mut Checker,
    (q, keys): (f64, [f64; 2]),
    expected: f64,
    weigh: impl for<'a> Fn(&'a Net, Value<'a>, Value<'a>) -> Value<'a>,
) {
    checker.check(Only(&["attention"]), |net| {
        let input = |numbers: &[f64], shape: [usize; 2]| net.input_of(array(numbers, &shape), F32);
        let y = weigh(net, input(&[q], [1, 1]), input(&keys, [1, 2])).matmul(input(&[5.0, 7.0], [2, 1]));
        y.node("Identity", &[], array(&[expected], &[1, 1]), |node| node)
    });
}

fn a_where_replaces_a_score_whatever_it_is(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    let cases = [(2.0, [1.0, 1e31], 5.0), (2.0, [1.0, NAN], 5.0), (2.0, [1.0, 3e38], 5.0), (1.0, [-2e9, 0.0], 7.0)];
    for (q, keys, expected) in cases {
        check_two_keys(&mut checker, (q, keys), expected, |net, q, k| {
            net.input_of(array(&[1.0, 0.0], &[1, 2]), Bool).select(q.matmul(k), q.number(-1e9)).softmax(-1)
        });
    }
    checker.finish()
}

fn an_undefined_softmax_gives_nan_or_under_a_guard_zeros(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    for keys in [[1.0, NAN], [INFINITY, 1.0], [-INFINITY; 2]] {
        check_two_keys(&mut checker, (1.0, keys), NAN, |_, q, k| q.matmul(k).softmax(-1));
        check_two_keys(&mut checker, (1.0, keys), 0.0, |_, q, k| guarded(q.matmul(k).softmax(-1)));
    }
    checker.finish()
}

fn scales_before_the_product_keep_it_from_overflowing(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    check_two_keys(&mut checker, (2.0, [1.0, 3e38]), 5.0, |net, q, k| {
        ((q * 0.5).matmul(k * 0.5) + net.input_of(array(&[0.0, LOWEST], &[2]), F32)).softmax(-1)
    });
    checker.finish()
}

/// The sizes reach the kernels for many queries and for few, with keys that come in several blocks or are split among
/// workgroups. The reference is the graph in f64.
fn every_kernel_follows_the_graph_for_extreme_scores(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    let guards: [fn(Value) -> Value; 2] = [|weights| weights, guarded];
    for ([queries, keys], guard) in [[2, 300], [50, 140]].into_iter().flat_map(|size| guards.map(|guard| (size, guard)))
    {
        checker.check(With("attention"), |net| {
            // The `Where` hides three extreme keys from every head. The added mask has another fault for each head.
            let (mut k, mut v) = (net.noise(&[6, 4, keys]), net.noise(&[6, keys, 4]));
            let extremes = [(1, NAN), (70, INFINITY), (keys - 2, 3e38)];
            (0..6).for_each(|head| extremes.iter().for_each(|&(key, number)| k[[head, 0, key]] = number));
            let is_kept = |key: usize| extremes.iter().all(|&(hidden, _)| hidden != key);
            let keep = Array::from_shape_fn(&[keys][..], |at| f64::from(is_kept(at[0])));
            let added = Array::from_shape_fn(&[6, queries, keys][..], |at| match (at[0], at[1] % 2, at[2]) {
                (1, 0, _) | (2, _, ..135) => -INFINITY,
                (3, 0, 0) | (4, 1, 137) => NAN,
                (5, 0, 66) => INFINITY,
                _ => (at[2] % 3) as f64,
            });
            // A weight of 0 does not hide a value that is not finite.
            (v[[1, 5, 0]], v[[2, 5, 1]], v[[3, 130, 2]], v[[4, 3, 3]]) = (NAN, NAN, NAN, NAN);

            let scores = (net.input(&[6, queries, 4]) * 0.5).matmul(net.input_of(k, F32)) * 0.7;
            let scores = net.input_of(keep, Bool).select(scores, scores.number(-2.0)) + net.input_of(added, F32);
            guard(scores.softmax(-1)).matmul(net.input_of(v, F32))
        });
    }
    checker.finish()
}

//! F16 graphs whose intermediates pass 65504 and whose results do not. ONNX Runtime's CPU provider computes them in
//! F32 and gives numbers, so we must too. The reference is the graph in f64.

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::DType::{Bool, F16, F32};
use wgtensor::ndarray::Axis;

use super::Checker;
use super::Launches::{Declined, Only, With, Without};
use super::net::{Array, Net, Value, array};

const F16_MIN: f64 = -65504.0;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL;
        two_f16_masks_that_hide_every_key_do_not_sum_to_infinity,
        an_f16_norm_that_no_pattern_matches_does_not_overflow,
        f16_scores_that_no_pattern_matches_do_not_overflow,
        both_operands_of_a_node_see_a_widened_value_unrounded,
    );
    tests!(suite; f16_nodes_that_are_not_at_risk_get_no_casts);
}

fn checker_in_f16(target: Target) -> Outcome<Checker> {
    Ok(Checker { dtype: F16, ..Checker::on(target)? })
}

fn input<'a>(net: &'a Net, numbers: &[f64], shape: &[usize]) -> Value<'a> {
    net.input_of(array(numbers, shape), F16)
}

/// A reduction over the last axis, which gives `finish` of the sum of `term` of each element.
fn reduce<'a>(x: Value<'a>, op_type: &str, term: fn(f64) -> f64, finish: fn(f64) -> f64) -> Value<'a> {
    let last = Axis(x.array().ndim() - 1);
    let result = x.array().mapv(term).sum_axis(last).insert_axis(last).mapv(finish);
    x.node(op_type, &[], result, |node| node.ints("axes", &[-1]))
}

fn sum(x: Value) -> Value {
    reduce(x, "ReduceSum", |x| x, |sum| sum)
}

fn two_f16_masks_that_hide_every_key_do_not_sum_to_infinity(target: Target) -> Outcome {
    type Masking = for<'a> fn(&'a Net, Value<'a>, [Value<'a>; 2]) -> Value<'a>;
    let maskings: [Masking; 3] = [
        |_, scores, [first, second]| scores + first + second,
        |_, scores, [first, second]| scores + (first + second),
        |net, scores, [_, second]| {
            net.input_of(array(&[0.0, 0.0, 1.0, 0.0], &[2, 2]), Bool).select(scores, scores.number(F16_MIN)) + second
        },
    ];
    let mut checker = checker_in_f16(target)?;
    // Keys of another rank make the fused node decline.
    for (launches, keys_shape) in [(With("attention"), &[2, 2][..]), (Declined("one rank"), &[1, 2, 2])] {
        for masking in maskings {
            checker.check(launches, |net| {
                // The scores are whole numbers, which F32 still holds exactly beside -131008.
                let (q, k) =
                    (input(net, &[1.0, 0.0, 2.0, 1.0], &[2, 2]), input(net, &[1.0, 2.0, 0.0, 1.0], keys_shape));
                let masks = [0; 2].map(|_| input(net, &[F16_MIN, F16_MIN, 0.0, F16_MIN], &[2, 2]));
                masking(net, q.matmul(k), masks).softmax(-1).matmul(net.input(&[2, 3]))
            });
        }
    }
    // The masks' sum is in F32, and the queries, keys and values are not copied to match it.
    checker.check(Only(&["fused", "attention"]), |net| {
        let [q, k, v, first, second] = [0; 5].map(|_| net.input(&[2, 2]));
        (q.matmul(k) + first + second).softmax(-1).matmul(v)
    });
    checker.finish()
}

fn an_f16_norm_that_no_pattern_matches_does_not_overflow(target: Target) -> Outcome {
    let norms: [fn(Value) -> Value; 10] = [
        |x| x / (sum(x * x) + 1e-6).op("Sqrt"),
        |x| x / (sum(x.pow(2.0)) / 4.0).op("Sqrt"),
        |x| x / (x.pow(2.0).mean(&[-1]).op("Sqrt") + 0.01),
        |x| x / reduce(x, "ReduceSumSquare", |x| x * x, |sum| sum).op("Sqrt"),
        |x| x / reduce(x, "ReduceL2", |x| x * x, f64::sqrt),
        |x| x / reduce(x, "ReduceL1", f64::abs, |sum| sum),
        // The variance as the mean of the squares less the square of the mean.
        |x| {
            let mean = x.mean(&[-1]);
            (x - mean) / ((x * x).mean(&[-1]) - mean * mean).op("Sqrt")
        },
        // A standard deviation whose two factors are separate nodes.
        |x| ((x - x.mean(&[-1])) * (x - x.mean(&[-1]))).mean(&[-1]).op("Sqrt"),
        |x| (x * x).reshape(&[2, 2, 2]).mean(&[-1]).op("Sqrt"),
        |x| sum(x * x).cast(F32),
    ];
    let mut checker = checker_in_f16(target)?;
    checker.opset = 11;
    for norm in norms {
        // The squares of the first row overflow. The second row's L1 and L2 norms do too.
        let rows = [600.0, -800.0, 300.0, 100.0, 60_000.0, -40_000.0, 20_000.0, 8.0];
        checker.check(Without("rms_norm"), |net| norm(input(net, &rows, &[2, 4])));
    }
    checker.finish()
}

fn f16_scores_that_no_pattern_matches_do_not_overflow(target: Target) -> Outcome {
    let weighings: [for<'a> fn(&'a Net, Value<'a>) -> Value<'a>; 5] = [
        // The weights are an output of the model.
        |_, scores| (scores / 4096.0).softmax(-1).output(),
        |net, scores| (scores + net.input(&[2, 2])).softmax(-1).output(),
        // The scale is not a constant.
        |net, scores| (scores / input(net, &[8192.0], &[1])).softmax(-1),
        |_, scores| scores.reshape(&[1, 2, 2]).softmax(-1),
        |_, scores| (scores.cast(F32) / 4096.0).softmax(-1).output().cast(F16),
    ];
    let mut checker = checker_in_f16(target)?;
    for weigh in weighings {
        checker.check(Without("attention"), |net| {
            let (q, k) = (input(net, &[300.0, 2.0, 4.0, 6.0], &[2, 2]), input(net, &[300.0, 290.0, 1.0, 2.0], &[2, 2]));
            weigh(net, q.matmul(k)).matmul(net.input(&[2, 3]))
        });
    }
    checker.finish()
}

fn both_operands_of_a_node_see_a_widened_value_unrounded(target: Target) -> Outcome {
    fn unary<'a>(x: Value<'a>, op_type: &str, result: Array) -> Value<'a> {
        x.node(op_type, &[], result, |node| node)
    }
    let graphs: [fn(Value) -> Value; 4] = [
        |x| {
            let total = sum(x * x);
            total / total.node("Sum", &[total], total.array() * 2.0, |node| node)
        },
        |x| (x * x) / unary(sum(x * x), "Flatten", sum(x * x).array()),
        |x| (x * x) / sum(x * x).op("Relu"),
        // The first row's sum is 1500.375, which F16 would round to 1500.
        |x| sum(x) - unary(sum(x), "Floor", sum(x).array().floor()),
    ];
    let mut checker = checker_in_f16(target)?;
    checker.opset = 11;
    for graph in graphs {
        checker.check(Without("rms_norm"), |net| graph(input(net, &[1500.0, 0.375, 300.0, 2.0], &[2, 2])));
    }
    checker.finish()
}

fn f16_nodes_that_are_not_at_risk_get_no_casts() -> Outcome {
    let mut checker = checker_in_f16(Target::Cpu)?;
    checker.check(Only(&["matmul", "softmax"]), |net| net.input(&[3, 4]).matmul(net.weight(&[4, 5])).softmax(-1));
    checker.check(Only(&["mul", "matmul"]), |net| net.input(&[3, 4]).pow(2.0).matmul(net.weight(&[4, 5])));
    checker.check(Only(&["attention"]), |net| {
        let [q, k, v, mask] = [0; 4].map(|_| net.input(&[4, 4]));
        (q.matmul(k) + mask).softmax(-1).matmul(v)
    });
    checker.finish()
}

//! Layer norm and RMS norm, written out.

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::DType::{F16, F32};
use wgtensor::half::f16;

use super::Checker;
use super::Launches::{Only, With, Without};
use super::net::{Array, Value, array};
use crate::kit::TWO_DEVICES;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, TWO_DEVICES; each_spelling_of_a_norm_is_one_op);
    tests_on!(suite, Target::ALL; an_f16_norm_written_out_does_not_overflow, a_variance_that_overflows_gives_zeros_as_written);
    tests!(suite; a_lookalike_of_a_norm_is_left_alone);
}

fn over_rms<'a>(x: Value<'a>, axes: &[i64]) -> Value<'a> {
    x / (x.pow(2.0).mean(axes) + 0.01).op("Sqrt")
}

fn standardized<'a>(x: Value<'a>, axes: &[i64]) -> Value<'a> {
    over_rms(x - x.mean(axes), axes)
}

fn each_spelling_of_a_norm_is_one_op(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    let (layer, rms) = (Only(&["layer_norm"]), Only(&["rms_norm"]));
    for opset in [11, 18] {
        checker.opset = opset;
        checker.check(layer, |net| standardized(net.input(&[2, 3, 8]), &[-1]) * net.weight(&[8]) + net.weight(&[8]));
        checker.check(layer, |net| net.weight(&[8]) * standardized(net.input(&[2, 3, 8]), &[2]));
        checker.check(layer, |net| standardized(net.input(&[2, 3, 8]), &[-1, -2]) * net.weight(&[3, 8]));
        checker.check(With("layer_norm"), |net| standardized(net.input(&[3, 8]), &[-1]));
    }
    checker.check(layer, |net| {
        let x = net.input(&[3, 8]);
        let mean = x.mean(&[-1]);
        let (first, second) = (x - mean, x - mean);
        first / ((second * second).mean(&[-1]) + 0.01).op("Sqrt") * net.replaced_weight(net.noise(&[8]))
    });
    checker.check(rms, |net| over_rms(net.input(&[3, 8]), &[-1]) * net.weight(&[8]));
    let inverse_roots: [fn(Value) -> Value; 3] =
        [|spread| spread.op("Sqrt").op("Reciprocal"), |spread| 1.0 / spread.op("Sqrt"), |spread| spread.pow(-0.5)];
    for inverse_root in inverse_roots {
        checker.check(rms, |net| {
            let x = net.input(&[3, 8]);
            net.weight(&[8]) * (x * inverse_root(x.pow(2.0).mean(&[-1]) + 0.01))
        });
    }
    checker.dtype = F16;
    checker.check(rms, |net| net.weight(&[8]) * over_rms(net.input(&[3, 8]).cast(F32), &[-1]).cast(F16));
    checker.check(layer, |net| {
        standardized(net.input(&[3, 8]).cast(F32), &[-1]).cast(F16) * net.weight(&[8]) + net.weight(&[8])
    });
    checker.finish()
}

fn an_f16_norm_written_out_does_not_overflow(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    checker.dtype = F16;
    assert!(f16::from_f32(800.0 * 800.0).is_infinite());
    let squares: [fn(Value) -> Value; 2] = [|x| x.pow(2.0), |x| x * x];
    for (square, weight_shape) in squares.into_iter().zip([&[2][..], &[]]) {
        checker.check(Only(&["rms_norm"]), |net| {
            let x = net.input_of(array(&[800.0, -800.0], &[2]), F16);
            x / (square(x).mean(&[-1]) + 1e-6).op("Sqrt") * net.constant(Array::from_elem(weight_shape, 2.0), F16)
        });
    }
    checker.check(With("rms_norm"), |net| {
        let x = net.input_of(array(&[800.0, -800.0], &[2]), F16);
        x / (x * x).mean(&[-1]).op("Sqrt")
    });
    checker.check(Without("rms_norm"), |net| {
        let x = net.input_of(array(&[600.0, -800.0], &[2]), F16);
        let sum = (x * x).node("ReduceSum", &[net.integers(&[-1])], array(&[1e6], &[1]), |node| node);
        x / (sum + 1e-6).op("Sqrt")
    });
    checker.finish()
}

/// As written, the nodes divide finite numbers by an infinite variance. Most of these means are not exact in F32, and
/// the square of that rounding error overflows too.
fn a_variance_that_overflows_gives_zeros_as_written(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    for len in [3, 396] {
        checker.check(With("layer_norm"), |net| {
            let rows =
                Array::from_shape_fn(&[8, len][..], |at| if at[1] == 0 { 1e31 * (at[0] + 1) as f64 } else { 1.0 });
            standardized(net.input_of(rows, F32), &[-1]).node("Identity", &[], Array::zeros(&[8, len][..]), |node| node)
        });
    }
    checker.finish()
}

fn a_lookalike_of_a_norm_is_left_alone() -> Outcome {
    let mut checker = Checker::on(Target::Cpu)?;
    checker.check(Without("layer_norm"), |net| standardized(net.input(&[2, 8, 8]), &[1]) * net.weight(&[8]));
    checker.check(Without("rms_norm"), |net| over_rms(net.input(&[8, 8]), &[-2]));
    checker.check(Without("rms_norm"), |net| over_rms(net.input(&[3, 1]), &[-1]) * net.weight(&[8]));
    checker.check(Without("layer_norm"), |net| {
        let x = net.input(&[8, 8]);
        over_rms(x - x.mean(&[0]), &[-1])
    });
    checker.check(Without("layer_norm"), |net| over_rms(net.input(&[3, 8]) - net.input(&[3, 8]).mean(&[-1]), &[-1]));
    checker.check(Without("rms_norm"), |net| {
        let x = net.input(&[3, 8]);
        x / (x.pow(4.0).mean(&[-1]) + 0.01).op("Sqrt")
    });
    checker.check(Without("rms_norm"), |net| {
        let x = net.input(&[3, 8]);
        x / (x.pow(2.0).mean(&[-1]).op("Sqrt") + 0.01)
    });
    checker.check(Without("rms_norm"), |net| {
        let x = net.input(&[3, 8]);
        x / (x.pow(2.0).mean(&[-1]) + -0.01).op("Sqrt")
    });
    checker.check(Without("rms_norm"), |net| {
        let x = net.input(&[3, 8]);
        x / (x.pow(2.0).mean(&[-1]).output() + 0.01).op("Sqrt")
    });
    // The part of each graph that does fit the pattern is still fused.
    checker.check(With("layer_norm"), |net| standardized(net.input(&[8, 8]), &[-1]) * net.weight(&[8, 1]));
    checker.check(With("rms_norm"), |net| {
        let x = net.input(&[3, 8]);
        over_rms((x - x.mean(&[-1])).output(), &[-1]) * net.weight(&[8]) + net.weight(&[8])
    });
    checker.finish()
}

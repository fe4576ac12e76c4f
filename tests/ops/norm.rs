//! Tests `softmax`, `log_softmax`, `layer_norm` and `rms_norm`.

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::{DType, ErrorKind, Result, Tensor};

use crate::kit::*;
use crate::reduce::{lanes, logits};

pub fn register(suite: &mut Suite) {
    conform(suite, "softmax", lanes(), |case, size| softmax(case, size, Tensor::softmax, share));
    conform(suite, "log_softmax", lanes(), |case, size| softmax(case, size, Tensor::log_softmax, log_share));
    conform(suite, "layer_norm", row_shapes(), |case, shape| {
        let (x, weight, eps) = row_inputs(case, shape)?;
        let bias = case.sometimes(|case| case.input(&weight.shape, Values::FINITE))?;
        case.check(
            || x.tensor.layer_norm(&weight.tensor, bias.as_ref().map(|bias| &bias.tensor), eps),
            || affine(&standardised(&x, eps), &weight, bias.as_deref()),
        )
    });
    conform(suite, "rms_norm", row_shapes(), |case, shape| {
        let (x, weight, eps) = row_inputs(case, shape)?;
        case.check(|| x.tensor.rms_norm(&weight.tensor, eps), || affine(&over_rms(&x, eps), &weight, None))
    });
    tests_on!(suite, Target::ALL; the_softmax_of_a_long_line_of_equal_values_does_not_drift);
    tests!(suite; parameters_that_do_not_fit_are_named);
}

fn softmax(
    case: &mut Case,
    (shape, axis): &(Vec<usize>, usize),
    op: fn(&Tensor, isize) -> Result<Tensor>,
    finish: fn(f64, f64) -> Want,
) -> Outcome {
    let values = case.note(logits);
    let x = case.input(shape, values)?;
    let axis_arg = case.rng.axis(*axis, x.rank());
    case.check(|| op(&x.tensor, axis_arg), || over_exponentials(&x, *axis, finish))
}

/// The common part of the references for `softmax` and `log_softmax`. `finish` gets an element minus its lane's
/// maximum, and the sum of the exponentials of all such differences in the lane.
pub fn over_exponentials(x: &Array, axis: usize, finish: fn(f64, f64) -> Want) -> Expected {
    x.map_lanes(axis, x.dtype, x.shape[axis], |lane| {
        let top = lane.iter().map(|x| x.float()).fold(f64::NEG_INFINITY, f64::max);
        let total = Sum::of(lane.iter().map(|x| (x.float() - top).exp())).total();
        lane.iter().map(|x| finish(x.float() - top, total)).collect()
    })
}

/// One element of a softmax. The rounding error of the exponent grows with `|below_top|`, and so does the tolerance.
pub fn share(below_top: f64, total: f64) -> Want {
    let share = below_top.exp() / total;
    Want::scaled(share, share * (1.0 - below_top))
}

/// One element of a log-softmax.
pub fn log_share(below_top: f64, total: f64) -> Want {
    Want::scaled(below_top - total.ln(), 1.0)
}

fn row_shapes() -> Vec<Vec<usize>> {
    lanes().into_iter().map(|(shape, _)| shape).chain([vec![3, 0]]).collect()
}

/// Picks a distribution of inputs for a normalisation. A large mean exposes cancellation in the variance.
pub fn activations(rng: &mut Rng) -> Values {
    rng.pick(&[Values::SPIKED, Values::SPIKED, Values::Between(999.0, 1001.0), Values::Between(-1e-3, 1e-3)])
}

fn row_inputs(case: &mut Case, shape: &[usize]) -> Outcome<(Input, Input, f64)> {
    let values = case.note(activations);
    let x = case.input(shape, values)?;
    let weight = case.input(&shape[shape.len() - 1..], Values::FINITE)?;
    Ok((x, weight, case.note(|rng| rng.pick(&[1e-5, 1e-6, 0.1]))))
}

/// The reference for `(x - mean) / sqrt(variance + eps)` along the last axis.
pub fn standardised(x: &Array, eps: f64) -> Expected {
    let (last, len) = (x.rank() - 1, x.shape[x.rank() - 1]);
    x.map_lanes(last, x.dtype, len, |row| {
        let row = || row.iter().map(|x| x.float());
        let sum = Sum::of(row());
        let (mean, magnitude) = (sum.total() / len as f64, sum.magnitude / len as f64);
        let deviation = (Sum::of(row().map(|x| (x - mean).powi(2))).total() / len as f64 + eps).sqrt();
        row().map(|x| Want::scaled((x - mean) / deviation, (x.abs() + magnitude) / deviation)).collect()
    })
}

/// The reference for `x / sqrt(mean(x²) + eps)` along the last axis.
pub fn over_rms(x: &Array, eps: f64) -> Expected {
    let (last, len) = (x.rank() - 1, x.shape[x.rank() - 1]);
    x.map_lanes(last, x.dtype, len, |row| {
        let rms = (Sum::of(row.iter().map(|x| x.float().powi(2))).total() / len as f64 + eps).sqrt();
        row.iter().map(|x| Want::scaled(x.float() / rms, (x.float() / rms).abs())).collect()
    })
}

/// `x * weight + bias`, with broadcasting.
pub fn affine(x: &Expected, weight: &Array, bias: Option<&Array>) -> Expected {
    Array::from_fn(x.dtype, &x.shape, |index| {
        let (x, weight) = (x.at(index), weight.at(index).float());
        let bias = bias.map_or(0.0, |bias| bias.at(index).float());
        let scale = x.scale.expect("a scaled value") * weight.abs() + bias.abs();
        Want::scaled(x.value.float() * weight + bias, scale)
    })
}

fn parameters_that_do_not_fit_are_named() -> Outcome {
    use ErrorKind::{InvalidArgument, Shape};
    let device = Target::Cpu.open()?;
    let (x, three, four) = (ones(&[2, 3], &device)?, ones(&[3], &device)?, ones(&[4], &device)?);
    refuses(x.softmax(7), Shape, "softmax", &["7"]);
    refuses(x.layer_norm(&four, None, 1e-5), Shape, "layer_norm", &["[2, 3]", "[4]"]);
    refuses(x.layer_norm(&three, Some(&four), 1e-5), Shape, "layer_norm", &["[4]"]);
    refuses(x.layer_norm(&three, None, -1.0), InvalidArgument, "layer_norm", &["-1"]);
    refuses(x.rms_norm(&three.cast(DType::F64)?, 1e-5), ErrorKind::DType, "rms_norm", &["F32", "F64"]);
    refuses(ones(&[], &device)?.rms_norm(&three, 1e-5), Shape, "rms_norm", &["[]"]);
    Ok(())
}

/// Equal terms round the same way each time, so their errors add up where random ones cancel.
fn the_softmax_of_a_long_line_of_equal_values_does_not_drift(target: Target) -> Outcome {
    let mut values = vec![-2.3_f32; 65_536];
    values[0] = 0.0;
    let expected = 1.0 / values.iter().map(|&x| f64::from(x).exp()).sum::<f64>();
    let first = vector(&values, &target.open()?)?.softmax(0)?.narrow(0, 0, 1)?;
    assert_values(&first, &[expected], 16.0 * f64::from(f32::EPSILON) * expected)
}

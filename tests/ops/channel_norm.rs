//! Tests `batch_norm` and `group_norm`, the normalisations that have one weight for each channel.

use test_support::{Outcome, Suite, Target, tests};
use wgtensor::ErrorKind;

use crate::kit::*;
use crate::norm::{activations, affine, standardised};

/// A shape, and a number of groups that divides its channels.
fn sizes() -> Vec<(Vec<usize>, usize)> {
    let mut sizes = vec![
        (vec![2, 6, 3, 5], 3),
        (vec![1, 1, 1, 1], 1),
        (vec![0, 4, 2, 2], 2),
        (vec![3, 8], 2),
        (vec![2, 5, 4, 4], 5),
        (vec![2, 5, 4, 4], 1),
        (vec![1, 4, 2, 3, 5], 2),
        (vec![1, 64, 9, 9], 32),
        (vec![1, 2, 190, 190], 1),
    ];
    sizes.extend(TILE_EDGES.map(|n| (vec![1, 2, n], 2)));
    sizes
}

pub fn register(suite: &mut Suite) {
    conform(suite, "batch_norm", sizes(), |case, (shape, _)| {
        let x = case.input(shape, Values::SPIKED)?;
        let mut parameter = |values| case.input(&shape[1..2], values);
        let (mean, variance) = (parameter(Values::FINITE)?, parameter(Values::Between(0.0, 2.0))?);
        let (weight, bias) = (parameter(Values::FINITE)?, parameter(Values::FINITE)?);
        case.check(
            || x.tensor.batch_norm(&mean.tensor, &variance.tensor, &weight.tensor, &bias.tensor, 1e-3),
            || batch_norm(&x, [&mean, &variance, &weight, &bias], 1e-3),
        )
    });
    conform(suite, "group_norm", sizes(), |case, (shape, groups)| {
        let values = case.note(activations);
        let x = case.input(shape, values)?;
        let (weight, bias) = (case.input(&shape[1..2], Values::FINITE)?, case.input(&shape[1..2], Values::FINITE)?);
        case.check(
            || x.tensor.group_norm(*groups, &weight.tensor, &bias.tensor, 1e-5),
            || group_norm(&x, *groups, &weight, &bias, 1e-5),
        )
    });
    conform_as(
        suite,
        "group_norm",
        "conforms_with_channels_last",
        [([2, 9, 11, 6], 3), ([1, 3, 1, 40], 40)],
        |case, (shape, groups)| {
            let values = case.note(activations);
            let pixels = values.array(case.dtype, shape, &mut case.rng);
            let pixels = case.dense(pixels)?;
            let (weight, bias) = (case.input(&shape[3..], Values::FINITE)?, case.input(&shape[3..], Values::FINITE)?);
            case.check(
                || pixels.tensor.permute([0, 3, 1, 2])?.group_norm(*groups, &weight.tensor, &bias.tensor, 1e-5),
                || group_norm(&pixels.permuted(&[0, 3, 1, 2]), *groups, &weight, &bias, 1e-5),
            )
        },
    );
    tests!(suite; channels_that_do_not_fit_are_named);
}

/// Computes `x * weight + bias`, with the parameters along axis 1.
fn affine_by_channel(x: &Expected, weight: &Array, bias: &Array) -> Expected {
    let mut shape = vec![1; x.rank() - 1];
    shape[0] = x.shape[1];
    affine(x, &weight.clone().reshaped(&shape), Some(&bias.clone().reshaped(&shape)))
}

pub fn batch_norm(x: &Array, [mean, variance, weight, bias]: [&Array; 4], eps: f64) -> Expected {
    let standard = Array::from_fn(x.dtype, &x.shape, |index| {
        let (x, mean) = (x.at(index).float(), mean.values[index[1]].float());
        let deviation = (variance.values[index[1]].float() + eps).sqrt();
        Want::scaled((x - mean) / deviation, (x.abs() + mean.abs()) / deviation)
    });
    affine_by_channel(&standard, weight, bias)
}

pub fn group_norm(x: &Array, groups: usize, weight: &Array, bias: &Array, eps: f64) -> Expected {
    let len = x.shape[1..].iter().product::<usize>() / groups;
    let rows = x.clone().reshaped(&[x.shape[0] * groups, len]);
    affine_by_channel(&standardised(&rows, eps).reshaped(&x.shape), weight, bias)
}

fn channels_that_do_not_fit_are_named() -> Outcome {
    let device = Target::Cpu.open()?;
    let (x, six, four) = (ones(&[1, 6, 2], &device)?, ones(&[6], &device)?, ones(&[4], &device)?);
    refuses(x.batch_norm(&six, &four, &six, &six, 1e-5), ErrorKind::Shape, "batch_norm", &["6", "[4]"]);
    refuses(six.batch_norm(&six, &six, &six, &six, 1e-5), ErrorKind::Shape, "batch_norm", &["[6]"]);
    refuses(x.group_norm(4, &six, &six, 1e-5), ErrorKind::Shape, "group_norm", &["6", "4"]);
    refuses(x.group_norm(2, &six, &four, 1e-5), ErrorKind::Shape, "group_norm", &["6", "[4]"]);
    assert!(x.group_norm(0, &six, &six, 1e-5).is_err());
    Ok(())
}

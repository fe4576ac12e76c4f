//! Activations, softmax and dropout.

use super::arguments::axis_among;
use super::arithmetic::{as_exact_float, rounded_once, unary};
use super::random::seed_or_fresh;
use super::tables::{along, positions, volume};
use super::{OpCall, Operator, SAME, Schema};
use crate::error::ensure;
use crate::onnx::attributes::Attributes;
use crate::{DType, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("Celu", 1..=1, SAME, |attributes, _| with_alpha(attributes, 1.0, celu)),
    ("Dropout", 1..=3, SAME, dropout),
    ("Elu", 1..=1, SAME, |attributes, _| with_alpha(attributes, 1.0, elu)),
    ("Gelu", 1..=1, SAME, gelu),
    ("HardSigmoid", 1..=1, SAME, |attributes, _| {
        let beta = attributes.float_or("beta", 0.5)?.into();
        with_alpha(attributes, 0.2, move |x, alpha| hard_sigmoid(x, alpha, beta))
    }),
    ("HardSwish", 1..=1, SAME, |_, _| unary(|x| rounded_once(x, |x| x.mul(hard_sigmoid(x, 1.0 / 6.0, 0.5)?)))),
    ("Hardmax", 1..=1, SAME, |attributes, opset| along_axis(attributes, opset, hardmax)),
    ("LeakyRelu", 1..=1, SAME, |attributes, _| with_alpha(attributes, 0.01, Tensor::leaky_relu)),
    ("LogSoftmax", 1..=1, SAME, |attributes, opset| along_axis(attributes, opset, Tensor::log_softmax)),
    ("Mish", 1..=1, SAME, |_, _| unary(|x| rounded_once(x, |x| x.mul(x.softplus()?.tanh()?)))),
    ("PRelu", 2..=2, SAME, |_, _| Ok(Operator::new(prelu))),
    ("Relu", 1..=1, SAME, |_, _| unary(Tensor::relu)),
    ("Selu", 1..=1, SAME, |attributes, _| {
        let gamma = attributes.float_or("gamma", 1.050_701)?;
        with_alpha(attributes, 1.673_263_2, move |x, alpha| elu(x, alpha)?.mul(gamma))
    }),
    ("Shrink", 1..=1, SAME, shrink),
    ("Sigmoid", 1..=1, SAME, |_, _| unary(Tensor::sigmoid)),
    ("Softmax", 1..=1, SAME, |attributes, opset| along_axis(attributes, opset, Tensor::softmax)),
    ("Softplus", 1..=1, SAME, |_, _| unary(Tensor::softplus)),
    ("Softsign", 1..=1, SAME, |_, _| unary(|x| rounded_once(x, softsign))),
    ("Swish", 1..=1, SAME, |attributes, _| with_alpha(attributes, 1.0, swish)),
    ("Tanh", 1..=1, SAME, |_, _| unary(Tensor::tanh)),
    ("ThresholdedRelu", 1..=1, SAME, |attributes, _| with_alpha(attributes, 1.0, thresholded_relu)),
];

fn with_alpha(
    attributes: &Attributes,
    default: f32,
    op: impl Fn(&Tensor, f64) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Operator> {
    let alpha = attributes.float_or("alpha", default)?.into();
    unary(move |x| rounded_once(x, |x| op(x, alpha)))
}

pub(super) fn elu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    x.gt(0)?.where_cond(x, x.expm1()?.mul(alpha)?)
}

fn celu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    x.gt(0)?.where_cond(x, x.div(alpha)?.expm1()?.mul(alpha)?)
}

pub(super) fn hard_sigmoid(x: &Tensor, alpha: f64, beta: f64) -> Result<Tensor> {
    x.mul(alpha)?.add(beta)?.clamp(0, 1)
}

pub(super) fn softsign(x: &Tensor) -> Result<Tensor> {
    x.div(x.abs()?.add(1)?)
}

pub(super) fn thresholded_relu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    x.gt(alpha)?.where_cond(x, 0)
}

fn shrink(attributes: &Attributes, _: u32) -> Result<Operator> {
    let (bias, bound) = (attributes.float_or("bias", 0.0)?, attributes.float_or("lambd", 0.5)?);
    unary(move |given| {
        let x = as_exact_float(given)?.widened()?;
        x.lt(-bound)?.where_cond(x.add(bias)?, x.gt(bound)?.where_cond(x.sub(bias)?, 0)?)?.cast(given.dtype())
    })
}

/// 1 at the first greatest element along the axis, and 0 elsewhere.
fn hardmax(x: &Tensor, axis: isize) -> Result<Tensor> {
    if x.is_empty() {
        return Ok(x.clone());
    }
    let at = axis_among(x.rank(), axis as i64)?;
    let all = along(&positions(x.shape()[at], x.device())?, at, x.rank())?;
    x.argmax(axis)?.unsqueeze(axis)?.cast(DType::I64)?.eq(all)?.cast(x.dtype())
}

fn swish(x: &Tensor, alpha: f64) -> Result<Tensor> {
    if alpha == 1.0 { x.silu() } else { x.mul(x.mul(alpha)?.sigmoid()?) }
}

fn gelu(attributes: &Attributes, _: u32) -> Result<Operator> {
    let op = attributes.choice("approximate", &[("none", "gelu"), ("tanh", "gelu_tanh")])?;
    unary(move |x| x.apply(op, &[]))
}

fn prelu(call: &OpCall) -> Result<Tensor> {
    let x = call.input(0)?;
    x.lt(0)?.where_cond(x.mul(call.input(1)?.broadcast_to(x.shape())?)?, x)
}

/// Before opset 13, a softmax runs over all the axes from `axis` on, as if they were one.
fn along_axis(attributes: &Attributes, opset: u32, op: fn(&Tensor, isize) -> Result<Tensor>) -> Result<Operator> {
    let axis = attributes.int_or("axis", if opset < 13 { 1 } else { -1 })?;
    unary(move |x| {
        let axis = axis_among(x.rank(), axis)?;
        if opset >= 13 {
            return op(x, axis as isize);
        }
        let (outer, inner) = x.shape().split_at(axis);
        op(&x.reshape([outer, &[volume(inner)]].concat())?, -1)?.reshape(x.shape())
    })
}

fn dropout(attributes: &Attributes, opset: u32) -> Result<Operator> {
    // Before opset 12 there is no way to ask for training, so the ratio is never used.
    let seed = if opset < 12 { attributes.float("ratio").map(|_| None)? } else { attributes.int("seed")? };
    let operator = Operator::many(move |call| {
        let x = call.input(0)?;
        if call.optional_number(2)?.is_none_or(|training| training.to_f64() == 0.0) {
            let dtype = if opset < 10 { x.dtype() } else { DType::Bool };
            let mask = (call.outputs > 1).then(|| Tensor::ones([], dtype, call.device)?.broadcast_to(x.shape()));
            return [Ok(x.clone())].into_iter().chain(mask).collect();
        }
        let ratio = call.optional_number(1)?.map_or(0.5, |ratio| ratio.to_f64());
        ensure!((0.0..1.0).contains(&ratio), InvalidArgument, "the ratio must be from 0 to below 1, not {ratio}");
        let seed = seed_or_fresh(seed.map(i64::cast_unsigned));
        let kept = Tensor::rand(x.shape(), seed, call.device)?.ge(ratio)?;
        Ok(vec![rounded_once(x, |x| kept.where_cond(x.div(1.0 - ratio)?, 0))?, kept])
    });
    Ok(Operator { is_random: true, ..operator.host_inputs(&[1, 2]) })
}

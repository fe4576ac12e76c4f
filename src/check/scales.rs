//! What each tolerance is relative to: the Scale column of `docs/ops.md`, as tensor ops.

use super::case::{Arguments, Call};
use crate::{Axes, DType, INFER, Result, Tensor};

/// The `eps` of every norm's case.
pub const EPS: f64 = 1e-5;

/// The call, with these tensors as its arguments.
fn again(call: &Call, x: &Arguments, tensors: Vec<Tensor>) -> Result<Tensor> {
    call(&Arguments { tensors, device: x.device.clone() })
}

fn magnitudes(x: &Arguments) -> Result<Vec<Tensor>> {
    x.iter().map(|x| if x.dtype().is_float() { x.abs() } else { Ok(x.clone()) }).collect()
}

pub fn one(_: &Call, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    Tensor::ones([], DType::F64, &x.device)
}

/// For a sum or mean of terms: that of their magnitudes.
pub fn terms(call: &Call, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    again(call, x, magnitudes(x)?)
}

pub fn gate(_: &Call, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    x[0].abs()?.minimum(1)
}

pub fn largest(_: &Call, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    x[0].abs()?.max(..)
}

pub fn prod(_: &Call, x: &Arguments, result: &Tensor) -> Result<Tensor> {
    result.abs()?.mul(x[0].len() / result.len())
}

/// Over the last axis.
pub fn var(_: &Call, x: &Arguments, result: &Tensor) -> Result<Tensor> {
    let mean = x[0].mean(-1)?.abs()?;
    result.add(mean.mul(result.sqrt()?)?)?.add(mean.mul(&mean)?.mul(1e-5)?)
}

/// Over the last axis.
pub fn logsumexp(_: &Call, x: &Arguments, result: &Tensor) -> Result<Tensor> {
    let max = x[0].max(-1)?;
    max.abs()?.add(result.sub(&max)?)?.add(1)
}

/// Over the last axis.
pub fn softmax(_: &Call, x: &Arguments, result: &Tensor) -> Result<Tensor> {
    result.mul(x[0].max(Axes::keep(-1))?.sub(&x[0])?.add(1)?)
}

/// Over the last axis.
pub fn layer_norm(_: &Call, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    affine(&normalized(&x[0])?, &x[1], &x[2])
}

/// Of `[batch, channels, length]`.
pub fn group_norm(x: &Arguments, groups: usize) -> Result<Tensor> {
    let rows = x[0].reshape([x[0].shape()[0], groups, INFER])?;
    affine(&normalized(&rows)?.reshape(x[0].shape())?, &x[1].unsqueeze(1)?, &x[2].unsqueeze(1)?)
}

fn normalized(rows: &Tensor) -> Result<Tensor> {
    let deviation = rows.var(Axes::keep(-1), 0)?.add(EPS)?.sqrt()?;
    rows.abs()?.add(rows.abs()?.mean(Axes::keep(-1))?)?.div(deviation)
}

fn affine(normalized: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
    normalized.mul(weight.abs()?)?.add(bias.abs()?)
}

pub fn batch_norm(call: &Call, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    let mut tensors = magnitudes(x)?;
    tensors[1] = tensors[1].neg()?;
    again(call, x, tensors)
}

/// Of a pair's two results, one adds its terms and one subtracts them. A negated sine swaps those roles.
pub fn rope(call: &Call, x: &Arguments, result: &Tensor) -> Result<Tensor> {
    let mut tensors = magnitudes(x)?;
    tensors[2] = tensors[2].neg()?;
    again(call, x, tensors)?.maximum(terms(call, x, result)?)
}

/// With the default scale of the scores.
pub fn attention(call: &Call, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    let (q, k) = (&x[0], &x[1]);
    let mut tensors = x.tensors.clone();
    tensors[2] = tensors[2].abs()?;
    let [batch, heads, queries, size] = std::array::from_fn(|axis| q.shape()[axis]);
    let scores = q.abs()?.reshape([batch, k.shape()[1], INFER, size])?.matmul(&k.abs()?.transpose(2, 3)?)?;
    let largest = scores.max(-1)?.reshape([batch, heads, queries, 1])?.div((size as f64).sqrt())?;
    again(call, x, tensors)?.mul(largest.add(1)?)
}

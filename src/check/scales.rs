//! What each tolerance is relative to: the Scale column of `docs/ops.md`, as tensor ops.

use super::case::{Arguments, OpFn};
use crate::{Axes, DType, INFER, Result, Tensor};

/// The `eps` of every norm's case.
pub const EPS: f64 = 1e-5;

/// Runs the op again, with these tensors as its arguments.
fn again(call: &OpFn, x: &Arguments, tensors: Vec<Tensor>) -> Result<Tensor> {
    call(&Arguments { tensors, device: x.device.clone() })
}

fn magnitudes(x: &Arguments) -> Result<Vec<Tensor>> {
    x.iter().map(|x| if x.dtype().is_float() { x.abs() } else { Ok(x.clone()) }).collect()
}

pub fn one(_: &OpFn, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    Tensor::ones([], DType::F64, &x.device)
}

/// The scale of a sum or a mean: the same op on the terms' magnitudes.
pub fn terms(call: &OpFn, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    again(call, x, magnitudes(x)?)
}

/// The scale of a gated activation, such as `gelu`: min(abs(x), 1).
pub fn gate(_: &OpFn, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    x[0].abs()?.minimum(1)
}

pub fn largest(_: &OpFn, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    x[0].abs()?.max(..)
}

pub fn prod(_: &OpFn, x: &Arguments, result: &Tensor) -> Result<Tensor> {
    result.abs()?.mul(x[0].len() / result.len())
}

/// For a case whose op runs over the last axis.
pub fn var(_: &OpFn, x: &Arguments, result: &Tensor) -> Result<Tensor> {
    let mean = x[0].mean(-1)?.abs()?;
    result.add(mean.mul(result.sqrt()?)?)?.add(mean.mul(&mean)?.mul(1e-5)?)
}

/// For a case whose op runs over the last axis.
pub fn logsumexp(_: &OpFn, x: &Arguments, result: &Tensor) -> Result<Tensor> {
    let max = x[0].max(-1)?;
    max.abs()?.add(result.sub(&max)?)?.add(1)
}

/// For a case whose op runs over the last axis.
pub fn softmax(_: &OpFn, x: &Arguments, result: &Tensor) -> Result<Tensor> {
    result.mul(x[0].max(Axes::keep(-1))?.sub(&x[0])?.add(1)?)
}

/// For a case whose op runs over the last axis.
pub fn layer_norm(_: &OpFn, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    affine(&normalized(&x[0])?, &x[1], &x[2])
}

/// For an input of shape `[batch, channels, length]`.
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

pub fn batch_norm(call: &OpFn, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    let mut tensors = magnitudes(x)?;
    tensors[1] = tensors[1].neg()?;
    again(call, x, tensors)
}

/// One of a pair's two results adds its terms, and the other subtracts them. Negating the sine swaps the two, so the
/// larger of both runs is the sum of the terms' magnitudes.
pub fn rope(call: &OpFn, x: &Arguments, result: &Tensor) -> Result<Tensor> {
    let mut tensors = magnitudes(x)?;
    tensors[2] = tensors[2].neg()?;
    again(call, x, tensors)?.maximum(terms(call, x, result)?)
}

/// For a case whose scores have the default factor, 1 / sqrt(head size).
pub fn attention(call: &OpFn, x: &Arguments, _: &Tensor) -> Result<Tensor> {
    let (q, k) = (&x[0], &x[1]);
    let mut tensors = x.tensors.clone();
    tensors[2] = tensors[2].abs()?;
    let [batch, heads, queries, size] = std::array::from_fn(|axis| q.shape()[axis]);
    let scores = q.abs()?.reshape([batch, k.shape()[1], INFER, size])?.matmul(&k.abs()?.transpose(2, 3)?)?;
    let largest = scores.max(-1)?.reshape([batch, heads, queries, 1])?.div((size as f64).sqrt())?;
    again(call, x, tensors)?.mul(largest.add(1)?)
}

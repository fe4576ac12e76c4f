//! Runs a written-out layer norm or RMS norm as one op.

use super::{Frame, Outcome, broadcasts_to, is_trailing_axis, require};
use crate::onnx::graph::ValueId;
use crate::{DType, Result, Tensor};

/// A matched norm, `n / sqrt(mean(n²) + eps) * weight + bias`.
pub(in crate::onnx) struct FusedNorm {
    pub x: ValueId,
    /// The axes of the means, sorted.
    pub axes: Vec<i64>,
    /// Whether `n` is `x - mean(x)`, as in layer norm, and not `x`, as in RMS norm.
    pub centred: bool,
    pub eps: f64,
    pub weight: Option<ValueId>,
    pub bias: Option<ValueId>,
    /// If the norm is between two casts: the dtype in which it is computed, and the dtype of its result.
    pub casts: Option<[DType; 2]>,
}

impl FusedNorm {
    pub fn run(&self, frame: &Frame) -> Result<Outcome> {
        let (x, weight, bias) = (frame.get(self.x)?, frame.optional(self.weight)?, frame.optional(self.bias)?);
        let is_trailing = |(depth, &axis): (usize, &i64)| is_trailing_axis(axis, depth, x.rank());
        require!(self.axes.iter().rev().enumerate().all(is_trailing), "the norm is not over the last axes");
        require!(
            self.casts.is_none_or(|casts| casts == [x.dtype().widened(), x.dtype()]),
            "the norm's casts are not from a half type to F32 and back"
        );
        require!(self.eps >= 0.0 && self.eps.is_finite(), "the norm's epsilon is negative or not finite");
        let shape = &x.shape()[x.rank() - self.axes.len()..];
        let fits = |parameter: &Tensor| parameter.dtype() == x.dtype() && broadcasts_to(parameter.shape(), shape);
        require!(weight.into_iter().chain(bias).all(fits), "the norm's weight or bias does not fit its axes");

        let weight = match weight {
            Some(weight) => weight.broadcast_to(shape)?,
            None => Tensor::ones([], x.dtype(), x.device())?.broadcast_to(shape)?,
        };
        let bias = bias.map(|bias| bias.broadcast_to(shape)).transpose()?;
        if self.centred { x.layer_norm(&weight, bias.as_ref(), self.eps) } else { x.rms_norm(&weight, self.eps) }
            .map(Outcome::Done)
    }
}

//! The normalisation operators. A norm that a model writes out as separate nodes is in `fused`.

use super::arguments::{axes_among, axis_among, expect_rank_from, expect_shape, signed};
use super::arithmetic::{rounded_once, unary};
use super::tables::volume;
use super::{OpCall, Operator, SAME, Schema};
use crate::error::{ensure, error};
use crate::onnx::attributes::Attributes;
use crate::op::{Pooling, WindowAxis};
use crate::{Axes, DType, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("BatchNormalization", 5..=5, SAME, batch_norm),
    ("GroupNormalization", 3..=3, SAME, group_norm),
    ("InstanceNormalization", 3..=3, SAME, instance_norm),
    ("LRN", 1..=1, SAME, local_response_norm),
    ("LayerNormalization", 2..=3, |node, output| node.input(1).filter(|_| output == 0), layer_norm),
    ("LpNormalization", 1..=1, SAME, lp_norm),
    ("MeanVarianceNormalization", 1..=1, SAME, mean_variance_norm),
    ("RMSNormalization", 2..=2, |node, _| node.input(1), rms_norm),
];

fn epsilon(attributes: &Attributes) -> Result<f64> {
    attributes.float_or("epsilon", 1e-5).map(f64::from)
}

/// The attribute `stash_type`: the least precision in which a norm computes its mean and variance.
#[derive(Clone, Copy)]
struct StashType(DType);

impl StashType {
    fn parse(attributes: &Attributes) -> Result<Self> {
        let dtype = attributes.dtype("stash_type")?.unwrap_or(DType::F32);
        ensure!(dtype.is_float(), Unsupported, "the attribute `stash_type` must be a float type, not {dtype}");
        Ok(Self(dtype))
    }

    /// The dtype to cast `x` to before the op. The ops already compute half types in F32, so only F64 needs a cast.
    fn dtype_for(self, x: &Tensor) -> DType {
        if self.0 == DType::F64 { DType::F64 } else { x.dtype() }
    }
}

/// `(x - mean) / (deviation + 1e-9)`, where the specification fixes that constant.
fn mean_variance_norm(attributes: &Attributes, _: u32) -> Result<Operator> {
    let axes = attributes.ints("axes")?.unwrap_or(&[0, 2, 3]).to_vec();
    unary(move |x| {
        let axes = Axes::keep(signed(axes_among(x.rank(), Some(&axes))?));
        rounded_once(x, |x| x.sub(x.mean(axes.clone())?)?.div(x.var(axes.clone(), 0)?.sqrt()?.add(1e-9)?))
    })
}

fn batch_norm(attributes: &Attributes, opset: u32) -> Result<Operator> {
    let (eps, momentum) = (epsilon(attributes)?, f64::from(attributes.float_or("momentum", 0.9)?));
    let per_channel = opset >= 9 || attributes.flag_or("spatial", true)?;
    let training = opset >= 14 && attributes.flag_or("training_mode", false)?;
    Ok(Operator::many(move |call| {
        ensure!(
            training || call.outputs == 1,
            Unsupported,
            "the outputs of training, the running and saved statistics, need opset 14 and `training_mode`; remove all \
             but the node's first output with the `onnx` package, or use a variant of the model that is for inference"
        );
        let given = call.input(0)?;
        expect_rank_from(1, given)?;
        let flat = [given.shape()[0], volume(&given.shape()[1..])];
        let x = if per_channel && given.rank() > 1 { given.clone() } else { given.reshape(flat)? }.widened()?;
        let parameter = |index| call.input(index)?.reshape([call.input(index)?.len()])?.cast(x.dtype());
        let (weight, bias, mean, var) = (parameter(1)?, parameter(2)?, parameter(3)?, parameter(4)?);
        let normalize =
            |mean, var| x.batch_norm(mean, var, &weight, &bias, eps)?.cast(given.dtype())?.reshape(given.shape());
        if !training {
            return Ok(vec![normalize(&mean, &var)?]);
        }
        let others = signed((0..x.rank()).filter(|&axis| axis != 1));
        let (batch_mean, batch_var) = (x.mean(others.clone())?, x.var(others, 0)?);
        let running = |old: &Tensor, new: &Tensor| {
            expect_shape("a running statistic", old, new.shape())?;
            old.mul(momentum)?.add(new.mul(1.0 - momentum)?)?.cast(call.input(3)?.dtype())
        };
        Ok(vec![normalize(&batch_mean, &batch_var)?, running(&mean, &batch_mean)?, running(&var, &batch_var)?])
    }))
}

fn group_norm(attributes: &Attributes, opset: u32) -> Result<Operator> {
    let groups = attributes.required("num_groups", Attributes::count)?;
    let (eps, stash) = (epsilon(attributes)?, StashType::parse(attributes)?);
    Ok(Operator::new(move |call| {
        let x = call.input(0)?;
        expect_rank_from(2, x)?;
        let (dtype, each) = (stash.dtype_for(x), x.shape()[1] / groups);
        let parameter = |index| match call.input(index)?.cast(dtype)? {
            // Before opset 21, the scale and the bias have one element for each group, and not for each channel.
            given if opset < 21 => given.reshape([groups, 1])?.broadcast_to([groups, each])?.reshape([groups * each]),
            given => Ok(given),
        };
        x.cast(dtype)?.group_norm(groups, &parameter(1)?, &parameter(2)?, eps)?.cast(x.dtype())
    }))
}

fn instance_norm(attributes: &Attributes, _: u32) -> Result<Operator> {
    let eps = epsilon(attributes)?;
    Ok(Operator::new(move |call| {
        let x = call.input(0)?;
        expect_rank_from(2, x)?;
        x.group_norm(x.shape()[1].max(1), call.input(1)?, call.input(2)?, eps)
    }))
}

/// A `LayerNormalization` (if `centred`) or an `RMSNormalization`, which normalise over the axes from `axis` on.
#[derive(Clone, Copy)]
struct TrailingNorm {
    axis: i64,
    eps: f64,
    stash: StashType,
    centred: bool,
}

impl TrailingNorm {
    fn parse(attributes: &Attributes, centred: bool) -> Result<Self> {
        let (axis, eps, stash) = (attributes.int_or("axis", -1)?, epsilon(attributes)?, StashType::parse(attributes)?);
        Ok(Self { axis, eps, stash, centred })
    }

    /// The result has the dtype of the scale.
    fn run(self, call: &OpCall) -> Result<Tensor> {
        let (x, scale, bias) = (call.input(0)?, call.input(1)?, call.optional(2));
        let (trailing, dtype) = (&x.shape()[axis_among(x.rank(), self.axis)?..], self.stash.dtype_for(x));
        let normalize = |x: &Tensor, scale, bias| match self.centred {
            true => x.layer_norm(scale, bias, self.eps),
            false => x.rms_norm(scale, self.eps),
        };
        let fits = |parameter: &Tensor| parameter.shape() == trailing && parameter.dtype() == dtype;
        if x.dtype() == dtype && fits(scale) && bias.is_none_or(fits) {
            return normalize(x, scale, bias);
        }
        let wide = dtype.widened();
        let spread = |parameter: &Tensor| parameter.broadcast_to(x.shape())?.cast(wide);
        let ones = Tensor::ones(trailing, wide, call.device)?;
        let scaled = normalize(&x.cast(wide)?, &ones, None)?.mul(spread(scale)?)?;
        bias.map_or(Ok(scaled.clone()), |bias| scaled.add(spread(bias)?))?.cast(scale.dtype())
    }
}

fn layer_norm(attributes: &Attributes, _: u32) -> Result<Operator> {
    let norm = TrailingNorm::parse(attributes, true)?;
    Ok(Operator::many(move |call| {
        let mut outputs = vec![norm.run(call)?];
        if call.outputs > 1 {
            let x = call.input(0)?;
            let axes = Axes::keep(signed(axis_among(x.rank(), norm.axis)?..x.rank()));
            let x = x.cast(norm.stash.dtype_for(x).widened())?;
            outputs.push(x.mean(axes.clone())?.cast(norm.stash.0)?);
            outputs.push(x.var(axes, 0)?.add(norm.eps)?.rsqrt()?.cast(norm.stash.0)?);
        }
        Ok(outputs)
    }))
}

fn rms_norm(attributes: &Attributes, _: u32) -> Result<Operator> {
    let norm = TrailingNorm::parse(attributes, false)?;
    Ok(Operator::new(move |call| norm.run(call)))
}

/// `x / (bias + alpha * mean(x²)) ^ beta`, where the mean is over a window of `size` neighbouring channels.
fn local_response_norm(attributes: &Attributes, _: u32) -> Result<Operator> {
    let size = attributes.required("size", Attributes::count)?;
    let (alpha, beta) = (attributes.float_or("alpha", 1e-4)?, attributes.float_or("beta", 0.75)?);
    let bias = attributes.float_or("bias", 1.0)?;
    let normalize = move |x: &Tensor| {
        expect_rank_from(2, x)?;
        if x.is_empty() {
            return Ok(x.clone());
        }
        // The channels are viewed as a spatial axis, so that average pooling can compute the windows' means.
        let squares = x.mul(x)?.reshape([x.shape()[0], 1, x.shape()[1], volume(&x.shape()[2..])])?;
        let geometry =
            |kernel: usize| WindowAxis { kernel, stride: 1, dilation: 1, padding: [(kernel - 1) / 2, kernel / 2] };
        let means =
            squares.pool("lrn", [geometry(size), geometry(1)], Pooling::Average { count_padding: true }, false)?;
        x.div(means.reshape(x.shape())?.mul(alpha)?.add(bias)?.pow(beta)?)
    };
    unary(move |x| rounded_once(x, normalize))
}

fn lp_norm(attributes: &Attributes, _: u32) -> Result<Operator> {
    let (axis, p) = (attributes.int_or("axis", -1)?, attributes.int_or("p", 2)?);
    let norm: fn(&Tensor, Axes) -> Result<Tensor> = match p {
        1 => |x, axes| x.abs()?.sum(axes),
        2 => |x, axes| x.mul(x)?.sum(axes)?.sqrt(),
        _ => return Err(error!(Unsupported, "the attribute `p` must be 1 or 2, not {p}")),
    };
    let normalize = move |x: &Tensor| {
        let norm = norm(x, Axes::keep(axis_among(x.rank(), axis)? as isize))?.broadcast_to(x.shape())?;
        norm.eq(0)?.where_cond(0, x.div(norm)?)
    };
    unary(move |x| rounded_once(x, normalize))
}

//! ONNX Runtime's fused activations, norms and products.

use super::Expansion;
use crate::error::{ensure, error};
use crate::onnx::attributes::{Attribute, Attributes};
use crate::onnx::graph::ValueId;
use crate::onnx::ops::Operator;
use crate::onnx::ops::arguments::{axis_among, dimensions, expect_rank_from, signed};
use crate::onnx::ops::arithmetic::{rounded_once, unary};
use crate::{Axes, DType, Result, Tensor};

pub(super) fn gelu(node: &mut Expansion, approximation: &str) -> Result<Vec<ValueId>> {
    let x = node.add(node.input(0)?, node.optional(1))?;
    let attributes = Attributes::default().with("approximate", Attribute::String(approximation.into()));
    Ok(vec![node.standard("Gelu", &[Some(x)], attributes)?])
}

pub(super) fn quick_gelu(node: &mut Expansion, attributes: &Attributes) -> Result<Vec<ValueId>> {
    let alpha = Attribute::Float(attributes.float_or("alpha", 1.702)?);
    Ok(vec![node.standard("Swish", &[node.optional(0)], Attributes::default().with("alpha", alpha))?])
}

/// A norm over the axes from `axis` on. Returns its result, its mean and the inverse of its deviation. A norm that is
/// not centred takes the mean to be 0.
fn norm(
    node: &mut Expansion,
    inputs: [Option<ValueId>; 3],
    is_centred: bool,
    axis: i64,
    eps: f32,
) -> Result<[ValueId; 3]> {
    let attributes = Attributes::default().with("axis", Attribute::Int(axis)).with("epsilon", Attribute::Float(eps));
    let y = node.standard(if is_centred { "LayerNormalization" } else { "RMSNormalization" }, &inputs, attributes)?;
    let statistics = Operator::many(move |call| {
        let x = call.input(0)?.cast(DType::F32)?;
        let axes = Axes::keep(signed(axis_among(x.rank(), axis)?..x.rank()));
        let spread = if is_centred { x.var(axes.clone(), 0)? } else { x.mul(&x)?.mean(axes.clone())? };
        let mean = if is_centred { x.mean(axes)? } else { Tensor::zeros(spread.shape(), DType::F32, call.device)? };
        Ok(vec![mean, spread.add(eps)?.rsqrt()?])
    });
    let statistics = node.custom_many(&inputs[..1], 2, statistics);
    Ok([y, statistics[0], statistics[1]])
}

pub(super) fn simplified_norm(node: &mut Expansion, attributes: &Attributes) -> Result<Vec<ValueId>> {
    // Half types are always normalised in F32.
    attributes.int("stash_type")?;
    let (axis, eps) = (attributes.int_or("axis", -1)?, attributes.float_or("epsilon", 1e-5)?);
    let [y, _, inverse_deviation] = norm(node, [node.optional(0), node.optional(1), None], false, axis, eps)?;
    Ok(vec![y, inverse_deviation])
}

/// The norm of `input + bias + skip`. Only the centred form has a shift, which comes before the bias among its inputs.
pub(super) fn skip_norm(node: &mut Expansion, attributes: &Attributes, is_centred: bool) -> Result<Vec<ValueId>> {
    let (shift, bias) = if is_centred { (node.optional(3), node.optional(4)) } else { (None, node.optional(3)) };
    let biased = node.add(node.input(0)?, bias)?;
    let sum = node.add(biased, Some(node.input(1)?))?;
    let inputs = [Some(sum), node.optional(2), shift];
    Ok([&norm(node, inputs, is_centred, -1, attributes.float_or("epsilon", 1e-12)?)?[..], &[sum]].concat())
}

/// BERT's first layer. Its second output is the number of tokens in each entry of the batch.
pub(super) fn embedding_norm(node: &mut Expansion, attributes: &Attributes) -> Result<Vec<ValueId>> {
    // This is only a hint for shape inference.
    attributes.int("mask_index_type")?;
    let (tokens, lookup) = (Some(node.input(0)?), |node: &mut Expansion, table, indices| {
        node.standard("Gather", &[node.optional(table), indices], Attributes::default())
    });
    let positions = match node.optional(8) {
        Some(positions) => lookup(node, 3, Some(positions))?,
        None => {
            let first_rows = Operator::new(|call| {
                call.input(0)?.narrow(0, 0, dimensions::<2>(call.input(1)?, "tokens of [batch, length]")?[1])
            });
            node.custom(&[node.optional(3), tokens], first_rows.shape_inputs(&[1]).keeps_dtype())
        }
    };
    let words = lookup(node, 2, tokens)?;
    let segments = node.optional(1).map(|segments| lookup(node, 4, Some(segments))).transpose()?;
    let sum = node.add(words, Some(positions))?;
    let sum = node.add(sum, segments)?;
    let inputs = [Some(sum), node.optional(5), node.optional(6)];
    let [y, ..] = norm(node, inputs, true, -1, attributes.float_or("epsilon", 1e-12)?)?;
    let lengths = Operator::new(|call| match call.optional(1) {
        Some(mask) => mask.eq(1)?.sum(-1)?.cast(DType::I32),
        None => {
            Tensor::zeros(&dimensions::<2>(call.input(0)?, "tokens of [batch, length]")?[..1], DType::I32, call.device)
        }
    });
    Ok(vec![y, node.custom(&[tokens, node.optional(7)], lengths.shape_inputs(&[0])), sum])
}

/// `activation(Conv + Z)`.
pub(super) fn fused_conv(node: &mut Expansion, attributes: &Attributes) -> Result<Vec<ValueId>> {
    let names = ["auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"].into_iter();
    let copy =
        |own: Attributes, name| attributes.take(name).into_iter().fold(own, |own, it| own.with(name, it.clone()));
    let conv =
        node.standard("Conv", &[0, 1, 2].map(|index| node.optional(index)), names.fold(Attributes::default(), copy))?;
    let sum = Some(node.add(conv, node.optional(3))?);
    let with = |name, value| Attributes::default().with(name, Attribute::Float(value));
    let y = match (attributes.string("activation")?, attributes.floats("activation_params")?.unwrap_or_default()) {
        (None, _) => node.standard("Identity", &[sum], Attributes::default())?,
        (Some(name @ ("Relu" | "Sigmoid" | "Tanh" | "HardSwish")), _) => {
            node.standard(name, &[sum], Attributes::default())?
        }
        (Some("LeakyRelu"), &[alpha]) => node.standard("LeakyRelu", &[sum], with("alpha", alpha))?,
        (Some("HardSigmoid"), &[alpha, beta]) => {
            node.standard("HardSigmoid", &[sum], with("alpha", alpha).with("beta", Attribute::Float(beta)))?
        }
        (Some("Clip"), &[low, high]) => node.custom(&[sum], unary(move |x| x.clamp(low, high))?.keeps_dtype()),
        (Some(name), parameters) => {
            return Err(error!(
                Unsupported,
                "the activation {name:?} with the parameters {parameters:?} is not implemented"
            ));
        }
    };
    Ok(vec![y])
}

/// `alpha * MatMul(a, b)`. A side may have its last two axes swapped, after its first has been moved behind the batch.
pub(super) fn fused_matmul(node: &mut Expansion, attributes: &Attributes) -> Result<Vec<ValueId>> {
    let mut sides = [node.optional(0), node.optional(1)];
    for (side, [swap, rotation]) in sides.iter_mut().zip([["transA", "transBatchA"], ["transB", "transBatchB"]]) {
        let (swaps, rotates) = (attributes.flag_or(swap, false)?, attributes.flag_or(rotation, false)?);
        let arrange = move |x: &Tensor| {
            expect_rank_from(1, x)?;
            ensure!(!rotates || x.rank() >= 3, Shape, "`{rotation}` needs a batch axis, which {:?} lacks", x.shape());
            let mut order = signed(0..x.rank());
            if rotates {
                order[..x.rank() - 1].rotate_left(1);
            }
            if swaps && x.rank() > 1 {
                order.swap(x.rank() - 2, x.rank() - 1);
            }
            x.permute(order)
        };
        if swaps || rotates {
            *side = Some(node.custom(&[*side], unary(arrange)?.keeps_dtype()));
        }
    }
    let (product, alpha) =
        (node.standard("MatMul", &sides, Attributes::default())?, attributes.float_or("alpha", 1.0)?);
    let scale = unary(move |x| rounded_once(x, |x| x.mul(alpha)))?.keeps_dtype();
    Ok(vec![if alpha == 1.0 { product } else { node.custom(&[Some(product)], scale) }])
}

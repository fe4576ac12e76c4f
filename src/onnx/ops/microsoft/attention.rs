//! ONNX Runtime's `Attention`, `MultiHeadAttention` and `RotaryEmbedding`.

use super::{Expansion, expect_off, score_scale};
use crate::error::{ensure, error};
use crate::onnx::attributes::{Attribute, Attributes};
use crate::onnx::graph::ValueId;
use crate::onnx::ops::arguments::{dimensions, expect_shape};
use crate::onnx::ops::attention::{HEADS, attend, join_heads, split_heads};
use crate::onnx::ops::tables::positions;
use crate::onnx::ops::{OpCall, Operator};
use crate::{DType, Result, Tensor};

/// What the two attention operators share.
#[derive(Clone, Copy)]
struct Options {
    heads: usize,
    scale: Option<f64>,
    is_causal: bool,
    /// What is added to the score of a key that the mask hides.
    hidden_score: f32,
}

impl Options {
    fn parse(attributes: &Attributes) -> Result<Self> {
        Ok(Self {
            heads: attributes.required("num_heads", Attributes::count)?,
            scale: score_scale(attributes)?,
            is_causal: attributes.flag_or("unidirectional", false)?,
            hidden_score: attributes.float_or("mask_filter_value", -10_000.0)?,
        })
    }

    fn split(self, x: &Tensor) -> Result<Tensor> {
        split_heads(x, "num_heads", Some(self.heads))
    }

    /// Attention over heads, with the result as `[batch, queries, heads * size]`.
    fn attend(self, [q, k, v]: &[Tensor; 3], mask: Option<&Tensor>, bias: Option<&Tensor>) -> Result<Tensor> {
        let ([batch, _, queries, _], [_, _, keys, _]) = (dimensions(q, HEADS)?, dimensions(k, HEADS)?);
        let seen = mask.map(|mask| seen_keys(mask, [batch, queries, keys])).transpose()?;
        let penalty =
            seen.map(|seen| seen.where_cond(0.0, self.hidden_score)?.cast(q.dtype().widened())).transpose()?;
        let added = match (penalty, bias) {
            (Some(penalty), Some(bias)) => Some(penalty.add(bias.widened()?)?),
            (penalty, bias) => penalty.or(bias.cloned()),
        };
        let y = attend([q, k, v], added, self.is_causal, self.scale, None)?;
        y.transpose(1, 2)?.reshape([batch, queries, y.shape()[1] * y.shape()[3]])
    }
}

/// Any of ONNX Runtime's forms of mask, as a Bool tensor that broadcasts to `[batch, heads, queries, keys]`.
fn seen_keys(mask: &Tensor, [batch, queries, keys]: [usize; 3]) -> Result<Tensor> {
    let per_entry = |part: usize| mask.narrow(0, part * batch, batch)?.cast(DType::I64)?.reshape([batch, 1, 1, 1]);
    let all = || positions(keys, mask.device());
    match *mask.shape() {
        // The end of each entry's keys. The longer form also has offsets, which only a packed kernel needs.
        [len] if len == batch || len == 3 * batch + 2 => all()?.lt(per_entry(0)?),
        // The ends, and then the starts.
        [len] if len == 2 * batch => all()?.lt(per_entry(0)?)?.and(all()?.ge(per_entry(1)?)?),
        [entries, len] => mask.gt(0)?.reshape([entries, 1, 1, len]),
        [_, _, _] => mask.gt(0)?.unsqueeze(1),
        // A square for the longest sequence, of which this call's rows are cut out.
        [_, 1, _, _] => mask.narrow(2, keys.saturating_sub(queries), queries)?.narrow(3, 0, keys)?.gt(0),
        _ => Err(error!(Shape, "a mask of {:?} does not fit a batch of {batch} with {keys} keys", mask.shape())),
    }
}

fn after_past(past: Option<&Tensor>, new: Tensor) -> Result<Tensor> {
    past.map_or(Ok(new.clone()), |past| Tensor::concat(&[past, &new], 2))
}

/// `Attention`, which starts with one product for the queries, the keys and the values.
pub(super) fn with_projection(node: &mut Expansion, attributes: &Attributes) -> Result<Vec<ValueId>> {
    expect_off(attributes, "do_rotary", 0)?;
    expect_off(attributes, "past_present_share_buffer", 0)?;
    attributes.int("rotary_embedding_dim")?;
    let (options, widths) = (Options::parse(attributes)?, attributes.sizes("qkv_hidden_sizes", 1)?);
    ensure!(matches!(widths.len(), 0 | 3), Format, "`qkv_hidden_sizes` is {widths:?}, and must have 3 numbers");
    let product = node.standard("MatMul", &[node.optional(0), node.optional(1)], Attributes::default())?;
    let projected = node.add(product, node.optional(2))?;
    let operator = Operator::many(move |call| {
        let [.., width] = dimensions::<3>(call.input(0)?, "an input of [batch, length, hidden]")?;
        let parts = call.input(0)?.split(2, &widths[..].try_into().unwrap_or([width / 3; 3]))?;
        let cached = |side: usize| {
            let past = call.optional(2).map(|past| past.narrow(0, side, 1)?.squeeze(0)).transpose()?;
            after_past(past.as_ref(), options.split(&parts[1 + side])?)
        };
        let operands = [options.split(&parts[0])?, cached(0)?, cached(1)?];
        let [_, k, v] = operands.clone();
        Ok(vec![options.attend(&operands, call.optional(1), call.optional(3))?, k, v])
    });
    let inputs = [Some(projected), node.optional(3), node.optional(4), node.optional(5)];
    let results = node.custom_many(&inputs, 3, operator.keeps_dtype());
    let present = Operator::new(|call| Tensor::stack(&call.all_inputs()?, 0));
    Ok(vec![results[0], node.custom(&[Some(results[1]), Some(results[2])], present)])
}

pub(super) fn multi_head(node: &mut Expansion, attributes: &Attributes) -> Result<Vec<ValueId>> {
    let options = Options::parse(attributes)?;
    let operator = Operator::many(move |call| {
        let [q, k, v] = unpacked_heads(call, options)?;
        let operands = [q, after_past(call.optional(6), k)?, after_past(call.optional(7), v)?];
        let [_, k, v] = operands.clone();
        Ok(vec![options.attend(&operands, call.optional(4), call.optional(5))?, k, v])
    });
    Ok(node.custom_many(node.inputs, 3, operator.keeps_dtype()))
}

/// The queries, keys and values of `MultiHeadAttention` as heads, with their biases added. An input of rank 5 packs
/// several of them along its fourth axis.
fn unpacked_heads(call: &OpCall, options: Options) -> Result<[Tensor; 3]> {
    let mut parts = Vec::new();
    for input in (0..3).filter_map(|index| call.optional(index)) {
        match *input.shape() {
            [_, _, _, packed @ (2 | 3), _] => {
                parts.extend((0..packed).map(|part| input.narrow(3, part, 1)?.squeeze(3)?.transpose(1, 2)));
            }
            _ => parts.push(options.split(input)),
        }
    }
    let parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
    let mut parts: [Tensor; 3] = parts.try_into().map_err(|_| error!(Format, "it needs a query, a key and a value"))?;
    if let Some(bias) = call.optional(3) {
        let widths = parts.each_ref().map(|part| part.shape()[1] * part.shape()[3]);
        expect_shape("bias", bias, &[widths.iter().sum()])?;
        // Keys and values that come as heads were projected in an earlier call, and have their biases already.
        let biased = if call.optional(1).is_some_and(|key| key.rank() == 4) { 1 } else { 3 };
        for (part, bias) in parts.iter_mut().zip(bias.split(0, &widths)?).take(biased) {
            *part = part.add(bias.reshape([part.shape()[1], 1, part.shape()[3]])?)?;
        }
    }
    Ok(parts)
}

/// It differs from ONNX's own in the order of its inputs, in taking the head size from the cache, and in taking a
/// single position for the first of a run.
pub(super) fn rotary_embedding(node: &mut Expansion, attributes: &Attributes) -> Result<Vec<ValueId>> {
    expect_off(attributes, "is_packed_batching", 0)?;
    // ONNX Runtime reads this, and never applies it.
    attributes.float("scale")?;
    let heads = usize::try_from(attributes.int_or("num_heads", 0)?).ok().filter(|&heads| heads > 0);
    let prepare = Operator::many(move |call| {
        let (x, given, cache) = (call.input(0)?, call.input(1)?, call.input(2)?);
        let [_, pairs] = dimensions(cache, "a cache of [positions, pairs]")?;
        let by_cache = (x.rank() == 3).then(|| (x.shape()[2] / (2 * pairs).max(1)).max(1));
        let x = split_heads(x, "num_heads", heads.or(by_cache))?;
        let is_first = given.rank() < 2;
        let ids =
            if is_first { positions(x.shape()[2], call.device)?.add(given)?.unsqueeze(0)? } else { given.clone() };
        Ok(vec![x, ids])
    });
    let prepared = node.custom_many(&node.inputs[..3], 2, prepare.shape_inputs(&[2]).keeps_dtype());
    let copy =
        |own: Attributes, name| Ok::<_, crate::Error>(own.with(name, Attribute::Int(attributes.int_or(name, 0)?)));
    let own = ["interleaved", "rotary_embedding_dim"].into_iter().try_fold(Attributes::default(), copy)?;
    let y = node.standard(
        "RotaryEmbedding",
        &[Some(prepared[0]), node.optional(2), node.optional(3), Some(prepared[1])],
        own,
    )?;
    let join = Operator::new(|call| join_heads(call.input(0)?.clone(), call.input(1)?));
    Ok(vec![node.custom(&[Some(y), node.optional(0)], join.shape_inputs(&[1]).keeps_dtype())])
}

//! Attention, and rotary position embedding.

use super::arguments::{dimensions, expect_rank_from, expect_shape, size_from};
use super::tables::positions;
use super::{OpCall, Operator, SAME, Schema};
use crate::error::{ensure, error};
use crate::onnx::attributes::Attributes;
use crate::{Axes, DType, PadMode, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    (
        "Attention",
        3..=7,
        |node, output| node.input(*[0, 0, 2].get(output)?),
        |attributes, opset| {
            Attention::parse(attributes, opset).map(|attention| Operator::many(move |call| attention.run(call)))
        },
    ),
    ("RotaryEmbedding", 3..=4, SAME, rotary_embedding),
];

const HEADS: &str = "[batch, heads, length, size]";

/// `[batch, length, heads * size]` as a view of `[batch, heads, length, size]`, which any other must already be.
fn split_heads(x: &Tensor, attribute: &str, heads: Option<usize>) -> Result<Tensor> {
    let &[batch, length, width] = x.shape() else {
        let [_, found, ..] = dimensions::<4>(x, HEADS)?;
        ensure!(heads.is_none_or(|heads| heads == found), Shape, "`{attribute}` does not fit {:?}", x.shape());
        return Ok(x.clone());
    };
    let heads = heads.ok_or_else(|| error!(Format, "the attribute `{attribute}` is required for inputs of rank 3"))?;
    x.reshape([batch, length, heads, width / heads])?.transpose(1, 2)
}

/// Undoes [`split_heads`] for a result, if that changed `input`.
fn join_heads(y: Tensor, input: &Tensor) -> Result<Tensor> {
    let [batch, heads, length, size] = dimensions(&y, HEADS)?;
    if input.rank() == 3 { y.transpose(1, 2)?.reshape([batch, length, heads * size]) } else { Ok(y) }
}

struct Attention {
    query_heads: Option<usize>,
    key_heads: Option<usize>,
    scale: Option<f64>,
    softcap: Option<f32>,
    /// How many keys before and after its own position a query sees. A causal one sees none after.
    reach: [Option<usize>; 2],
    /// After which step the scores are an output: the product, the cap, the mask or the softmax.
    shown_step: usize,
    softmax_in_f64: bool,
    /// Whether a mask of one key is padded as any short one is, and not broadcast.
    pads_single_key: bool,
}

impl Attention {
    fn parse(attributes: &Attributes, opset: u32) -> Result<Self> {
        let window = |name| match attributes.int_or(name, -1)? {
            -1 => Ok(None),
            size => size_from(0, name, size).map(Some),
        };
        let (before, after) = (window("left_window_size")?, window("right_window_size")?);
        let mode = attributes.int_or("qk_matmul_output_mode", 0)?;
        ensure!((0..=3).contains(&mode), Unsupported, "the attribute `qk_matmul_output_mode` is {mode}, not 0 to 3");
        // Softmax runs in F32 at the least.
        let precision = attributes.dtype("softmax_precision")?.unwrap_or(DType::F32);
        ensure!(precision.is_float(), Unsupported, "the attribute `softmax_precision` is {precision}, not a float");
        Ok(Self {
            query_heads: attributes.count("q_num_heads")?,
            key_heads: attributes.count("kv_num_heads")?,
            scale: attributes.float("scale")?.map(f64::from),
            softcap: attributes.float("softcap")?.filter(|&cap| cap != 0.0),
            reach: [before, if attributes.flag_or("is_causal", false)? { Some(0) } else { after }],
            shown_step: mode as usize,
            softmax_in_f64: precision == DType::F64,
            pads_single_key: opset >= 24,
        })
    }

    fn run(&self, call: &OpCall) -> Result<Vec<Tensor>> {
        let q = split_heads(call.input(0)?, "q_num_heads", self.query_heads)?;
        let with_past = |new: usize, past: usize| {
            let new = split_heads(call.input(new)?, "kv_num_heads", self.key_heads)?;
            call.optional(past).map_or(Ok(new.clone()), |past| Tensor::concat(&[past, &new], 2))
        };
        let (k, v) = (with_past(1, 4)?, with_past(2, 5)?);
        let (queries, keys) = (q.shape()[2], k.shape()[2]);
        let past = call.optional(4).map_or(0, |past| past.shape()[2]);
        let mask = call.optional(3).map(|mask| self.padded(mask, keys, q.dtype())).transpose()?;

        let is_fused = call.outputs < 4 && self.softcap.is_none() && !self.softmax_in_f64;
        let causal = is_fused && self.reach == [None, Some(0)] && call.optional(6).is_none() && past + queries == keys;
        let visible = if causal { None } else { self.visible(call, &q, past, keys)? };
        let mask = match (mask, visible) {
            (Some(mask), Some(visible)) => Some(visible.where_cond(&mask, hidden(mask.dtype()))?),
            (mask, visible) => mask.or(visible),
        };
        let (y, scores) = if is_fused {
            let options = crate::Attention::default().causal(causal);
            let options = self.scale.into_iter().fold(options, crate::Attention::scale);
            (q.attention(&k, &v.cast(q.dtype())?, mask.iter().fold(options, crate::Attention::mask))?, None)
        } else {
            self.step_by_step(&q, &k, &v, mask).map(|[y, scores]| (y, Some(scores)))?
        };
        Ok([join_heads(y, call.input(0)?)?, k, v].into_iter().chain(scores).collect())
    }

    /// The mask as Bool or as `dtype`, hiding the keys that it does not reach.
    fn padded(&self, mask: &Tensor, keys: usize, dtype: DType) -> Result<Tensor> {
        expect_rank_from(1, mask)?;
        let mask = if mask.dtype() == DType::Bool { mask.clone() } else { mask.cast(dtype)? };
        let (last, mut widths) = (mask.rank() - 1, vec![(0, 0); mask.rank()]);
        if mask.shape()[last] >= keys || mask.shape()[last] == 1 && !self.pads_single_key {
            return Ok(mask);
        }
        widths[last].1 = keys - mask.shape()[last];
        mask.pad(&widths, PadMode::constant(hidden(mask.dtype())))
    }

    /// Which keys each query sees for their positions alone, unless that is all of them.
    fn visible(&self, call: &OpCall, q: &Tensor, past: usize, keys: usize) -> Result<Option<Tensor>> {
        if self.reach == [None, None] && call.optional(6).is_none() {
            return Ok(None);
        }
        let (batch, queries) = (q.shape()[0], q.shape()[2]);
        let (rows, columns) = (positions(queries, call.device)?.unsqueeze(1)?, positions(keys, call.device)?);
        let (mut own, mut conditions) = (rows.add(past)?, Vec::new());
        if let Some(lengths) = call.optional(6) {
            ensure!(call.optional(4).is_none(), Format, "it takes `nonpad_kv_seqlen` or `past_key`, not both");
            expect_shape("nonpad_kv_seqlen", lengths, &[batch])?;
            let lengths = lengths.reshape([batch, 1, 1, 1])?;
            own = rows.add(lengths.sub(queries)?)?;
            conditions.push(columns.lt(lengths));
        }
        conditions.extend(self.reach[0].map(|before| columns.ge(own.sub(before)?)));
        conditions.extend(self.reach[1].map(|after| columns.le(own.add(after)?)));
        conditions.into_iter().reduce(|all, next| all?.and(next?)).transpose()
    }

    /// The result and the scores that are shown, with the scores stored.
    fn step_by_step(&self, q: &Tensor, k: &Tensor, v: &Tensor, mask: Option<Tensor>) -> Result<[Tensor; 2]> {
        let ([batch, heads, queries, size], [_, key_heads, keys, value_size]) =
            (dimensions(q, HEADS)?, dimensions(v, HEADS)?);
        ensure!(heads.is_multiple_of(key_heads), Shape, "{heads} query heads cannot share {key_heads} key heads");
        expect_shape("K", k, &[batch, key_heads, keys, size])?;
        // The queries of the heads that share keys make one taller matrix.
        let grouped = |x: &Tensor, width| x.reshape([batch, key_heads, heads / key_heads.max(1) * queries, width]);
        let (wide, shape) = (q.dtype().widened(), [batch, heads, queries, keys]);

        let product = grouped(&q.widened()?, size)?.matmul(&k.widened()?.transpose(2, 3)?)?.reshape(shape)?;
        let product = product.mul(self.scale.unwrap_or(1.0 / (size.max(1) as f64).sqrt()))?;
        let capped = self.softcap.map_or(Ok(product.clone()), |cap| product.div(cap)?.tanh()?.mul(cap))?;
        let masked = match mask.map(|mask| mask.broadcast_to(shape)).transpose()? {
            Some(mask) if mask.dtype() == DType::Bool => mask.where_cond(&capped, hidden(wide))?,
            Some(mask) => capped.add(mask.widened()?)?,
            None => capped.clone(),
        };
        let masked = masked.eval()?;
        let weights = masked.cast(if self.softmax_in_f64 { DType::F64 } else { wide })?.softmax(-1)?.cast(wide)?;
        let sees_nothing = masked.eq(hidden(wide))?.all(Axes::keep(-1))?;
        let weights = sees_nothing.where_cond(0, weights)?;
        let y = grouped(&weights, keys)?.matmul(&v.cast(wide)?)?.reshape([batch, heads, queries, value_size])?;
        Ok([y.cast(q.dtype())?, [product, capped, masked, weights][self.shown_step].cast(q.dtype())?])
    }
}

/// What a mask of this dtype holds for a key that is not seen.
fn hidden(dtype: DType) -> f64 {
    if dtype == DType::Bool { 0.0 } else { f64::NEG_INFINITY }
}

fn rotary_embedding(attributes: &Attributes, _: u32) -> Result<Operator> {
    let size_if_set =
        |name| Ok::<_, crate::Error>(Some(size_from(0, name, attributes.int_or(name, 0)?)?).filter(|&size| size > 0));
    let (heads, turned) = (size_if_set("num_heads")?, size_if_set("rotary_embedding_dim")?);
    let interleaved = attributes.flag_or("interleaved", false)?;
    Ok(Operator::new(move |call| {
        let x = split_heads(call.input(0)?, "num_heads", heads)?;
        let [batch, heads, length, size] = dimensions(&x, HEADS)?;
        let turned = turned.unwrap_or(size);
        ensure!(turned.is_multiple_of(2) && turned <= size, Shape, "cannot turn {turned} of {size} elements in pairs");
        let shape = [batch, heads, length, turned / 2];
        let angles = |index| {
            let cache = call.input(index)?;
            let rows = call.optional(3).map_or(Ok(cache.clone()), |ids| cache.index_select(0, ids))?;
            let [.., pairs] = dimensions::<3>(&rows, "sines and cosines for [batch, length, pairs]")?;
            ensure!(pairs == turned / 2, Shape, "the cache {:?} does not fit {} pairs", cache.shape(), turned / 2);
            rows.unsqueeze(1)?.broadcast_to(shape)?.widened()
        };
        let (cos, sin) = (angles(1)?, angles(2)?);

        let (axis, sides) = if interleaved { (4, [turned / 2, 2]) } else { (3, [2, turned / 2]) };
        let pairs = x.narrow(3, 0, turned)?.reshape([&shape[..3], &sides].concat())?;
        let side = |side| pairs.narrow(axis, side, 1)?.squeeze(axis)?.widened();
        let (a, b) = (side(0)?, side(1)?);
        let first = a.mul(&cos)?.sub(b.mul(&sin)?)?.cast(x.dtype())?;
        let second = b.mul(&cos)?.add(a.mul(&sin)?)?.cast(x.dtype())?;
        let mut y = Tensor::stack(&[first, second], axis)?.reshape([batch, heads, length, turned])?;
        if turned < size {
            y = Tensor::concat(&[y, x.narrow(3, turned, size - turned)?], 3)?;
        }
        join_heads(y, call.input(0)?)
    }))
}

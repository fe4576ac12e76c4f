//! The `Attention` and `RotaryEmbedding` operators. Attention that a model writes out as separate nodes is in `fused`.

use super::arguments::{dimensions, expect_rank_from, expect_shape, size_from};
use super::tables::positions;
use super::{OpCall, Operator, SAME, Schema};
use crate::error::{ensure, error};
use crate::onnx::attributes::Attributes;
use crate::{Axes, DType, PadMode, Result, Tensor, op};

pub(super) const OPERATORS: &[Schema] = &[
    ("Attention", 3..=7, |node, output| node.input(*[0, 0, 2].get(output)?), Attention::operator),
    ("RotaryEmbedding", 3..=4, SAME, rotary_embedding),
];

pub(super) const HEADS: &str = "[batch, heads, length, size]";

/// Views `[batch, length, heads * size]` as `[batch, heads, length, size]`. An input of rank 4 must already have that
/// form.
pub(super) fn split_heads(x: &Tensor, attribute: &str, heads: Option<usize>) -> Result<Tensor> {
    let &[batch, length, width] = x.shape() else {
        let [_, found, ..] = dimensions::<4>(x, HEADS)?;
        ensure!(heads.is_none_or(|heads| heads == found), Shape, "`{attribute}` does not fit {:?}", x.shape());
        return Ok(x.clone());
    };
    let heads = heads.ok_or_else(|| error!(Format, "the attribute `{attribute}` is required for inputs of rank 3"))?;
    x.reshape([batch, length, heads, width / heads])?.transpose(1, 2)
}

/// Joins the heads of the result `y` again, if [`split_heads`] had to split those of `input`.
pub(super) fn join_heads(y: Tensor, input: &Tensor) -> Result<Tensor> {
    let [batch, heads, length, size] = dimensions(&y, HEADS)?;
    if input.rank() == 3 { y.transpose(1, 2)?.reshape([batch, length, heads * size]) } else { Ok(y) }
}

/// Attention over heads with a float mask. If it is causal, the last query is at the position of the last key.
pub(super) fn attend(
    [q, k, v]: [&Tensor; 3],
    added: Option<Tensor>,
    is_causal: bool,
    scale: Option<f64>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let ([.., queries, size], [.., keys, _]) = (dimensions::<4>(q, HEADS)?, dimensions::<4>(k, HEADS)?);
    if softcap.is_none() {
        let family = op::Attention::new(is_causal, scale.unwrap_or((size.max(1) as f64).sqrt().recip()));
        return q.attend(k, v, added.as_ref().as_slice(), family);
    }
    let added = added.map_or_else(|| Tensor::zeros([], q.dtype(), q.device()), Ok)?;
    let last_seen = positions(queries, q.device())?.add(keys as i64 - if is_causal { queries as i64 } else { 0 })?;
    let seen = positions(keys, q.device())?.le(last_seen.unsqueeze(1)?)?;
    let mask = seen.where_cond(&added, hidden(added.dtype()))?;
    Attention { scale, softcap, ..Attention::default() }.run_unfused(q, k, v, Some(mask)).map(|[y, _]| y)
}

#[derive(Default)]
struct Attention {
    query_heads: Option<usize>,
    key_heads: Option<usize>,
    scale: Option<f64>,
    softcap: Option<f32>,
    /// The sliding window: how many keys before and after its own position a query sees. `None` means all of them.
    window_sizes: [Option<usize>; 2],
    /// Which scores the fourth output has: those after the product (0), the softcap (1), the mask (2) or the softmax
    /// (3).
    scores_output: usize,
    softmax_in_f64: bool,
    /// Whether a mask whose last axis has size 1 is padded like any other short mask. Before opset 24 it is broadcast.
    pads_single_key: bool,
}

impl Attention {
    fn operator(attributes: &Attributes, opset: u32) -> Result<Operator> {
        let window = |name| match attributes.int_or(name, -1)? {
            -1 => Ok(None),
            size => size_from(0, name, size).map(Some),
        };
        let (before, after) = (window("left_window_size")?, window("right_window_size")?);
        let mode = attributes.int_or("qk_matmul_output_mode", 0)?;
        ensure!((0..=3).contains(&mode), Unsupported, "the attribute `qk_matmul_output_mode` is {mode}, not 0 to 3");
        // The softmax always runs in F32 or better, so only a request for F64 changes anything.
        let precision = attributes.dtype("softmax_precision")?.unwrap_or(DType::F32);
        ensure!(precision.is_float(), Unsupported, "the attribute `softmax_precision` is {precision}, not a float");
        let attention = Self {
            query_heads: attributes.count("q_num_heads")?,
            key_heads: attributes.count("kv_num_heads")?,
            scale: attributes.float("scale")?.map(f64::from),
            softcap: attributes.float("softcap")?.filter(|&cap| cap != 0.0),
            window_sizes: [before, if attributes.flag_or("is_causal", false)? { Some(0) } else { after }],
            scores_output: mode as usize,
            softmax_in_f64: precision == DType::F64,
            pads_single_key: opset >= 24,
        };
        Ok(Operator::many(move |call| attention.run(call)))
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
        let causal =
            is_fused && self.window_sizes == [None, Some(0)] && call.optional(6).is_none() && past + queries == keys;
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
            self.run_unfused(&q, &k, &v, mask).map(|[y, scores]| (y, Some(scores)))?
        };
        Ok([join_heads(y, call.input(0)?)?, k, v].into_iter().chain(scores).collect())
    }

    /// Casts a float mask to `dtype`, and pads a mask that is shorter than the keys so that it hides the remaining
    /// ones.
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

    /// The Bool mask that follows from the window and from `nonpad_kv_seqlen`, or `None` if every query sees every key.
    fn visible(&self, call: &OpCall, q: &Tensor, past: usize, keys: usize) -> Result<Option<Tensor>> {
        if self.window_sizes == [None, None] && call.optional(6).is_none() {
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
        conditions.extend(self.window_sizes[0].map(|before| columns.ge(own.sub(before)?)));
        conditions.extend(self.window_sizes[1].map(|after| columns.le(own.add(after)?)));
        conditions.into_iter().reduce(|all, next| all?.and(next?)).transpose()
    }

    /// Computes attention as separate ops, which store the scores. Returns the result, and the scores for the fourth
    /// output.
    fn run_unfused(&self, q: &Tensor, k: &Tensor, v: &Tensor, mask: Option<Tensor>) -> Result<[Tensor; 2]> {
        let ([batch, heads, queries, size], [_, key_heads, keys, value_size]) =
            (dimensions(q, HEADS)?, dimensions(v, HEADS)?);
        ensure!(heads.is_multiple_of(key_heads), Shape, "{heads} query heads cannot share {key_heads} key heads");
        expect_shape("K", k, &[batch, key_heads, keys, size])?;
        // In grouped-query attention, the query heads that share a key head are stacked into one taller matrix.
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
        Ok([y.cast(q.dtype())?, [product, capped, masked, weights][self.scores_output].cast(q.dtype())?])
    }
}

/// The element by which a mask of this dtype hides a key.
fn hidden(dtype: DType) -> f64 {
    if dtype == DType::Bool { 0.0 } else { f64::NEG_INFINITY }
}

fn rotary_embedding(attributes: &Attributes, _: u32) -> Result<Operator> {
    let size_if_set =
        |name| Ok::<_, crate::Error>(Some(size_from(0, name, attributes.int_or(name, 0)?)?).filter(|&size| size > 0));
    let (heads, rotated) = (size_if_set("num_heads")?, size_if_set("rotary_embedding_dim")?);
    let is_interleaved = attributes.flag_or("interleaved", false)?;
    Ok(Operator::new(move |call| {
        let x = split_heads(call.input(0)?, "num_heads", heads)?;
        let (size, rotated) = (x.shape()[3], rotated.unwrap_or(x.shape()[3]));
        ensure!(
            rotated.is_multiple_of(2) && rotated <= size,
            Shape,
            "cannot rotate {rotated} of {size} elements in pairs"
        );
        let angles = |index| {
            let cache = call.input(index)?;
            let fits = cache.shape().last() == Some(&(rotated / 2));
            ensure!(fits, Shape, "the cache {:?} does not fit {} pairs", cache.shape(), rotated / 2);
            call.optional(3).map_or(Ok(cache.clone()), |ids| cache.index_select(0, ids))
        };
        join_heads(Rotation { cos: angles(1)?, sin: angles(2)?, is_interleaved }.apply(&x)?, call.input(0)?)
    }))
}

/// A rotary embedding. The sines and the cosines are `[batch, length, pairs]`, where the batch may be broadcast.
pub(super) struct Rotation {
    pub cos: Tensor,
    pub sin: Tensor,
    /// Whether a pair is two neighbours, and not one element from each half of the rotated part.
    pub is_interleaved: bool,
}

impl Rotation {
    /// Rotates each pair `(a, b)` at the start of a head to `(a cos - b sin, b cos + a sin)`, and keeps the rest.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let [batch, heads, length, size] = dimensions(x, HEADS)?;
        let [.., count] = dimensions::<3>(&self.cos, "sines and cosines for [batch, length, pairs]")?;
        let (shape, rotated) = ([batch, heads, length, count], 2 * count);
        let spread = |rows: &Tensor| rows.unsqueeze(1)?.broadcast_to(shape)?.widened();
        let (cos, sin) = (spread(&self.cos)?, spread(&self.sin)?);

        let (axis, sides) = if self.is_interleaved { (4, [count, 2]) } else { (3, [2, count]) };
        let pairs = x.narrow(3, 0, rotated)?.reshape([&shape[..3], &sides].concat())?;
        let side = |side| pairs.narrow(axis, side, 1)?.squeeze(axis)?.widened();
        let (a, b) = (side(0)?, side(1)?);
        let first = a.mul(&cos)?.sub(b.mul(&sin)?)?.cast(x.dtype())?;
        let second = b.mul(&cos)?.add(a.mul(&sin)?)?.cast(x.dtype())?;
        let y = Tensor::stack(&[first, second], axis)?.reshape([batch, heads, length, rotated])?;
        if rotated < size { Tensor::concat(&[y, x.narrow(3, rotated, size - rotated)?], 3) } else { Ok(y) }
    }
}

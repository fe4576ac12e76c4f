//! ONNX Runtime's `GroupQueryAttention`: a decoder's whole attention, with its rotary embedding and its cache.
//!
//! The lengths of the sequences are read on the host. A cache may be longer than the keys that it holds, and then keeps
//! its length.

use super::{Expansion, expect_off, score_scale};
use crate::error::{ensure, error};
use crate::onnx::attributes::Attributes;
use crate::onnx::graph::ValueId;
use crate::onnx::ops::arguments::{dimensions, expect_shape, size_from};
use crate::onnx::ops::attention::{HEADS, Rotation, attend, join_heads, split_heads};
use crate::onnx::ops::tables::positions;
use crate::onnx::ops::{OpCall, Operator};
use crate::{PadMode, Result, Tensor};

// The positions of the inputs that follow the query, the key and the value. Some come in pairs.
const PAST: usize = 3;
const LENGTHS: usize = 5;
const TOTAL_LENGTH: usize = 6;
const ANGLES: usize = 7;
const POSITIONS: usize = 9;
const BIAS: usize = 10;
const SINKS: usize = 11;
const CACHE_SCALES: usize = 12;
const NORM_WEIGHTS: usize = 14;

struct GroupedQuery {
    /// The heads of the queries, of the keys and of the values.
    heads: [usize; 3],
    scale: Option<f64>,
    softcap: Option<f32>,
    is_causal: bool,
    /// The most keys that a query sees, its own included.
    window: Option<usize>,
    /// Whether there is a rotary embedding, and if so whether its pairs are interleaved.
    interleaved_rotation: Option<bool>,
    /// Whether each softmax has one more term, whose score is 0.
    is_smooth: bool,
    /// For the norms of the queries and of the keys.
    epsilons: [f32; 2],
}

pub(super) fn expand(node: &mut Expansion, attributes: &Attributes) -> Result<Vec<ValueId>> {
    expect_off(attributes, "qk_output", 0)?;
    expect_off(attributes, "sliding_window_cache", 0)?;
    let is_quantized = |name| attributes.string(name).map(|kind| kind.is_some_and(|kind| kind != "NONE"));
    ensure!(
        !is_quantized("k_quant_type")?
            && !is_quantized("v_quant_type")?
            && (0..2).all(|at| node.optional(CACHE_SCALES + at).is_none()),
        Unsupported,
        "a quantised cache is not implemented; use the model's variant with a float cache"
    );
    let (key_heads, eps) =
        (attributes.required("kv_num_heads", Attributes::count)?, attributes.float_or("qk_norm_epsilon", 1e-6)?);
    let is_interleaved = attributes.flag_or("rotary_interleaved", false)?;
    let layer = GroupedQuery {
        heads: [attributes.required("num_heads", Attributes::count)?, key_heads, key_heads],
        scale: score_scale(attributes)?,
        softcap: attributes.float("softcap")?.filter(|&cap| cap != 0.0),
        is_causal: attributes.flag_or("causal", true)?,
        window: usize::try_from(attributes.int_or("local_window_size", -1)?).ok(),
        interleaved_rotation: attributes.flag_or("do_rotary", false)?.then_some(is_interleaved),
        is_smooth: attributes.int_or("smooth_softmax", 0)? == 1,
        epsilons: [attributes.float_or("q_norm_epsilon", eps)?, attributes.float_or("k_norm_epsilon", eps)?],
    };
    let operator = Operator::many(move |call| layer.run(call)).host_inputs(&[LENGTHS, TOTAL_LENGTH]);
    Ok(node.custom_many(node.inputs, 3, operator.keeps_dtype().grows()))
}

/// Consecutive entries of the batch whose sequences are equally long.
struct Entries {
    first: usize,
    count: usize,
    /// The keys that were in the cache before this call.
    past: usize,
    /// The keys that count. In a prompt that is padded, they are fewer than the new ones.
    keys: usize,
    capacity: usize,
    /// Whether this call starts the sequences.
    is_prompt: bool,
}

impl Entries {
    /// These entries of a tensor whose first axis is the batch, or is broadcast along it.
    fn of(&self, x: &Tensor) -> Result<Tensor> {
        if x.shape().first() == Some(&1) { Ok(x.clone()) } else { x.narrow(0, self.first, self.count) }
    }
}

impl GroupedQuery {
    fn run(&self, call: &OpCall) -> Result<Vec<Tensor>> {
        let new = self.new_heads(call)?;
        let ([batch, _, queries, _], lengths) = (dimensions(&new[0], HEADS)?, call.ints(LENGTHS)?);
        ensure!(
            lengths.len() == batch && batch > 0,
            Shape,
            "`seqlens_k` has {} numbers for a batch of {batch}",
            lengths.len()
        );
        let total = size_from(1, "total_sequence_length", call.int(TOTAL_LENGTH)?)?;
        let cached = call.optional(PAST).map_or(Ok(0), |past| dimensions::<4>(past, HEADS).map(|sizes| sizes[2]))?;
        let is_prompt = total == queries;
        let (mut first, mut results) = (0, Vec::new());
        for alike in lengths.chunk_by(|a, b| a == b) {
            let (keys, capacity) = (size_from(0, "seqlens_k", alike[0])? + 1, total.max(cached));
            let past = if is_prompt { Some(0) } else { keys.checked_sub(queries) };
            let past = past.filter(|&past| past <= cached && keys <= capacity).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "`seqlens_k` is {}, which does not fit {queries} tokens and a cache of {cached}",
                    keys - 1
                )
            })?;
            results.push(self.run_entries(
                call,
                &new,
                &Entries { first, count: alike.len(), past, keys, capacity, is_prompt },
            )?);
            first += alike.len();
        }
        let joined = |output: usize| match &results[..] {
            [only] => Ok(only[output].clone()),
            _ => Tensor::concat(&Vec::from_iter(results.iter().map(|result| &result[output])), 0),
        };
        Ok(vec![join_heads(joined(0)?, call.input(0)?)?, joined(1)?, joined(2)?])
    }

    /// This call's queries, keys and values as heads, after their norms. All three may be packed in the first input.
    fn new_heads(&self, call: &OpCall) -> Result<Vec<Tensor>> {
        let split = |input: usize, heads| split_heads(call.input(input)?, "num_heads", Some(heads));
        let mut parts = match call.optional(1) {
            Some(_) => (0..3).map(|input| split(input, self.heads[input])).collect::<Result<_>>()?,
            None => split(0, self.heads.iter().sum())?.split(1, &self.heads)?,
        };
        for (side, part) in parts.iter_mut().enumerate().take(2) {
            if let Some(weight) = call.optional(NORM_WEIGHTS + side) {
                *part = part.rms_norm(weight, self.epsilons[side].into())?;
            }
        }
        Ok(parts)
    }

    /// The result for some entries as heads, and their caches of keys and of values.
    fn run_entries(&self, call: &OpCall, new: &[Tensor], entries: &Entries) -> Result<[Tensor; 3]> {
        let (mut q, mut k, v) = (entries.of(&new[0])?, entries.of(&new[1])?, entries.of(&new[2])?);
        let (&Entries { past, keys, capacity, .. }, queries) = (entries, q.shape()[2]);
        if let Some(is_interleaved) = self.interleaved_rotation {
            // For a first prompt, ONNX Runtime takes only the very first position, and counts on from there.
            let counted = |ids: &Tensor| positions(queries, call.device)?.add(ids.narrow(0, 0, 1)?.narrow(1, 0, 1)?);
            let ids =
                call.optional(POSITIONS).map(|ids| if entries.is_prompt { counted(ids) } else { entries.of(ids) });
            let ids = ids.transpose()?;
            let rows = |cache: &Tensor| match &ids {
                Some(ids) => cache.index_select(0, ids),
                None => cache.narrow(0, past, queries)?.unsqueeze(0),
            };
            let rotation =
                Rotation { cos: rows(call.input(ANGLES)?)?, sin: rows(call.input(ANGLES + 1)?)?, is_interleaved };
            (q, k) = (rotation.apply(&q)?, rotation.apply(&k)?);
        }
        let extended = |side: usize, new: Tensor| {
            let room = capacity.saturating_sub(past + new.shape()[2]);
            let earlier = call.optional(PAST + side).map(|cache| entries.of(cache)?.narrow(2, 0, past)).transpose()?;
            let filled = earlier.map_or(Ok(new.clone()), |earlier| Tensor::concat(&[earlier, new], 2))?;
            if room == 0 { Ok(filled) } else { filled.pad(&[(0, 0), (0, 0), (0, room), (0, 0)], PadMode::constant(0)) }
        };
        let caches = [extended(0, k)?, extended(1, v)?];
        let (mut k, mut v) = (caches[0].narrow(2, 0, keys)?, caches[1].narrow(2, 0, keys)?);

        let mut added = call.optional(BIAS).map(|bias| entries.of(bias)?.narrow(-1, 0, keys)).transpose()?;
        let has_sinks = self.is_smooth || call.optional(SINKS).is_some();
        // The attention op's own causal mask serves only if the last query is the last key.
        let needs_mask = has_sinks || past + queries != keys || self.window.is_some_and(|window| window < keys);
        if needs_mask {
            let own = positions(queries, call.device)?.add(past)?.unsqueeze(1)?;
            let distances = own.sub(positions(keys, call.device)?)?;
            let is_near = distances.lt(self.window.unwrap_or(usize::MAX).min(past + queries))?;
            let seen = if self.is_causal { is_near.and(distances.ge(0)?)? } else { is_near };
            let scores = added.map_or_else(|| Tensor::zeros([], q.dtype(), call.device), Ok)?;
            added = Some(seen.where_cond(scores, f64::NEG_INFINITY)?);
        }
        if let Some(mask) = added.as_mut().filter(|_| has_sinks) {
            // A sink is one more key, whose value is 0 and whose score is given.
            let sinks = call
                .optional(SINKS)
                .cloned()
                .map_or_else(|| Tensor::zeros([self.heads[0]], q.dtype(), call.device), Ok)?;
            expect_shape("head_sink", &sinks, &self.heads[..1])?;
            let scores = |len| [entries.count, self.heads[0], queries, len];
            let sinks = sinks.reshape([self.heads[0], 1, 1])?.broadcast_to(scores(1))?;
            *mask = Tensor::concat(&[mask.broadcast_to(scores(keys))?, sinks], 3)?;
            let with_zero = |x: &Tensor| x.pad(&[(0, 0), (0, 0), (0, 1), (0, 0)], PadMode::constant(0));
            (k, v) = (with_zero(&k)?, with_zero(&v)?);
        }
        let y = attend([&q, &k, &v], added, self.is_causal && !needs_mask, self.scale, self.softcap)?;
        let [keys, values] = caches;
        Ok([y, keys, values])
    }
}

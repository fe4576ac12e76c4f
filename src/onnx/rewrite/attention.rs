//! Recognises attention, written out: `MatMul(guard(Softmax(masks(scale(MatMul(scale(q), scale(kᵀ)))))), v)`.

use std::ops::RangeInclusive;

use super::fused::Frame;
use super::fusion::{Fusion, Outcome, broadcasts_to, require};
use super::mask::{Mask, Masking};
use super::pattern::{Match, inputs_of, is_trailing_axis};
use crate::onnx::graph::ValueId;
use crate::op::{self, UndefinedRows};
use crate::{DType, Result, Tensor};

/// The most casts or masks in a row that a model is known to have.
const MAX_REPEATS: usize = 3;
/// Larger heads are plain matrix products, for which matmul has the better kernels.
const MAX_HEAD_SIZE: usize = 512;
/// The magnitudes of the factors of `q` and of `k` that are taken in. Both go on the queries, where they must not
/// make a number overflow, and their product must be a normal F32.
const OPERAND_SCALES: RangeInclusive<f64> = 1e-18..=1.0;

struct Attention {
    scores: Scores,
    v: ValueId,
    axis: i64,
    /// The targets of the casts round the softmax, the last first.
    casts: Vec<DType>,
    /// The score of a key that a `Where` hides.
    fill: f64,
    undefined_rows: UndefinedRows,
}

struct Scores {
    q: ValueId,
    transposed_k: ValueId,
    /// The product of the factors before the `MatMul`.
    query_scale: f64,
    /// The factor after it.
    scale: f64,
}

pub(super) fn rule(found: &mut Match, root: ValueId) -> Option<Fusion> {
    let [weights, v] = found.inputs(root, "MatMul")?;
    let mut casts = Vec::new();
    let weights = uncast(found, weights, &mut casts);
    let unguarded = found.attempt(|found| unguarded(found, weights));
    let weights = uncast(found, unguarded.unwrap_or(weights), &mut casts);
    let softmax = found.node(weights, "Softmax")?;
    // Before opset 13 it covers every axis from this one on, which for the last is the same.
    let axis = softmax.attributes.int_or("axis", if found.opset() < 13 { 1 } else { -1 }).ok()?;
    let [logits] = inputs_of(softmax)?;
    let logits = uncast(found, logits, &mut casts);
    let (scores, maskings) = masked(found, logits, MAX_REPEATS)?;
    let mask = (!maskings.is_empty()).then_some(Mask(maskings));
    let undefined_rows = if unguarded.is_some() { UndefinedRows::ZeroWeights } else { UndefinedRows::Nan };
    let (q, others) = (scores.q, [Some(scores.transposed_k), Some(v)]);
    let attention = Attention { scores, v, axis, casts, fill: mask.as_ref().map_or(0.0, Mask::fill), undefined_rows };
    let mut fusion = Fusion::new(q, others, move |frame| attention.run(frame));
    (fusion.mask, fusion.half_result) = (mask, found.half_dtype(root));
    Some(fusion)
}

fn uncast(found: &mut Match, mut value: ValueId, casts: &mut Vec<DType>) -> ValueId {
    for _ in 0..MAX_REPEATS {
        let Some((operand, dtype)) = found.float_cast(value) else { break };
        casts.push(dtype);
        value = operand;
    }
    value
}

/// `p`, of `Where(IsNaN(p), 0, p)`, which gives no weight to any key of a row whose softmax is NaN.
fn unguarded(found: &mut Match, value: ValueId) -> Option<ValueId> {
    let [is_nan, zero, weights] = found.inputs(value, "Where")?;
    found.exactly(zero, 0.0)?;
    (found.inputs(is_nan, "IsNaN")? == [weights]).then_some(weights)
}

/// The scores under at most `most` masks, and those masks in the order that they are applied.
fn masked(found: &mut Match, value: ValueId, most: usize) -> Option<(Scores, Vec<Masking>)> {
    if let Some(scores) = found.attempt(|found| scores(found, value)) {
        return Some((scores, Vec::new()));
    }
    let most = most.checked_sub(1)?;
    let under = |found: &mut Match, inner: ValueId, masking: Masking| {
        let (scores, mut maskings) = masked(found, inner, most)?;
        maskings.push(masking);
        Some((scores, maskings))
    };
    found.commuted(value, "Add", |found, inner, mask| under(found, inner, Masking::Add(mask))).or_else(|| {
        let [condition, on_true, on_false] = found.inputs(value, "Where")?;
        let keeps = found.weight(on_true).is_none();
        let (inner, fill) = if keeps { (on_true, on_false) } else { (on_false, on_true) };
        let masking = Masking::fill(condition, keeps, found.number(fill)?, found.weight(fill)?.dtype());
        under(found, inner, masking)
    })
}

fn scores(found: &mut Match, value: ValueId) -> Option<Scores> {
    let (product, scale) = found.scaled(value).unwrap_or((value, 1.0));
    let scaled =
        |found: &mut Match, side| found.scaled(side).filter(|(_, scale)| OPERAND_SCALES.contains(&scale.abs()));
    let [(q, q_scale), (transposed_k, k_scale)] = found
        .inputs(product, "MatMul")?
        .map(|side| found.optional(side, |found| scaled(found, side)).unwrap_or((side, 1.0)));
    (scale as f32).is_normal().then_some(Scores { q, transposed_k, query_scale: q_scale * k_scale, scale })
}

impl Attention {
    fn run(&self, frame: &Frame) -> Result<Outcome> {
        let (q, k, v) = (frame.get(self.scores.q)?, frame.get(self.scores.transposed_k)?, frame.get(self.v)?);
        let (rank, dtype, [keep, added]) = (q.rank(), q.dtype(), frame.masks());
        require!(
            (2..=4).contains(&rank) && k.rank() == rank && v.rank() == rank,
            "attention's operands do not have one rank from 2 to 4"
        );
        require!(is_trailing_axis(self.axis, 0, rank), "attention's softmax is not over the keys");
        require!(
            q.shape()[rank - 1].max(v.shape()[rank - 1]) <= MAX_HEAD_SIZE,
            "attention's heads are larger than 512"
        );
        // `Tensor::attention` would group the heads, where MatMul only broadcasts them.
        let [q_batch, k_batch, v_batch] = [q, k, v].map(|side| &side.shape()[..rank - 2]);
        require!(
            broadcasts_to(k_batch, q_batch) && v_batch == k_batch,
            "attention's queries are broadcast, or its keys and values are not broadcast alike"
        );
        let scores = [&q.shape()[..rank - 1], &k.shape()[rank - 1..]].concat();
        require!(
            keep.into_iter().chain(added).all(|mask| broadcasts_to(mask.shape(), &scores)),
            "attention's mask is larger than its scores"
        );
        require!(
            [k, v].into_iter().chain(added).all(|operand| operand.dtype() == dtype)
                && keep.is_none_or(|keep| keep.dtype() == DType::Bool)
                && self.casts.iter().all(|cast| [dtype, dtype.widened()].contains(cast)),
            "attention has casts other than from a half type to F32 and back"
        );

        let raised = |side: &Tensor| side.reshape([&[1, 1][..4 - rank], side.shape()].concat());
        let Scores { query_scale, scale, .. } = self.scores;
        let family =
            op::Attention { scale, query_scale, fill: self.fill, undefined_rows: self.undefined_rows, causal: false };
        let masks: Vec<&Tensor> = keep.into_iter().chain(added).collect();
        let result = raised(q)?.attend(&raised(k)?.transpose(-2, -1)?, &raised(v)?, &masks, family)?;
        result.reshape(&result.shape()[4 - rank..]).map(Outcome::Done)
    }
}

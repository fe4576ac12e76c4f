//! Matches attention that is written out: `MatMul(guard(Softmax(masks(scale(MatMul(scale(q), scale(kᵀ)))))), v)`. The
//! scales, the masks, the guard against NaN, casts around the softmax and the repetition of grouped heads are all optional.

use std::ops::RangeInclusive;

use super::fusion::Fusion;
use super::pattern::{Match, inputs_of};
use crate::DType;
use crate::onnx::graph::ValueId;
use crate::onnx::ops::fused::{FusedAttention, GroupedHeads, Mask, Masking, RepeatedHeads, Scores};
use crate::op::UndefinedRows;

/// The most consecutive casts, or masks, that are matched. No model is known to have more.
const MAX_REPEATS: usize = 3;
/// The magnitudes of the factors on `q` and on `k` that are fused. The op applies both factors to the queries, so they
/// must not make a query overflow, and their product must be a normal F32.
const OPERAND_SCALES: RangeInclusive<f64> = 1e-18..=1.0;

pub(super) fn rule(found: &mut Match, root: ValueId) -> Option<Fusion> {
    let [weights, v] = found.inputs(root, "MatMul")?;
    let mut casts = Vec::new();
    let weights = uncast(found, weights, &mut casts);
    let unguarded = found.attempt(|found| unguarded(found, weights));
    let weights = uncast(found, unguarded.unwrap_or(weights), &mut casts);
    let softmax = found.node(weights, "Softmax")?;
    // Before opset 13 a softmax covers every axis from this one on. For the last axis, which is the only one that the
    // fast path takes, that is the same.
    let axis = softmax.attributes.int_or("axis", if found.opset("Softmax")? < 13 { 1 } else { -1 }).ok()?;
    let [logits] = inputs_of(softmax)?;
    let logits = uncast(found, logits, &mut casts);
    let (scores, maskings) = masked(found, logits, MAX_REPEATS)?;
    let mask = (!maskings.is_empty()).then_some(Mask(maskings));
    let undefined_rows = if unguarded.is_some() { UndefinedRows::ZeroWeights } else { UndefinedRows::Nan };
    let grouped = found.attempt(|found| grouped_heads(found, scores.transposed_k, v));
    let (q, others) =
        (scores.q, grouped.map_or([scores.transposed_k, v], |it| it.sides.map(|side| side.expanded)).map(Some));
    let attention =
        FusedAttention { scores, v, grouped, axis, casts, fill: mask.as_ref().map_or(0.0, Mask::fill), undefined_rows };
    let mut fusion = Fusion::new(q, others, move |frame| attention.run(frame));
    (fusion.mask, fusion.half_result) = (mask, found.half_dtype(root));
    Some(fusion)
}

/// Matches keys and values whose heads are each repeated for a group of query heads, as `Reshape(Expand(x))`. The keys
/// are then transposed.
fn grouped_heads(found: &mut Match, transposed_k: ValueId, v: ValueId) -> Option<GroupedHeads> {
    let repeated = |found: &mut Match, merged: ValueId| {
        let [expanded, shape] = found.optional(merged, |found| found.inputs(merged, "Reshape"))?;
        found.is_computed_by(expanded, "Expand").then_some(RepeatedHeads { expanded, shape, merged })
    };
    let transpose = found.optional(transposed_k, |found| found.node(transposed_k, "Transpose"))?;
    transpose.attributes.ints("perm").ok()?.filter(|&perm| perm == [0, 1, 3, 2])?;
    Some(GroupedHeads { sides: [repeated(found, transpose.input(0)?)?, repeated(found, v)?] })
}

/// Skips back over float casts, and appends their target dtypes to `casts`.
fn uncast(found: &mut Match, mut value: ValueId, casts: &mut Vec<DType>) -> ValueId {
    for _ in 0..MAX_REPEATS {
        let Some((operand, dtype)) = found.float_cast(value) else { break };
        casts.push(dtype);
        value = operand;
    }
    value
}

/// Matches PyTorch's guard `Where(IsNaN(p), 0, p)`, which zeroes a row whose softmax is NaN, and returns `p`.
fn unguarded(found: &mut Match, value: ValueId) -> Option<ValueId> {
    let [is_nan, zero, weights] = found.inputs(value, "Where")?;
    found.exactly(zero, 0.0)?;
    (found.inputs(is_nan, "IsNaN")? == [weights]).then_some(weights)
}

/// Matches the scores under at most `most` masks. Returns them, and the masks in the order in which they are applied.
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
        let (bits, dtype) = (found.number(fill)?.to_bits(), found.weight(fill)?.dtype());
        under(found, inner, Masking::Fill { condition, keeps, bits, dtype })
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

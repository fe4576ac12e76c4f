//! Recognises attention, written out: `MatMul(guard(Softmax(masks(scale(MatMul(scale(q), scale(kᵀ)))))), v)`.

use super::fusion::{Frame, Fusion};
use super::mask::{Mask, Masking};
use super::pattern::{Match, inputs_of, is_trailing_axis};
use crate::onnx::graph::ValueId;
use crate::{DType, Result, Tensor};

/// The most casts or masks in a row that a model is known to have.
const MAX_REPEATS: usize = 3;
/// Larger heads are plain matrix products, for which matmul has the better kernels.
const MAX_HEAD_SIZE: usize = 512;

struct Attention {
    scores: Scores,
    v: ValueId,
    axis: i64,
    /// The targets of the casts round the softmax, the last first.
    casts: Vec<DType>,
}

struct Scores {
    q: ValueId,
    transposed_k: ValueId,
    scale: f64,
}

pub(super) fn rule(found: &mut Match, root: ValueId) -> Option<Fusion> {
    let [weights, v] = found.inputs(root, "MatMul")?;
    let mut casts = Vec::new();
    let weights = uncast(found, weights, &mut casts);
    let unguarded = found.attempt(|found| unguarded(found, weights));
    let softmax = found.node(unguarded.unwrap_or(weights), "Softmax")?;
    // Before opset 13 it covers every axis from this one on, which for the last is the same.
    let axis = softmax.attributes.int_or("axis", if found.opset() < 13 { 1 } else { -1 }).ok()?;
    let [logits] = inputs_of(softmax)?;
    let logits = uncast(found, logits, &mut casts);
    let (scores, maskings) = masked(found, logits, MAX_REPEATS)?;
    let mask = match maskings.is_empty() {
        true => None,
        false => Some(Mask::new(maskings, unguarded.is_some())?),
    };
    let (q, others) = (scores.q, [Some(scores.transposed_k), Some(v)]);
    let attention = Attention { scores, v, axis, casts };
    Some(Fusion::new(q, others, move |frame| attention.run(frame)).with_mask(mask))
}

fn uncast(found: &mut Match, mut value: ValueId, casts: &mut Vec<DType>) -> ValueId {
    for _ in 0..MAX_REPEATS {
        let Some((operand, dtype)) = found.float_cast(value) else { break };
        casts.push(dtype);
        value = operand;
    }
    value
}

/// `p`, of `Where(IsNaN(p), 0, p)`, which turns a fully masked row into zeros.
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
        let keeps = found.constant(on_true).is_none();
        let (inner, fill) = if keeps { (on_true, on_false) } else { (on_false, on_true) };
        let masking = Masking::fill(condition, keeps, found.number(fill)?, found.constant(fill)?.dtype());
        under(found, inner, masking)
    })
}

fn scores(found: &mut Match, value: ValueId) -> Option<Scores> {
    let (product, scale) = found.scaled(value).unwrap_or((value, 1.0));
    let [(q, q_scale), (transposed_k, k_scale)] = found
        .inputs(product, "MatMul")?
        .map(|side| found.optional(side, |found| found.scaled(side)).unwrap_or((side, 1.0)));
    Some(Scores { q, transposed_k, scale: scale * q_scale * k_scale })
}

impl Attention {
    fn run(&self, frame: &Frame) -> Result<Option<Tensor>> {
        let (q, k, v) = (frame.get(self.scores.q)?, frame.get(self.scores.transposed_k)?, frame.get(self.v)?);
        let (rank, dtype) = (q.rank(), q.dtype());
        let fits = (2..=4).contains(&rank)
            && [k, v].iter().all(|side| side.rank() == rank && !side.is_empty())
            && is_trailing_axis(self.axis, 0, rank)
            && [q, v].iter().all(|side| side.shape()[rank - 1] <= MAX_HEAD_SIZE)
            // `Tensor::attention` would group the heads, where MatMul only broadcasts them.
            && k.shape()[..rank - 2].iter().zip(q.shape()).all(|(&size, &wanted)| size == wanted || size == 1)
            && frame.mask().is_none_or(|mask| mask.rank() <= rank && mask.dtype() == dtype)
            && self.casts.iter().all(|cast| [dtype, dtype.widened()].contains(cast));
        if !fits {
            return Ok(None);
        }
        let raised = |side: &Tensor| side.reshape([&[1, 1][..4 - rank], side.shape()].concat());
        let mut options = crate::Attention::default().scale(self.scores.scale);
        if let Some(mask) = frame.mask() {
            options = options.mask(mask);
        }
        let result = raised(q)?.attention(&raised(k)?.transpose(-2, -1)?, &raised(v)?, options)?;
        result.reshape(&result.shape()[4 - rank..]).map(Some)
    }
}

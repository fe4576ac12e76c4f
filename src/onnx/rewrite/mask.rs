//! Turns what a graph does to attention's scores into the one additive mask that has the same effect.

use crate::onnx::graph::{Action, Node, ValueId};
use crate::onnx::ops::{Call, Operator};
use crate::{Axes, DType, Result, Tensor};

/// Added to any score, this or less gives itself, as if it had replaced the score.
const ABSORBING: f64 = -1e30;
/// In the place of a score, this or less has no weight beside any other score, and all such have the same weight.
const NEGLIGIBLE: f64 = -1e9;

/// One step on the scores.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Masking {
    Add(ValueId),
    /// Keeps the scores where the condition is `keeps`, and puts the number with these bits elsewhere.
    Fill {
        condition: ValueId,
        keeps: bool,
        bits: u64,
        dtype: DType,
    },
}

impl Masking {
    pub fn fill(condition: ValueId, keeps: bool, number: f64, dtype: DType) -> Self {
        Self::Fill { condition, keeps, bits: number.to_bits(), dtype }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Mask {
    steps: Vec<Masking>,
    /// Whether the graph wants zeros for a row that is all `-inf`. Without a guard, softmax gives NaN.
    guarded: bool,
}

impl Mask {
    /// `None` if adding a number cannot stand in for filling with it.
    pub fn new(steps: Vec<Masking>, guarded: bool) -> Option<Self> {
        // A later step would tell a merely negligible fill from the absorbing one that replaces it.
        let greatest_fill = if steps.len() == 1 { NEGLIGIBLE } else { ABSORBING };
        let fits = |step: &Masking| match *step {
            Masking::Add(_) => true,
            Masking::Fill { bits, dtype, .. } => dtype.is_float() && f64::from_bits(bits) <= greatest_fill,
        };
        steps.iter().all(fits).then_some(Self { steps, guarded })
    }

    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        self.steps.iter().map(|&(Masking::Add(operand) | Masking::Fill { condition: operand, .. })| operand)
    }

    pub fn into_node(self, output: ValueId) -> Node {
        let inputs = self.operands().map(Some).collect();
        let operator = Operator::new(move |call| self.compute(call));
        Node::new("AttentionMask", Action::Operator(operator), inputs, vec![Some(output)])
    }

    fn compute(&self, call: &Call) -> Result<Tensor> {
        let mut mask: Option<Tensor> = None;
        for (index, &step) in self.steps.iter().enumerate() {
            let operand = call.input(index)?;
            mask = Some(match (step, mask) {
                (Masking::Add(_), None) => operand.clone(),
                (Masking::Add(_), Some(mask)) => mask.add(operand)?,
                (Masking::Fill { keeps, bits, dtype, .. }, mask) => {
                    let kept = mask.map_or_else(|| Tensor::zeros([], dtype, call.device), Ok)?;
                    let fill = f64::from_bits(bits).min(ABSORBING);
                    if keeps { operand.where_cond(kept, fill) } else { operand.where_cond(fill, kept) }?
                }
            });
        }
        let mask = mask.map_or_else(|| call.input(0).cloned(), Ok)?;
        if self.guarded || mask.is_empty() || !mask.dtype().is_float() {
            return Ok(mask);
        }
        // Attention gives zeros for a row of `-inf`, and passes on a row of NaN.
        let greatest = if mask.rank() == 0 { mask.clone() } else { mask.max(Axes::keep(-1))? };
        greatest.broadcast_to(mask.shape())?.eq(f64::NEG_INFINITY)?.where_cond(f64::NAN, &mask)
    }
}

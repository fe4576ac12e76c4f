//! Combines the masks that a graph applies to attention's scores into the two that the attention op takes.
//!
//! The op computes `where(keep, score, fill) + added`. A `Where` cannot become part of `added`, because adding a large
//! negative number would not hide a score that is NaN, infinite or larger still. The combining is a node of its own, so
//! that all the layers of a model share its work.

use crate::onnx::graph::ValueId;
use crate::onnx::ops::OpCall;
use crate::{DType, Result, Tensor};

/// One `Add` or `Where` on the scores.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::onnx) enum Masking {
    Add(ValueId),
    /// A `Where` that keeps a score where the condition equals `keeps`, and elsewhere puts the f64 with these bits.
    Fill {
        condition: ValueId,
        keeps: bool,
        bits: u64,
        dtype: DType,
    },
}

/// One or more steps, in the order in which the graph applies them.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::onnx) struct Mask(pub Vec<Masking>);

impl Mask {
    /// The name of the node that computes a mask.
    pub const OP_TYPE: &str = "AttentionMask";

    /// Whether there is a `keep` tensor, and whether there is an `added` one. The mask's node outputs them in that
    /// order.
    pub fn parts(&self) -> [bool; 2] {
        let has_keep = self.0.iter().any(|step| matches!(step, Masking::Fill { .. }));
        [has_keep, !has_keep || self.0.len() > 1]
    }

    pub fn part_count(&self) -> usize {
        self.parts().into_iter().map(usize::from).sum()
    }

    /// The op's `fill`. With several steps it is 0, and `added` holds the score of each key that is not kept.
    pub fn fill(&self) -> f64 {
        if let [Masking::Fill { bits, .. }] = self.0[..] { f64::from_bits(bits) } else { 0.0 }
    }

    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        self.0.iter().map(|&(Masking::Add(operand) | Masking::Fill { condition: operand, .. })| operand)
    }

    pub fn compute(&self, call: &OpCall) -> Result<Vec<Tensor>> {
        let (mut keep, mut added): (Option<Tensor>, Option<Tensor>) = (None, None);
        for (index, &step) in self.0.iter().enumerate() {
            let operand = call.input(index)?;
            let Masking::Fill { keeps, bits, dtype, .. } = step else {
                // Two F16 masks that each hide a key with -65504 would sum to -inf, so the sum is in F32.
                let add = |earlier: Tensor| earlier.widened()?.add(operand.widened()?);
                added = Some(added.map_or_else(|| Ok(operand.clone()), add)?);
                continue;
            };
            let kept = if keeps { operand.clone() } else { operand.not()? };
            if self.0.len() > 1 {
                let earlier = added.map_or_else(|| Tensor::zeros([], dtype, call.device), Ok)?;
                added = Some(kept.where_cond(earlier, f64::from_bits(bits))?);
            }
            keep = Some(keep.map_or_else(|| Ok(kept.clone()), |keep| keep.and(&kept))?);
        }
        match (keep, added) {
            // The op uses one index for both tensors, so they need the same layout. `added` already has the full shape,
            // since every step has broadcast it.
            (Some(keep), Some(added)) => Ok(vec![keep.broadcast_to(added.shape())?.contiguous()?, added.contiguous()?]),
            (keep, added) => Ok(keep.into_iter().chain(added).collect()),
        }
    }
}

//! Runs a written-out attention as one attention op.

use super::{Frame, Outcome, broadcasts_to, is_trailing_axis, require};
use crate::onnx::graph::ValueId;
use crate::op::{self, UndefinedRows};
use crate::{DType, Result, Tensor};

/// Larger heads are plain matrix products, for which matmul has the better kernels.
const MAX_HEAD_SIZE: usize = 512;

pub(in crate::onnx) struct FusedAttention {
    pub scores: Scores,
    pub v: ValueId,
    pub axis: i64,
    /// The targets of the casts round the softmax, the last first.
    pub casts: Vec<DType>,
    /// The score of a key that a `Where` hides.
    pub fill: f64,
    pub undefined_rows: UndefinedRows,
}

pub(in crate::onnx) struct Scores {
    pub q: ValueId,
    pub transposed_k: ValueId,
    /// The product of the factors before the `MatMul`.
    pub query_scale: f64,
    /// The factor after it.
    pub scale: f64,
}

impl FusedAttention {
    pub fn run(&self, frame: &Frame) -> Result<Outcome> {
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

//! Runs a written-out attention as one attention op.

use super::{Frame, Outcome, broadcasts_to, is_trailing_axis, require};
use crate::onnx::graph::ValueId;
use crate::op::{self, UndefinedRows};
use crate::{DType, Result, Tensor};

/// Larger heads are left to matmul, whose kernels suit them better. The bound was chosen by reasoning.
const MAX_HEAD_SIZE: usize = 512;

/// A matched `MatMul(Softmax(scores), v)`. The masks are in the [`Frame`].
pub(in crate::onnx) struct FusedAttention {
    pub scores: Scores,
    pub v: ValueId,
    /// The axis of the softmax.
    pub axis: i64,
    /// The target dtypes of the casts before and after the softmax.
    pub casts: Vec<DType>,
    /// The score of a key that a `Where` hides.
    pub fill: f64,
    pub undefined_rows: UndefinedRows,
}

/// `MatMul(q * query_scale, transposed_k) * scale`.
pub(in crate::onnx) struct Scores {
    pub q: ValueId,
    pub transposed_k: ValueId,
    /// The product of the constant factors on `q` and on `k`.
    pub query_scale: f64,
    /// The constant factor on the result of the `MatMul`.
    pub scale: f64,
}

impl FusedAttention {
    pub fn run(&self, frame: &Frame) -> Result<Outcome> {
        let (q, k, v) = (frame.get(self.scores.q)?, frame.get(self.scores.transposed_k)?, frame.get(self.v)?);
        let (rank, dtype, [keep, added]) = (q.rank(), frame.fused.half_result.unwrap_or(v.dtype()), frame.masks());
        require!(
            (2..=4).contains(&rank) && k.rank() == rank && v.rank() == rank,
            "attention's operands do not have one rank from 2 to 4"
        );
        require!(is_trailing_axis(self.axis, 0, rank), "attention's softmax is not over the keys");
        require!(
            q.shape()[rank - 1].max(v.shape()[rank - 1]) <= MAX_HEAD_SIZE,
            "attention's heads are larger than 512"
        );
        // The attention op would share key heads among query heads, whereas `MatMul` only broadcasts an axis of size 1.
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
        let operands = [q, k, v].into_iter().chain(added).map(Tensor::dtype);
        require!(
            operands.clone().chain(self.casts.iter().copied()).all(|other| [dtype, dtype.widened()].contains(&other))
                && keep.is_none_or(|keep| keep.dtype() == DType::Bool),
            "attention has casts other than from a half type to F32 and back"
        );

        // If one of q, k and v is F32, all are widened. The mask alone may be F32, as a sum of two F16 masks is.
        let op_dtype = operands.take(3).max_by_key(|dtype| dtype.size()).unwrap_or(dtype);
        let rank_4 = |side: &Tensor| side.reshape([&[1, 1][..4 - rank], side.shape()].concat());
        let [q, k, v] = [rank_4(q)?, rank_4(k)?.transpose(-2, -1)?, rank_4(v)?].map(|side| side.cast(op_dtype));
        let added =
            added.map(|added| added.cast(if op_dtype == dtype { added.dtype() } else { op_dtype })).transpose()?;
        let Scores { query_scale, scale, .. } = self.scores;
        let family =
            op::Attention { scale, query_scale, fill: self.fill, undefined_rows: self.undefined_rows, causal: false };
        let masks: Vec<&Tensor> = keep.into_iter().chain(&added).collect();
        let result = q?.attend(&k?, &v?, &masks, family)?;
        result.reshape(&result.shape()[4 - rank..])?.cast(dtype).map(Outcome::Done)
    }
}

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
    /// If this is there, the pattern includes the nodes that compute `v` and the transposed keys from it.
    pub grouped: Option<GroupedHeads>,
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

/// Keys and values that the graph copies for each query head of a group. The attention op shares them instead.
#[derive(Clone, Copy)]
pub(in crate::onnx) struct GroupedHeads {
    /// The keys and the values.
    pub sides: [RepeatedHeads; 2],
}

/// `merged = Reshape(expanded, shape)`, where an `Expand` computes `expanded`.
#[derive(Clone, Copy)]
pub(in crate::onnx) struct RepeatedHeads {
    pub expanded: ValueId,
    pub shape: ValueId,
    pub merged: ValueId,
}

impl RepeatedHeads {
    /// The heads before they were repeated, if that is what the nodes do, and they give one head for each of `q`'s.
    fn distinct(&self, frame: &Frame, q: &Tensor) -> Result<Option<Tensor>> {
        let expanded = frame.get(self.expanded)?;
        let (&[batch, heads, group, keys, size], &[_, query_heads, _, _]) = (expanded.shape(), q.shape()) else {
            return Ok(None);
        };
        let (asked, merged) = (frame.integers(self.shape)?, [batch, heads * group, keys, size].map(|size| size as i64));
        // One size may be left for the `Reshape` to infer.
        let differing = Vec::from_iter(asked.iter().zip(merged).filter(|&(&asked, size)| asked != size));
        let merges_heads = asked.len() == 4 && matches!(differing[..], [] | [(-1, _)]);
        let is_repeated = merges_heads && expanded.layout().strides[2] == 0 && heads * group == query_heads;
        is_repeated.then(|| expanded.narrow(2, 0, 1)?.squeeze(2)).transpose()
    }
}

impl FusedAttention {
    /// The transposed keys and the values, and whether each of their heads serves a group of query heads.
    fn keys_and_values(&self, frame: &mut Frame, q: &Tensor) -> Result<([Tensor; 2], bool)> {
        let Some(GroupedHeads { sides: [k, v] }) = self.grouped else {
            return Ok(([frame.get(self.scores.transposed_k)?.clone(), frame.get(self.v)?.clone()], false));
        };
        if let (Some(k), Some(v)) = (k.distinct(frame, q)?, v.distinct(frame, q)?)
            && k.shape()[1] == v.shape()[1]
        {
            return Ok(([k.transpose(2, 3)?, v], true));
        }
        frame.set(k.merged, frame.run(k.merged)?);
        Ok(([frame.run(self.scores.transposed_k)?, frame.run(v.merged)?], false))
    }

    pub fn run(&self, frame: &mut Frame) -> Result<Outcome> {
        let q = frame.get(self.scores.q)?;
        let ([k, v], is_grouped) = &self.keys_and_values(frame, q)?;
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
        let broadcast_axes = rank - 2 - usize::from(*is_grouped);
        require!(
            broadcasts_to(&k_batch[..broadcast_axes], &q_batch[..broadcast_axes]) && v_batch == k_batch,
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

//! Scaled dot-product attention, with grouped queries, masks and causal masking.

mod matrices;
mod plan;
mod teams;

use arrayvec::ArrayVec;

use super::{Kind, Op, Spec};
use crate::error::{ensure, error};
use crate::layout::{Layout, Shape, checked_shape};
use crate::{DType, Result};

const NAME: &str = "attention";
/// The largest head size, which keeps the work on one tile of keys within an invocation's loop budget.
const MAX_HEAD_SIZE: usize = 32_768;

/// The inputs are `q` as `[batch, key heads, group, queries, size]`, `k` and `v` as `[batch, key heads, group, keys, size]`
/// with stride 0 along the group, and up to two masks as `[batch, key heads, group, queries, keys]`. Of two masks the
/// first is Bool and the second a float, and they have the same strides. A float mask has the dtype of `q`, or is F32
/// for F16 and BF16. The output is `[batch, heads, queries, size of v]`, dense in that order or with the heads and the
/// queries swapped.
///
/// A score is `where(Bool mask, (q * query_scale) · k * scale, fill) + float mask`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    /// With this, query `i` sees the keys up to `i + keys - queries`.
    pub causal: bool,
    pub scale: f64,
    /// A factor for the queries. Unlike `scale` it is applied before the product, which might otherwise overflow.
    pub query_scale: f64,
    /// The score of a key that the Bool mask hides.
    pub fill: f64,
    pub undefined_rows: UndefinedRows,
}

/// What a query gives if its softmax is undefined: all of its scores are -inf, or one is NaN or +inf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UndefinedRows {
    /// Zeros if all of its scores are -inf, and otherwise NaN.
    ZerosIfHidden = 0,
    /// NaN, as a separate softmax and matmul give.
    Nan = 1,
    /// The values' sum with weights of 0, which is NaN only in a column that has a value that is not finite.
    ZeroWeights = 2,
}

impl Attention {
    /// What `Tensor::attention` computes.
    pub fn new(causal: bool, scale: f64) -> Self {
        Self { causal, scale, query_scale: 1.0, fill: f64::NEG_INFINITY, undefined_rows: UndefinedRows::ZerosIfHidden }
    }

    /// Whether the value of a hidden key is left out, rather than multiplied by a weight of 0. The two differ when the
    /// value is not finite: `Tensor::attention` leaves it out, but a model's separate softmax and matmul give NaN.
    pub fn skips_hidden_values(&self) -> bool {
        self.undefined_rows == UndefinedRows::ZerosIfHidden
    }

    /// Checks the operands and makes the op. If there are two masks, they must be contiguous and have the same shape.
    pub fn into_op(self, [q, k, v]: [&Spec; 3], masks: &[&Spec]) -> Result<Op> {
        q.expect_float(NAME)?;
        k.expect_dtype(NAME, q.dtype)?;
        v.expect_dtype(NAME, q.dtype)?;
        let refuse = |why: &str| {
            error!(Shape, "{NAME}: q {:?}, k {:?} and v {:?} do not fit: {why}", q.shape(), k.shape(), v.shape())
        };
        let (&[batch, heads, queries, size], &[k_batch, key_heads, keys, k_size], &[.., value_size]) =
            (&q.shape()[..], &k.shape()[..], &v.shape()[..])
        else {
            return Err(refuse("each must be [batch, heads, length, size]"));
        };
        if v.shape()[..] != [k_batch, key_heads, keys, value_size] {
            return Err(refuse("k and v must have the same batch, heads and length"));
        } else if size != k_size {
            return Err(refuse("q and k must have the same size along the last axis"));
        } else if k_batch != batch && k_batch != 1 {
            return Err(refuse("the batch of k and v must be that of q, or 1"));
        } else if !heads.is_multiple_of(key_heads) {
            return Err(refuse("the heads of q must be a multiple of those of k and v"));
        }
        ensure!(
            size <= MAX_HEAD_SIZE,
            Unsupported,
            "{NAME}: the head size {size} is past {MAX_HEAD_SIZE}; use matmul and softmax"
        );
        let scale = self.scale;
        ensure!(scale.is_finite(), InvalidArgument, "{NAME}: the scale must be a finite number, not {scale}");

        let group = heads / key_heads.max(1);
        let grouped = |spec: &Spec, layout: &Layout, per_query_head: bool| {
            let shape = Shape::from_iter([batch, key_heads, group, layout.shape[2], layout.shape[3]]);
            let (batch_stride, stride) = (if layout.shape[0] == 1 { 0 } else { layout.strides[0] }, layout.strides[1]);
            let head_strides = if per_query_head { [stride * group as isize, stride] } else { [stride, 0] };
            let strides = [batch_stride, head_strides[0], head_strides[1], layout.strides[2], layout.strides[3]]
                .into_iter()
                .collect();
            spec.viewed(Layout { shape, strides, offset: layout.offset })
        };
        let mut inputs = ArrayVec::<_, 5>::new();
        inputs.extend([grouped(q, &q.layout, true), grouped(k, &k.layout, false), grouped(v, &v.layout, false)]);
        for mask in masks {
            if ![DType::Bool, q.dtype.widened()].contains(&mask.dtype) {
                mask.expect_dtype("attention: a mask that is not Bool", q.dtype)?;
            }
            let scores = Shape::from_iter([batch, heads, queries, keys]);
            inputs.push(grouped(mask, &mask.layout.broadcast_to("attention: the mask", &scores)?, true));
        }
        let output = Spec::dense(q.dtype, checked_shape(NAME, &[batch, heads, queries, value_size])?);
        Ok(Op::new(NAME, inputs, [output], Kind::Attention(self)))
    }

    /// The positions among the op's inputs of the Bool mask and of the float mask.
    pub fn masks(op: &Op) -> [Option<usize>; 2] {
        let find = |is_bool| (3..op.inputs.len()).find(|&input| (op.inputs[input].dtype == DType::Bool) == is_bool);
        [find(true), find(false)]
    }

    /// What to add to an element's index in the first mask to get its index in the last. A negative shift wraps.
    pub fn last_mask_shift(op: &Op) -> usize {
        if let [_, _, _, first, last] = &op.inputs[..] {
            last.layout.offset.wrapping_sub(first.layout.offset)
        } else {
            0
        }
    }
}

//! Scaled dot-product attention, and its options.

use arrayvec::ArrayVec;

use super::{Tensor, run};
use crate::layout::Layout;
use crate::{Result, op};

/// The memory order `[batch, length, heads, size]`, in which linear layers produce and consume the heads.
const BY_POSITION: [usize; 4] = [0, 2, 1, 3];

/// The options of [`Tensor::attention`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention {
    causal: bool,
    mask: Option<Tensor>,
    scale: Option<f64>,
}

impl Attention {
    /// Each query sees only the keys up to its own. The last query is aligned with the last key, as a KV cache needs.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// A mask that broadcasts to `[batch, heads, queries, keys]`. With a Bool mask, a query attends to the keys where
    /// it is true. A float mask is added to the scores. It has the dtype of the queries, or is F32 for F16 and BF16.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// What the scores are multiplied by, in place of `1 / sqrt(size)`.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }
}

impl Tensor {
    /// `softmax(q kᵀ · scale) v`, for tensors of `[batch, heads, length, size]`, without storing the scores.
    ///
    /// `k` and `v` may have fewer heads, each of which then serves a group of query heads. A query that may attend
    /// to nothing gives zeros. The value of a hidden key never reaches the result, even if it is NaN.
    /// In F16 and BF16, a GPU may round the probabilities to that dtype before it multiplies them by `v`.
    ///
    /// ```
    /// # use wgtensor::{Attention, DType, Device, Tensor};
    /// let device = Device::auto()?;
    /// let q = Tensor::zeros([1, 1, 2, 1], DType::F32, &device)?;
    /// let v = Tensor::from_slice(&[2.0_f32, 4.0], [1, 1, 2, 1], &device)?;
    /// assert_eq!(q.attention(&q, &v, Attention::default().causal(true))?.to_vec::<f32>()?, [2.0, 3.0]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn attention(&self, k: &Tensor, v: &Tensor, options: Attention) -> Result<Tensor> {
        let size = self.shape().last().map_or(1, |&size| size.max(1));
        let family = op::Attention::new(options.causal, options.scale.unwrap_or(1.0 / (size as f64).sqrt()));
        self.attend(k, v, options.mask.as_ref().as_slice(), family)
    }

    /// Attention with every option of the op. The masks are as [`op::Attention::into_op`] takes them.
    pub(crate) fn attend(&self, k: &Tensor, v: &Tensor, masks: &[&Tensor], family: op::Attention) -> Result<Tensor> {
        let mask_specs: ArrayVec<_, 2> = masks.iter().map(|mask| &mask.spec).collect();
        let mut op = family.into_op([&self.spec, &k.spec, &v.spec], &mask_specs)?;
        // A result in the queries' order lets a model join the heads again without a copy.
        if self.layout().strides[2] > self.layout().strides[1] {
            let output = &mut op.outputs[0].layout;
            *output = Layout::dense_in_order(output.shape.clone(), &BY_POSITION);
        }
        run(op, &[self, k, v].into_iter().chain(masks.iter().copied()).collect::<ArrayVec<_, 5>>())
    }
}

//! `matmul` and `linear`: the checks of their arguments, before `product.rs` does the work.

use super::Tensor;
use crate::error::ensure;
use crate::layout::broadcast_shapes;
use crate::op::Epilogue;
use crate::{DType, Result};

impl Tensor {
    /// The product of the last two axes, with the others broadcast. A side of rank 1 is a vector, as in NumPy.
    ///
    /// ```
    /// # use wgtensor::{Device, Tensor};
    /// let a = Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 4.0], [2, 2], &Device::auto()?)?;
    /// assert_eq!(a.matmul(&a.transpose(0, 1)?)?.to_vec::<f32>()?, [5.0, 11.0, 11.0, 25.0]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn matmul(&self, other: &Tensor) -> Result<Tensor> {
        let op = "matmul";
        other.spec.expect_dtype(op, self.dtype())?;
        let (left, right) = (self.shape(), other.shape());
        ensure!(
            !left.is_empty() && !right.is_empty(),
            Shape,
            "{op}: cannot multiply {left:?} by {right:?}; for a number, use `mul`"
        );
        let inner = [left[left.len() - 1], right[right.len().saturating_sub(2)]];
        ensure!(
            inner[0] == inner[1],
            Shape,
            "{op}: cannot multiply {left:?} by {right:?}: the inner sizes {} and {} differ",
            inner[0],
            inner[1]
        );
        let batches = [left, right].map(|shape| &shape[..shape.len().saturating_sub(2)]);
        ensure!(
            broadcast_shapes(op, batches[0], batches[1]).is_ok(),
            Shape,
            "{op}: cannot multiply {left:?} by {right:?}: the batch sizes {:?} and {:?} do not broadcast",
            batches[0],
            batches[1]
        );
        if other.rank() == 1 {
            return self.product(op, &other.unsqueeze(1)?, Epilogue::NONE)?.squeeze(-1);
        }
        self.product(op, other, Epilogue::NONE)
    }

    /// `x` times the transposed `weight` of `[out, in]`, plus `bias` of `[out]`.
    ///
    /// An F32 input also takes an F16 or BF16 weight and bias, and gives F32.
    pub fn linear(&self, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let op = "linear";
        self.spec.expect_float(op)?;
        for parameter in [weight].into_iter().chain(bias) {
            if self.dtype() != DType::F32 || parameter.dtype().widened() != DType::F32 {
                parameter.spec.expect_dtype(op, self.dtype())?;
            }
        }
        ensure!(
            weight.rank() == 2 && self.shape().last() == weight.shape().last(),
            Shape,
            "{op}: the weight {:?} does not fit the input {:?}; it must be [out, in], where `in` is the input's last size",
            weight.shape(),
            self.shape()
        );
        let (outputs, given) = (&weight.shape()[..1], bias.map(Tensor::shape));
        ensure!(
            given.is_none_or(|given| given == outputs),
            Shape,
            "{op}: the bias must be {outputs:?} for the weight {:?}, not {:?}",
            weight.shape(),
            given.unwrap_or_default()
        );
        self.product(op, &weight.transpose(0, 1)?, Epilogue { bias, ..Epilogue::NONE })
    }
}

//! Matrix products.

use arrayvec::ArrayVec;

use super::{Tensor, run};
use crate::error::ensure;
use crate::layout::{Shape, broadcast_shapes};
use crate::op::{Epilogue, Matmul};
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

    /// `other` has rank 2 or more, and the inner sizes agree.
    pub(crate) fn product(&self, name: &'static str, other: &Tensor, epilogue: Epilogue<&Tensor>) -> Result<Tensor> {
        if self.rank() == 1 {
            return self.unsqueeze(0)?.product(name, other, epilogue)?.squeeze(-2);
        }
        // The CPU has no kernel for these in F64, where applying them afterwards rounds no differently.
        if self.dtype() == DType::F64
            && let Some(activation) = epilogue.activation.map(|function| function.op)
            && activation != "relu"
        {
            let biased = self.product(name, other, Epilogue { bias: epilogue.bias, ..Epilogue::NONE })?;
            let result = biased.apply(activation, &[])?;
            return epilogue
                .residual
                .map_or(Ok(result.clone()), |added| result.add(added.broadcast_to(result.shape())?));
        }
        // A batch against one matrix is one taller product, which fills tiles better and reads that matrix once.
        let (leading, inner) = self.shape().split_at(self.rank() - 1);
        let tall = |side: &Tensor, columns: usize| {
            side.layout()
                .reshape(&[leading.iter().product(), columns].into_iter().collect())
                .map(|tall| side.viewed(tall))
        };
        if let (3.., &[_, columns]) = (self.rank(), other.shape())
            && let Some(left) = tall(self, inner[0])
        {
            let shape: Shape = leading.iter().copied().chain([columns]).collect();
            let residual =
                epilogue.residual.filter(|added| added.shape() == &shape[..]).and_then(|added| tall(added, columns));
            if residual.is_some() == epilogue.residual.is_some() {
                return left.product(name, other, Epilogue { residual: residual.as_ref(), ..epilogue })?.reshape(shape);
            }
        }
        let part_len = self.bindable_len(self.rank() - 1).min(other.bindable_len(other.rank() - 2));
        if part_len < inner[0] {
            return self.product_in_parts(name, other, part_len, epilogue);
        }
        let inputs: ArrayVec<&Tensor, 4> =
            [self, other].into_iter().chain(epilogue.bias).chain(epilogue.residual).collect();
        run(Matmul::op(name, &self.spec, &other.spec, epilogue.map(|operand| &operand.spec))?, &inputs)
    }

    /// The same weight, kept only in the form that the device multiplies it in, if it has one.
    #[cfg(feature = "onnx")]
    pub(crate) fn into_packed(self, role: crate::op::Role) -> Result<Tensor> {
        let (device, plain) = (self.device(), self.storage.buffer(crate::device::Waiting::Allowed)?);
        if plain.bytes != self.spec.bytes() || !self.layout().is_contiguous() {
            return Ok(self);
        }
        let packed = device.packed_only(plain, &self.spec, role)?;
        Ok(packed.map(|buffer| Tensor::from_buffer(buffer, self.spec.clone(), device)).unwrap_or(self))
    }

    /// How many positions of a product's inner axis the device can bind. It cuts the other axes by itself.
    fn bindable_len(&self, axis: usize) -> usize {
        let (limit, size) = (self.device().max_binding_bytes(), self.dtype().size() as u64);
        let window = self.spec.window();
        if window.end - window.start <= limit {
            return usize::MAX;
        }
        // Half of a binding is left for the other axes.
        let step = self.layout().strides[axis].unsigned_abs() as u64 * size;
        (limit / 2).checked_div(step).map_or(usize::MAX, |len| len.max(1) as usize)
    }

    /// The sum of the products of parts of the inner axis, rounded once.
    fn product_in_parts(
        &self,
        name: &'static str,
        other: &Tensor,
        part_len: usize,
        epilogue: Epilogue<&Tensor>,
    ) -> Result<Tensor> {
        let inner = self.shape()[self.rank() - 1];
        let part = |start: usize| {
            let len = part_len.min(inner - start);
            let left = self.narrow(-1, start, len)?;
            let left = if self.dtype().is_float() { left.widened()? } else { left };
            left.product(name, &other.narrow(-2, start, len)?, Epilogue::NONE)
        };
        let mut sum = (part_len..inner).step_by(part_len).try_fold(part(0)?, |sum, start| sum.add(part(start)?))?;
        if let Some(bias) = epilogue.bias {
            sum = sum.add(bias.widened()?)?;
        }
        if let Some(op) = epilogue.activation.map(|function| function.op) {
            sum = sum.apply(op, &[])?;
        }
        if let Some(residual) = epilogue.residual {
            sum = sum.add(residual.broadcast_to(sum.shape())?.widened()?)?;
        }
        sum.cast(self.dtype())?.eval()
    }
}

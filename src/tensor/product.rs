//! Turns a checked product and its epilogue into ops: usually one, and several where a device could not bind that.

use arrayvec::ArrayVec;

use super::{Tensor, run};
use crate::layout::Shape;
use crate::op::{Epilogue, Matmul};
use crate::{DType, Result};

impl Tensor {
    /// `other` has rank 2 or more, and the inner sizes agree.
    pub(crate) fn product(&self, name: &'static str, other: &Tensor, epilogue: Epilogue<&Tensor>) -> Result<Tensor> {
        if self.rank() == 1 {
            return self.unsqueeze(0)?.product(name, other, epilogue)?.squeeze(-2);
        }
        // The CPU has no kernel for these in F64, where applying them afterwards rounds no differently.
        if self.dtype() == DType::F64 && epilogue.activation.is_some_and(|function| function.op != "relu") {
            let biased = self.product(name, other, Epilogue { bias: epilogue.bias, ..Epilogue::NONE })?;
            return biased.followed_by(Epilogue { bias: None, ..epilogue });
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
    ///
    /// `Op::windows` cuts the other axes. It cannot cut this one, since its pieces share no temporary to sum in.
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
        let sum = (part_len..inner).step_by(part_len).try_fold(part(0)?, |sum, start| sum.add(part(start)?))?;
        sum.followed_by(epilogue)?.cast(self.dtype())?.eval()
    }

    /// The epilogue as elementwise ops, on a product in the dtype that it is computed in.
    fn followed_by(mut self, epilogue: Epilogue<&Tensor>) -> Result<Tensor> {
        if let Some(bias) = epilogue.bias {
            self = self.add(bias.widened()?)?;
        }
        if let Some(function) = epilogue.activation {
            self = self.apply(function.op, &[])?;
        }
        if let Some(residual) = epilogue.residual {
            self = self.add(residual.broadcast_to(self.shape())?.widened()?)?;
        }
        Ok(self)
    }
}

//! Runs a float, integer or quantised matmul whose arguments have been checked, with its epilogue.

use arrayvec::ArrayVec;

use super::{Tensor, run};
use crate::op::{Epilogue, Matmul, Op, ProductSum, QuantizationParams, QuantizedMatmul, Spec};
use crate::{DType, Result};

impl Tensor {
    /// `self` times `other`, and then the epilogue. `other` has rank 2 or more, and the inner sizes agree.
    pub(crate) fn product(&self, name: &'static str, other: &Tensor, epilogue: Epilogue<&Tensor>) -> Result<Tensor> {
        if self.rank() == 1 {
            return self.unsqueeze(0)?.product(name, other, epilogue)?.squeeze(-2);
        }
        let op = Matmul::op(name, &self.spec, &other.spec, epilogue.map(|operand| &operand.spec))?;
        let Some(blocks) = self.inner_blocks(other, usize::MAX) else {
            return run_product(op, [self, other].into_iter().chain(epilogue.operands()));
        };
        let widened = |left: Tensor| if left.dtype().is_float() { left.widened() } else { Ok(left) };
        let sum = sum_of(blocks, |left, right| widened(left)?.product(name, &right, Epilogue::NONE))?;
        sum.finish_product(epilogue, self.dtype())
    }

    /// The exact product of two tensors of 8-bit matrices, as [`QuantizedMatmul::op`] describes it.
    pub(crate) fn quantized_product(
        &self,
        other: &Tensor,
        quantization: QuantizationParams<&Tensor>,
        epilogue: Epilogue<&Tensor>,
    ) -> Result<Tensor> {
        let (specs, added) = (quantization.map(|operand| &operand.spec), epilogue.map(|operand| &operand.spec));
        let op = QuantizedMatmul::op(&self.spec, &other.spec, specs, added)?;
        // The op's shaders widen each side to I32 in a temporary, which the device must be able to bind.
        let lines = self.len().max(other.len()) / self.shape()[self.rank() - 1];
        let widenable = self.device().max_binding_bytes() / (DType::I32.size() * lines) as u64;
        let QuantizationParams { zeros, scale } = quantization;
        let Some(blocks) = self.inner_blocks(other, widenable.try_into().unwrap_or(usize::MAX)) else {
            let inputs = [self, other].into_iter().chain(epilogue.operands());
            return run_product(op, inputs.chain(zeros.into_iter().flatten()).chain(scale));
        };
        let unscaled = QuantizationParams { zeros, scale: None };
        let sum = sum_of(blocks, |left, right| left.quantized_product(&right, unscaled, Epilogue::NONE))?;
        let Some(scale) = scale else { return Ok(sum) };
        sum.cast(DType::F32)?.mul(scale.broadcast_to(sum.shape())?)?.finish_product(epilogue, DType::F32)
    }

    /// The two sides cut along the inner axis into blocks that the device can bind, of at most `max_len` positions.
    /// It is `None` when one block would do, which is nearly always.
    ///
    /// The device cuts an op along its other axes by itself, in `Op::cut_for_binding`. The inner axis is cut here, into whole
    /// products, because then one running sum is enough. Split-K would keep every block's result until the end.
    fn inner_blocks(&self, other: &Tensor, max_len: usize) -> Option<impl Iterator<Item = Result<[Tensor; 2]>>> {
        let (left_axis, right_axis) = (self.rank() - 1, other.rank() - 2);
        let inner = self.shape()[left_axis];
        let block_len = self.bindable_len(left_axis).min(other.bindable_len(right_axis)).min(max_len).max(1);
        let block = move |start: usize| {
            let len = block_len.min(inner - start);
            Ok([self.narrow(-1, start, len)?, other.narrow(-2, start, len)?])
        };
        (block_len < inner).then(|| (0..inner).step_by(block_len).map(block))
    }

    /// How many positions along `axis` fit one binding, with half of it left for the other axes.
    fn bindable_len(&self, axis: usize) -> usize {
        let (limit, range) = (self.device().max_binding_bytes(), self.spec.binding_range());
        if range.end - range.start <= limit {
            return usize::MAX;
        }
        let stride_bytes = self.layout().strides[axis].unsigned_abs() as u64 * self.dtype().size() as u64;
        (limit / 2).checked_div(stride_bytes).map_or(usize::MAX, |len| len as usize)
    }

    /// Applies the epilogue to a product's sums, and rounds the result to `dtype`.
    fn finish_product(&self, epilogue: Epilogue<&Tensor>, dtype: DType) -> Result<Tensor> {
        let output = Spec::dense(dtype, self.spec.shape().clone());
        let op = ProductSum::op(&self.spec, 1, epilogue.map(|operand| &operand.spec), output);
        run(op, &[self].into_iter().chain(epilogue.operands()).collect::<ArrayVec<_, 3>>())
    }
}

fn run_product<'a>(mut op: Op, inputs: impl Iterator<Item = &'a Tensor>) -> Result<Tensor> {
    let layout = op.outputs[0].layout.clone();
    op.fold_batch_into_rows();
    let mut copies = ArrayVec::<(usize, Tensor), 2>::new();
    let mut inputs: ArrayVec<&Tensor, { Op::MAX_INPUTS }> = inputs.collect();
    for input in op.inputs_to_copy_for_folding() {
        copies.push((input, inputs[input].viewed(op.inputs[input].layout.clone()).contiguous()?));
    }
    if !copies.is_empty() {
        copies.iter().for_each(|(input, copy)| (inputs[*input], op.inputs[*input]) = (copy, copy.spec.clone()));
        op.fold_batch_into_rows();
    }
    let mut result = run(op, &inputs)?;
    result.spec.layout = layout;
    Ok(result)
}

/// The sum of the blocks' products. There are at least two blocks.
fn sum_of(
    blocks: impl Iterator<Item = Result<[Tensor; 2]>>,
    multiply: impl Fn(Tensor, Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let products = blocks.map(|block| block.and_then(|[left, right]| multiply(left, right)));
    products.reduce(|sum, product| sum?.add(product?)).unwrap_or_else(|| unreachable!("there are several blocks"))
}

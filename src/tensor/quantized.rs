//! What ONNX's quantised operators need of a tensor.

use super::{Tensor, run};
use crate::Result;
use crate::op::{Epilogue, Quantization, QuantizedMatmul};

impl Tensor {
    /// As [`QuantizedMatmul::op`].
    pub(crate) fn quantized_product(
        &self,
        other: &Tensor,
        quantization: Quantization<&Tensor>,
        epilogue: Epilogue<&Tensor>,
    ) -> Result<Tensor> {
        // A batch against one matrix is one taller product, which fills tiles better and reads that matrix once.
        if let (&[ref leading @ .., inner], &[_, columns]) = (self.shape(), other.shape())
            && leading.len() > 1
            && let shape = [leading, &[columns]].concat()
            && quantization.zeros[0].is_none_or(|zero| zero.len() == 1)
            && epilogue.residual.is_none_or(|added| added.shape() == shape)
        {
            let tall = |side: &Tensor, len: usize| side.reshape([side.len() / len, len]);
            let residual = epilogue.residual.map(|added| tall(added, columns)).transpose()?;
            let zero = quantization.zeros[0].map(|zero| zero.reshape([])).transpose()?;
            let quantization = Quantization { zeros: [zero.as_ref(), quantization.zeros[1]], ..quantization };
            let epilogue = Epilogue { residual: residual.as_ref(), ..epilogue };
            return tall(self, inner)?.quantized_product(other, quantization, epilogue)?.reshape(shape);
        }
        let (specs, added) = (quantization.map(|operand| &operand.spec), epilogue.map(|operand| &operand.spec));
        let Quantization { zeros: [left_zero, right_zero], scale } = quantization;
        let inputs = [Some(self), Some(other), epilogue.bias, epilogue.residual, left_zero, right_zero, scale];
        run(QuantizedMatmul::op(&self.spec, &other.spec, specs, added)?, &Vec::from_iter(inputs.into_iter().flatten()))
    }
}

//! Runs a `MatMulInteger`, its scale and its epilogue as one op.

use super::product::{RESIDUAL_DOES_NOT_FIT, matmul_shape};
use super::{Frame, Outcome, broadcasts_to, require};
use crate::onnx::graph::ValueId;
use crate::onnx::ops::quantize::IntegerProduct;
use crate::op::{Epilogue, Function};
use crate::{DType, Result, Tensor};

/// `activation(cast(MatMulInteger(sides, zeros)) * scale + bias) + residual`.
#[derive(Clone, Copy)]
pub(in crate::onnx) struct ScaledProduct {
    pub sides: [ValueId; 2],
    pub zeros: [Option<ValueId>; 2],
    pub scale: ValueId,
    pub bias: Option<ValueId>,
    pub activation: Option<&'static str>,
    pub residual: Option<ValueId>,
}

impl ScaledProduct {
    pub fn run(&self, frame: &Frame) -> Result<Outcome> {
        let product = IntegerProduct {
            sides: [frame.get(self.sides[0])?, frame.get(self.sides[1])?],
            zeros: [frame.optional(self.zeros[0])?, frame.optional(self.zeros[1])?],
        };
        let [a, b] = product.sides;
        require!(
            product.suits_the_8_bit_op(),
            "the integer product is not of matrices, or a zero point is not one for each row or column"
        );
        let (scale, bias, shape) =
            (frame.get(self.scale)?, frame.optional(self.bias)?, matmul_shape(a.shape(), b.shape())?);
        let fits =
            |operand: &Tensor, shape: &[usize]| operand.dtype() == DType::F32 && broadcasts_to(operand.shape(), shape);
        require!(
            bias.into_iter().chain([scale]).all(|operand| fits(operand, &shape[shape.len() - 1..])),
            "the integer product's scale or bias is not one for each column"
        );

        let activation = self.activation.map(|name| Function::find(name, DType::F32)).transpose()?;
        let given = frame.optional(self.residual)?;
        let residual = given.filter(|residual| fits(residual, &shape));
        let epilogue = Epilogue { bias, activation, residual, ..Epilogue::NONE };
        let result = product.as_one_op(Some(scale), epilogue)?;
        let Some(apart) = given.filter(|_| residual.is_none()) else { return Ok(Outcome::Done(result)) };
        frame.report_declined(RESIDUAL_DOES_NOT_FIT);
        result.add(apart).map(Outcome::Done)
    }
}

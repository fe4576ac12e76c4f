//! Runs a `MatMulInteger`, its scale and its epilogue as one launch.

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
        require!(a.rank() >= 2 && b.rank() >= 2, "the integer product is not of matrices");
        require!(has_plain_zero_points(&product), "a zero point is not one for each row or column");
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
        let Some(result) = product.in_one_launch(Some(scale), epilogue)? else {
            return Ok(Outcome::Declined("only the CPU multiplies bytes and scales them in one launch"));
        };
        let Some(apart) = given.filter(|_| residual.is_none()) else { return Ok(Outcome::Done(result)) };
        frame.report_declined(RESIDUAL_DOES_NOT_FIT);
        result.add(apart).map(Outcome::Done)
    }
}

/// Whether each zero point has the dtype of its side, and is constant along the inner axis.
fn has_plain_zero_points(product: &IntegerProduct) -> bool {
    (0..2).all(|index| {
        let (side, Some(zero)) = (product.sides[index], product.zeros[index]) else { return true };
        let mut shape = side.shape().to_vec();
        shape[side.rank() - 1 - index] = 1;
        // As a vector, the left side's zero point runs along its rows.
        let target = if index == 0 && zero.rank() == 1 { &shape[side.rank() - 2..][..1] } else { &shape[..] };
        zero.dtype() == side.dtype() && broadcasts_to(zero.shape(), target)
    })
}

//! Exact products of 8-bit matrices with zero points, summed in I32 and optionally scaled back to F32.

use super::elementwise::ChainBuilder;
use super::{Epilogue, Kind, Matmul, Op, Plan, Slot, Spec};
use crate::error::ensure;
use crate::layout::Shape;
use crate::{DType, Result};

const NAME: &str = "quantized_matmul";

/// The zero points and the scale of a product of 8-bit matrices.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QuantizationParams<Operand> {
    /// They are subtracted from each side first: one for each row of the left, and one for each column of the right.
    pub zeros: [Option<Operand>; 2],
    /// F32, one for each column. With it the result is F32, and without it I32.
    pub scale: Option<Operand>,
}

impl<Operand> QuantizationParams<Operand> {
    pub const NONE: Self = Self { zeros: [None, None], scale: None };

    pub fn map<Other>(self, mut convert: impl FnMut(Operand) -> Other) -> QuantizationParams<Other> {
        QuantizationParams { zeros: self.zeros.map(|zero| zero.map(&mut convert)), scale: self.scale.map(convert) }
    }
}

/// The inputs are those of a [`Matmul`], then the zero points with the shapes of their sides, and the scale `[n]`.
/// The scale, the bias, the activation and the residual are applied in that order, and each is rounded.
#[derive(Clone, Debug)]
pub(crate) struct QuantizedMatmul {
    /// The operands' positions among the inputs.
    pub quantization: QuantizationParams<usize>,
    pub epilogue: Epilogue<usize>,
}

impl QuantizedMatmul {
    /// `a` and `b` are U8 or I8, are not empty, have rank 2 or more, and agree on the inner size. Only a product with a
    /// scale has an epilogue.
    pub fn op(a: &Spec, b: &Spec, quantization: QuantizationParams<&Spec>, epilogue: Epilogue<&Spec>) -> Result<Op> {
        for float in [quantization.scale, epilogue.bias, epilogue.residual].into_iter().flatten() {
            float.expect_dtype(NAME, DType::F32)?;
        }
        let mut op = Matmul::op(NAME, a, b, epilogue)?;
        let (mut positions, rank) = (op.inputs.len().., op.outputs[0].layout.rank());
        for (side, zero) in quantization.zeros.into_iter().enumerate() {
            let Some(zero) = zero else { continue };
            zero.expect_dtype(NAME, op.inputs[side].dtype)?;
            let layout = zero.layout.broadcast_to(NAME, op.inputs[side].shape())?;
            let inner = rank - 1 - side;
            ensure!(
                layout.shape[inner] == 1 || layout.strides[inner] == 0,
                Unsupported,
                "{NAME}: the zero points {:?} vary along the inner axis; subtract them first",
                zero.shape()
            );
            op.inputs.push(zero.viewed(layout));
        }
        if let Some(scale) = quantization.scale {
            let columns = Shape::from_iter([op.outputs[0].shape()[rank - 1]]);
            op.inputs.push(scale.viewed(scale.layout.broadcast_to(NAME, &columns)?));
        }
        op.outputs[0].dtype = if quantization.scale.is_some() { DType::F32 } else { DType::I32 };
        let quantization = quantization.map(|_| positions.next().unwrap_or_default());
        op.kind = Kind::QuantizedMatmul(Self { quantization, epilogue: epilogue.positions(2) });
        Ok(op)
    }

    /// The op has no shader of its own. One elementwise op for each side widens it to I32 and subtracts its zero points,
    /// a matmul multiplies those, and with a scale a last elementwise op turns the sums into floats.
    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let mut product = op.clone();
        product.inputs.truncate(2);
        product.outputs[0].dtype = DType::I32;
        product.kind = Kind::Matmul(Matmul { epilogue: Epilogue::NONE });
        let sides = [0, 1].map(|side| {
            let (slot, widened) = widen(op, plan, side, self.quantization.zeros[side]);
            product.inputs[side] = widened;
            slot
        });
        let Some(scale) = self.quantization.scale else {
            return plan.include(&product, &sides, &[Slot::Output(0)]);
        };
        product.outputs[0] = Spec::dense(DType::I32, op.outputs[0].shape().clone());
        let sums = plan.temporary(DType::I32, op.outputs[0].layout.len());
        plan.include(&product, &sides, &[sums]);
        let scaled = ChainBuilder::new(&product.outputs[0], DType::F32).combine("mul", Some(&op.inputs[scale]));
        let finish = self.epilogue.map(|input| &op.inputs[input]).append_to(scaled).into_op(op.outputs[0].clone());
        let operands = [scale].into_iter().chain(self.epilogue.operands()).map(Slot::Input);
        plan.include(&finish, &Vec::from_iter([sums].into_iter().chain(operands)), &[Slot::Output(0)]);
    }
}

/// Plans a temporary that holds the input `side` less the input `zero`, in I32, and gives it with its view.
/// A matrix that the batch repeats is widened only once.
fn widen(op: &Op, plan: &mut Plan, side: usize, zero: Option<usize>) -> (Slot, Spec) {
    let (mut values, mut zeros) = (op.inputs[side].clone(), zero.map(|input| op.inputs[input].clone()));
    for axis in 0..values.layout.rank() - 2 {
        if [&values].into_iter().chain(&zeros).all(|operand| operand.layout.strides[axis] == 0) {
            [&mut values].into_iter().chain(&mut zeros).for_each(|operand| operand.layout.shape[axis] = 1);
        }
    }
    let widened = Spec::dense(DType::I32, values.shape().clone());
    let slot = plan.temporary(DType::I32, widened.layout.len());
    let subtract = ChainBuilder::new(&values, DType::I32).combine("sub", zeros.as_ref()).into_op(widened.clone());
    plan.include(&subtract, &Vec::from_iter([side].into_iter().chain(zero).map(Slot::Input)), &[slot]);
    (slot, widened.broadcast(op.inputs[side].shape()))
}

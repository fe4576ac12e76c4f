//! Puts what follows an integer product into its launch:
//! `[Add residual] [activation] [Add bias] Mul(Cast(MatMulInteger), scale)`.

use super::activation::activation;
use super::epilogue::RESIDUAL_DOES_NOT_FIT;
use super::fused::Frame;
use super::fusion::{Fusion, Outcome, broadcasts_to, require};
use super::pattern::Match;
use super::product::matmul_shape;
use crate::onnx::graph::ValueId;
use crate::onnx::ops::quantize::IntegerProduct;
use crate::op::{Epilogue, Function};
use crate::{DType, Result, Tensor};

#[derive(Clone, Copy)]
struct Chain {
    sides: [ValueId; 2],
    zeros: [Option<ValueId>; 2],
    scale: ValueId,
    bias: Option<ValueId>,
    activation: Option<&'static str>,
    residual: Option<ValueId>,
}

pub(super) fn rule(found: &mut Match, root: ValueId) -> Option<Fusion> {
    let chain = found.attempt(|found| activated(found, root)).or_else(|| {
        found.commuted(root, "Add", |found, value, residual| {
            let chain = activated(found, value).filter(|_| found.is_sealed())?;
            Some(Chain { residual: Some(residual), ..chain })
        })
    })?;
    let others = chain.sides.map(Some).into_iter().chain(chain.zeros).chain([chain.bias, chain.residual]);
    Some(Fusion::new(chain.scale, others, move |frame| chain.run(frame)))
}

fn activated(found: &mut Match, value: ValueId) -> Option<Chain> {
    let activation = activation(found, value);
    let value = activation.map_or(value, |activation| activation.operand);
    let biased = found.commuted(value, "Add", |found, value, bias| {
        found.weight(bias).filter(|bias| bias.rank() <= 1)?;
        Some(Chain { bias: Some(bias), ..scaled(found, value)? })
    });
    let chain = biased.or_else(|| scaled(found, value))?;
    Some(Chain { activation: activation.map(|activation| activation.name), ..chain })
}

fn scaled(found: &mut Match, value: ValueId) -> Option<Chain> {
    found.commuted(value, "Mul", |found, cast, scale| {
        let (sums, _) = found.float_cast(cast).filter(|&(_, dtype)| dtype == DType::F32)?;
        let inputs = &found.node(sums, "MatMulInteger")?.inputs;
        let input = |index: usize| *inputs.get(index)?;
        let (sides, zeros) = ([input(0)?, input(1)?], [input(2), input(3)]);
        Some(Chain { sides, zeros, scale, bias: None, activation: None, residual: None })
    })
}

impl Chain {
    fn run(&self, frame: &Frame) -> Result<Outcome> {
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

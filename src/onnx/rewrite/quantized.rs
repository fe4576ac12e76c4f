//! Puts what follows an integer product into its launch:
//! `[Add residual] [activation] [Add bias] Mul(Cast(MatMulInteger), scale)`.

use super::activation::activation;
use super::fusion::{Frame, Fusion, unless_refused};
use super::pattern::Match;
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
    fn run(&self, frame: &Frame) -> Result<Option<Tensor>> {
        let product = IntegerProduct {
            sides: [frame.get(self.sides[0])?, frame.get(self.sides[1])?],
            zeros: [frame.optional(self.zeros[0])?, frame.optional(self.zeros[1])?],
        };
        let activation = self.activation.map(|name| Function::find(name, DType::F32)).transpose()?;
        let (scale, bias) = (frame.get(self.scale)?, frame.optional(self.bias)?);
        let launch =
            |residual| product.in_one_launch(Some(scale), Epilogue { bias, activation, residual, ..Epilogue::NONE });
        let Some(residual) = frame.optional(self.residual)? else { return launch(None) };
        match unless_refused(launch(Some(residual)))? {
            Some(result) => Ok(result),
            None => launch(None)?.map(|result| result.add(residual)).transpose(),
        }
    }
}

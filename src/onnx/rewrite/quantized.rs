//! Puts what follows an integer product into its launch:
//! `[Add residual] [activation] [Add bias] Mul(Cast(MatMulInteger), scale)`.

use super::activation::activation;
use super::fusion::Fusion;
use super::pattern::Match;
use crate::DType;
use crate::onnx::graph::ValueId;
use crate::onnx::ops::fused::ScaledProduct;

pub(super) fn rule(found: &mut Match, root: ValueId) -> Option<Fusion> {
    let chain = found.attempt(|found| activated(found, root)).or_else(|| {
        found.commuted(root, "Add", |found, value, residual| {
            let chain = activated(found, value).filter(|_| found.is_sealed())?;
            Some(ScaledProduct { residual: Some(residual), ..chain })
        })
    })?;
    let others = chain.sides.map(Some).into_iter().chain(chain.zeros).chain([chain.bias, chain.residual]);
    Some(Fusion::new(chain.scale, others, move |frame| chain.run(frame)))
}

fn activated(found: &mut Match, value: ValueId) -> Option<ScaledProduct> {
    let activation = activation(found, value);
    let value = activation.map_or(value, |activation| activation.operand);
    let biased = found.commuted(value, "Add", |found, value, bias| {
        found.weight(bias).filter(|bias| bias.rank() <= 1)?;
        Some(ScaledProduct { bias: Some(bias), ..scaled(found, value)? })
    });
    let chain = biased.or_else(|| scaled(found, value))?;
    Some(ScaledProduct { activation: activation.map(|activation| activation.name), ..chain })
}

fn scaled(found: &mut Match, value: ValueId) -> Option<ScaledProduct> {
    found.commuted(value, "Mul", |found, cast, scale| {
        let (sums, _) = found.float_cast(cast).filter(|&(_, dtype)| dtype == DType::F32)?;
        let node = found.node(sums, "MatMulInteger")?;
        let (sides, zeros) = ([node.input(0)?, node.input(1)?], [node.input(2), node.input(3)]);
        Some(ScaledProduct { sides, zeros, scale, bias: None, activation: None, residual: None })
    })
}

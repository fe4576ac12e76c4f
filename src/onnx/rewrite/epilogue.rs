//! Puts what follows a product into its launch: `[Add residual] [activation] [Reshape] [Add bias] product`,
//! or `activation Add residual [Add bias] Conv`.

use super::activation::activation;
use super::fusion::Fusion;
use super::pattern::Match;
use crate::onnx::graph::ValueId;
use crate::onnx::ops::conv::Convolution;
use crate::onnx::ops::fused::{FusedProduct, Product, ProductKind};
use crate::onnx::ops::product::Gemm;

pub(super) fn rule(found: &mut Match, root: ValueId) -> Option<Fusion> {
    let chain = (found.attempt(|found| activated(found, root)))
        .or_else(|| with_residual(found, root, |_| true))
        .or_else(|| found.attempt(|found| activated_last(found, root)))?;
    if chain.reshape.is_some_and(|[_, reshaped]| reshaped == root) {
        return None;
    }
    let Product { x, weight, bias, .. } = chain.product;
    Some(Fusion::new(x, [Some(weight), bias, chain.bias, chain.residual], move |frame| chain.run(frame)))
}

fn with_residual(found: &mut Match, sum: ValueId, suits: impl Fn(&FusedProduct) -> bool) -> Option<FusedProduct> {
    found.commuted(sum, "Add", |found, value, residual| {
        let chain = activated(found, value).filter(|chain| found.is_sealed() && suits(chain))?;
        Some(FusedProduct { residual: Some(residual), ..chain })
    })
}

/// The end of a ResNet's block.
fn activated_last(found: &mut Match, value: ValueId) -> Option<FusedProduct> {
    let activation = activation(found, value)?;
    let is_bare = |chain: &FusedProduct| {
        matches!(chain.product.kind, ProductKind::Conv(_)) && chain.activation.is_none() && chain.reshape.is_none()
    };
    let chain = with_residual(found, activation.operand, is_bare)?;
    Some(FusedProduct { activation: Some(activation.name), activates_last: true, ..chain })
}

fn activated(found: &mut Match, value: ValueId) -> Option<FusedProduct> {
    let activation = activation(found, value);
    let value = activation.map_or(value, |activation| activation.operand);
    let reshape = found.inputs(value, "Reshape").map(|[input, _]| [input, value]);
    let value = reshape.map_or(value, |[input, _]| input);
    let biased = found.commuted(value, "Add", |found, value, bias| {
        found.weight(bias).filter(|bias| bias.shape().iter().filter(|&&size| size != 1).count() <= 1)?;
        find_product(found, value).filter(|product| product.bias.is_none()).map(|product| (product, Some(bias)))
    });
    let (product, bias) = biased.or_else(|| Some((find_product(found, value)?, None)))?;
    Some(FusedProduct {
        product,
        bias,
        reshape,
        activation: activation.map(|activation| activation.name),
        residual: None,
        activates_last: false,
    })
}

/// The `MatMul`, `Conv` or unscaled `Gemm` that gives `value`.
fn find_product(found: &mut Match, value: ValueId) -> Option<Product> {
    let node = ["MatMul", "Gemm", "Conv"].into_iter().find_map(|op_type| found.node(value, op_type))?;
    let kind = match node.op_type.as_str() {
        "MatMul" => ProductKind::MatMul,
        "Conv" => ProductKind::Conv(Convolution::parse(&node.attributes).ok()?),
        _ => {
            let is_unscaled = |gemm: &Gemm| gemm.alpha == 1.0 && (gemm.beta == 1.0 || node.inputs.len() == 2);
            ProductKind::Gemm(Gemm::parse(&node.attributes).ok().filter(is_unscaled)?.transposed)
        }
    };
    let input = |index: usize| *node.inputs.get(index)?;
    Some(Product { x: input(0)?, weight: input(1)?, bias: input(2), kind })
}

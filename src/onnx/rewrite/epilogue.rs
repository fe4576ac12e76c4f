//! Matches a product and the nodes after it that its launch can do as an epilogue.
//!
//! The product is a `MatMul`, a `Gemm` or a `Conv`. It may be followed, in this order, by the `Add` of a bias, a
//! `Reshape`, an activation and the `Add` of a residual. After a `Conv`, the activation may also follow the residual.

use super::activation::activation;
use super::fusion::Fusion;
use super::pattern::Match;
use crate::onnx::graph::ValueId;
use crate::onnx::ops::conv::Convolution;
use crate::onnx::ops::fused::{FusedProduct, Product, ProductKind};
use crate::onnx::ops::product::Gemm;

pub(super) fn rule(found: &mut Match, root: ValueId) -> Option<Fusion> {
    let fused = (found.attempt(|found| activated(found, root)))
        .or_else(|| with_residual(found, root, |_| true))
        .or_else(|| found.attempt(|found| activated_last(found, root)))?;
    // A `Reshape` with nothing after it is a free view, and gains nothing from being fused.
    if fused.reshape.is_some_and(|[_, reshaped]| reshaped == root) {
        return None;
    }
    let Product { x, weight, bias, .. } = fused.product;
    Some(Fusion::new(x, [Some(weight), bias, fused.bias, fused.residual], move |frame| fused.run(frame)))
}

fn with_residual(found: &mut Match, sum: ValueId, suits: impl Fn(&FusedProduct) -> bool) -> Option<FusedProduct> {
    found.commuted(sum, "Add", |found, value, residual| {
        let fused = activated(found, value).filter(|fused| found.is_sealed() && suits(fused))?;
        Some(FusedProduct { residual: Some(residual), ..fused })
    })
}

/// Matches `activation(Conv + residual)`, which ends a ResNet block.
fn activated_last(found: &mut Match, value: ValueId) -> Option<FusedProduct> {
    let activation = activation(found, value)?;
    let is_bare = |fused: &FusedProduct| {
        matches!(fused.product.kind, ProductKind::Conv(_)) && fused.activation.is_none() && fused.reshape.is_none()
    };
    let fused = with_residual(found, activation.operand, is_bare)?;
    Some(FusedProduct { activation: Some(activation.name), activates_last: true, ..fused })
}

/// Matches a product with an optional bias, `Reshape` and activation.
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
    let activation = activation.map(|activation| activation.name);
    Some(FusedProduct { product, bias, reshape, activation, residual: None, activates_last: false })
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
    Some(Product { x: node.input(0)?, weight: node.input(1)?, bias: node.input(2), kind })
}

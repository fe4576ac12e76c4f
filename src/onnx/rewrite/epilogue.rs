//! Puts what follows a product into its launch: `[Add residual] [activation] [Reshape] [Add bias] product`,
//! or `activation Add residual [Add bias] Conv`.

use super::activation::activation;
use super::fusion::{Frame, Fusion, unless_refused};
use super::pattern::Match;
use super::product::Product;
use crate::onnx::graph::ValueId;
use crate::op::{Epilogue, Function};
use crate::{Result, Tensor};

struct Chain {
    product: Product,
    /// The operand of an `Add`, where the product has no bias of its own.
    bias: Option<ValueId>,
    /// The input and the output of a `Reshape`. Exporters put one after a `Gemm`, which takes only matrices.
    reshape: Option<[ValueId; 2]>,
    activation: Option<&'static str>,
    residual: Option<ValueId>,
    activates_last: bool,
}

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

fn with_residual(found: &mut Match, sum: ValueId, suits: impl Fn(&Chain) -> bool) -> Option<Chain> {
    found.commuted(sum, "Add", |found, value, residual| {
        let chain = activated(found, value).filter(|chain| found.is_sealed() && suits(chain))?;
        Some(Chain { residual: Some(residual), ..chain })
    })
}

/// The end of a ResNet's block.
fn activated_last(found: &mut Match, value: ValueId) -> Option<Chain> {
    let activation = activation(found, value)?;
    let is_bare =
        |chain: &Chain| chain.product.is_convolution() && chain.activation.is_none() && chain.reshape.is_none();
    let chain = with_residual(found, activation.operand, is_bare)?;
    Some(Chain { activation: Some(activation.name), activates_last: true, ..chain })
}

fn activated(found: &mut Match, value: ValueId) -> Option<Chain> {
    let activation = activation(found, value);
    let value = activation.map_or(value, |activation| activation.operand);
    let reshape = found.inputs(value, "Reshape").map(|[input, _]| [input, value]);
    let value = reshape.map_or(value, |[input, _]| input);
    let biased = found.commuted(value, "Add", |found, value, bias| {
        found.weight(bias).filter(|bias| bias.shape().iter().filter(|&&size| size != 1).count() <= 1)?;
        Product::find(found, value).filter(|product| product.bias.is_none()).map(|product| (product, Some(bias)))
    });
    let (product, bias) = biased.or_else(|| Some((Product::find(found, value)?, None)))?;
    Some(Chain {
        product,
        bias,
        reshape,
        activation: activation.map(|activation| activation.name),
        residual: None,
        activates_last: false,
    })
}

impl Chain {
    fn run(&self, frame: &mut Frame) -> Result<Option<Tensor>> {
        let Some(ready) = self.product.prepare(frame, frame.optional(self.bias)?)? else { return Ok(None) };
        let activation = self.activation.map(|name| Function::find(name, ready.x.dtype())).transpose()?;
        let residual = frame.optional(self.residual)?;
        let mut finish = |residual: Option<&Tensor>| {
            let result =
                ready.launch(Epilogue { activation, residual, activates_last: self.activates_last, bias: None })?;
            let Some([input, output]) = self.reshape else { return Ok(result) };
            frame.set(input, result);
            frame.run(output)
        };
        let Some(residual) = residual else { return finish(None).map(Some) };

        let fused = match (self.reshape, ready.known_shape()) {
            (None, _) => unless_refused(finish(Some(residual)))?,
            // The two line up element for element if the reshaped result has the residual's shape.
            (Some(_), Some(shape)) => unless_refused(residual.reshape(shape).and_then(|flat| finish(Some(&flat))))?
                .filter(|result| result.shape() == residual.shape()),
            (Some(_), None) => None,
        };
        match fused {
            None if !self.activates_last => finish(None)?.add(residual).map(Some),
            fused => Ok(fused),
        }
    }
}

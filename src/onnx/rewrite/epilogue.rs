//! Puts what follows a product into its launch: `[Add residual] [activation] [Reshape] [Add bias] product`,
//! or `activation Add residual [Add bias] Conv`.

use super::activation::activation;
use super::fused::Frame;
use super::fusion::{Fusion, Outcome};
use super::pattern::Match;
use super::product::{Product, Ready};
use crate::onnx::graph::ValueId;
use crate::op::{Epilogue, Function};
use crate::{Result, Tensor};

pub(super) const RESIDUAL_DOES_NOT_FIT: &str = "what is added to the product does not have its shape";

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
    fn run(&self, frame: &mut Frame) -> Result<Outcome> {
        let Some(ready) = self.product.prepare(frame, frame.optional(self.bias)?)? else {
            return Ok(Outcome::Declined("the product is not of matrices, or its bias is not one for each channel"));
        };
        let activation = self.activation.map(|name| Function::find(name, ready.x.dtype())).transpose()?;
        let (joined, apart) = match frame.optional(self.residual)? {
            None => (None, None),
            Some(residual) => match self.as_launched(frame, &ready, residual)? {
                Some(joined) => (Some(joined), None),
                None if self.activates_last => return Ok(Outcome::Declined(RESIDUAL_DOES_NOT_FIT)),
                None => (None, Some(residual)),
            },
        };
        let (residual, activates_last) = (joined.as_ref(), self.activates_last);
        let mut result = ready.launch(Epilogue { activation, residual, activates_last, bias: None })?;
        if let Some([input, output]) = self.reshape {
            frame.set(input, result);
            result = frame.run(output)?;
        }
        if let Some(residual) = apart {
            frame.report_declined(RESIDUAL_DOES_NOT_FIT);
            result = result.add(residual)?;
        }
        Ok(Outcome::Done(result))
    }

    /// The residual as the product's launch takes it, if that can.
    fn as_launched(&self, frame: &mut Frame, ready: &Ready, residual: &Tensor) -> Result<Option<Tensor>> {
        let (shape, mut launched) = (ready.shape()?, residual.clone());
        if let Some([input, output]) = self.reshape {
            if residual.len() != shape.iter().fold(1, |len: usize, &size| len.saturating_mul(size)) {
                return Ok(None);
            }
            // The two line up element for element if the `Reshape` gives the residual's shape.
            launched = residual.reshape(&shape)?;
            frame.set(input, launched.clone());
            if frame.run(output)?.shape() != residual.shape() {
                return Ok(None);
            }
        }
        Ok(ready.takes_residual(&launched, &shape).then_some(launched))
    }
}

//! Runs a `MatMul`, `Gemm` or `Conv` and its epilogue (a bias, an activation and a residual) as one launch.

use super::{Frame, Outcome, broadcasts_to};
use crate::layout::{Shape, broadcast_shapes};
use crate::onnx::graph::ValueId;
use crate::onnx::ops::conv::Convolution;
use crate::onnx::ops::product::multiply;
use crate::op::{Epilogue, Function};
use crate::{Result, Tensor};

pub(super) const RESIDUAL_DOES_NOT_FIT: &str = "what is added to the product does not have its shape";

/// A product, and the nodes after it that its launch takes over.
pub(in crate::onnx) struct FusedProduct {
    pub product: Product,
    /// The other operand of an `Add` after a product that has no bias input of its own.
    pub bias: Option<ValueId>,
    /// The input and the output of a `Reshape`. Exporters put one after a `Gemm`, which takes only matrices.
    pub reshape: Option<[ValueId; 2]>,
    pub activation: Option<&'static str>,
    pub residual: Option<ValueId>,
    /// Whether the activation comes after the residual is added, as at the end of a ResNet block.
    pub activates_last: bool,
}

impl FusedProduct {
    pub fn run(&self, frame: &mut Frame) -> Result<Outcome> {
        let Some(bound) = self.product.bind(frame, frame.optional(self.bias)?)? else {
            return Ok(Outcome::Declined("the product is not of matrices, or its bias is not one for each channel"));
        };
        let activation = self.activation.map(|name| Function::find(name, bound.x.dtype())).transpose()?;
        let (fused, separate) = match frame.optional(self.residual)? {
            None => (None, None),
            Some(residual) => match self.fusable_residual(frame, &bound, residual)? {
                Some(fused) => (Some(fused), None),
                None if self.activates_last => return Ok(Outcome::Declined(RESIDUAL_DOES_NOT_FIT)),
                None => (None, Some(residual)),
            },
        };
        let (residual, activates_last) = (fused.as_ref(), self.activates_last);
        let mut result = bound.launch(Epilogue { activation, residual, activates_last, bias: None })?;
        if let Some([input, output]) = self.reshape {
            frame.set(input, result);
            result = frame.run(output)?;
        }
        if let Some(residual) = separate {
            frame.report_declined(RESIDUAL_DOES_NOT_FIT);
            result = result.add(residual)?;
        }
        Ok(Outcome::Done(result))
    }

    /// The residual in the shape of the product's result, or `None` if the launch cannot add it.
    fn fusable_residual(&self, frame: &mut Frame, bound: &BoundProduct, residual: &Tensor) -> Result<Option<Tensor>> {
        let (shape, mut launched) = (bound.shape()?, residual.clone());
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
        Ok(bound.takes_residual(&launched, &shape).then_some(launched))
    }
}

/// A `MatMul`, `Gemm` or `Conv` node.
pub(in crate::onnx) struct Product {
    pub x: ValueId,
    pub weight: ValueId,
    /// The third input of a `Gemm` or a `Conv`.
    pub bias: Option<ValueId>,
    pub kind: ProductKind,
}

pub(in crate::onnx) enum ProductKind {
    MatMul,
    /// Whether each operand is transposed.
    Gemm([bool; 2]),
    Conv(Convolution),
}

/// A [`Product`] with the tensors of one run.
struct BoundProduct<'a> {
    kind: &'a ProductKind,
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Product {
    /// Looks up this run's tensors. Returns `None` unless they all have one dtype, both operands have the ranks that
    /// the op takes, and `added` has one element for each output channel, so that it can be the bias.
    fn bind(&self, frame: &Frame, added: Option<&Tensor>) -> Result<Option<BoundProduct<'_>>> {
        let (mut sides, own_bias) =
            ([frame.get(self.x)?.clone(), frame.get(self.weight)?.clone()], frame.optional(self.bias)?);
        if sides.iter().chain(own_bias).chain(added).any(|operand| operand.dtype() != sides[0].dtype()) {
            return Ok(None);
        }
        let ranks = sides.each_ref().map(Tensor::rank);
        let rank = ranks[0].max(ranks[1]);
        // The axis of the result that a bias runs along, counted back from the last.
        let (depth, addend) = match self.kind {
            ProductKind::MatMul if ranks[0].min(ranks[1]) >= 2 => (0, added),
            ProductKind::Gemm(transposed) if ranks == [2, 2] => {
                for (side, _) in sides.iter_mut().zip(transposed).filter(|(_, is_transposed)| *is_transposed) {
                    *side = side.transpose(0, 1)?;
                }
                (0, own_bias.or(added))
            }
            ProductKind::Conv(_) if ranks[0].min(ranks[1]) >= 3 => (rank - 2, added),
            _ => return Ok(None),
        };
        let [x, weight] = sides;
        let channels = weight.shape()[if depth == 0 { weight.rank() - 1 } else { 0 }];
        let is_bias = |addend: &Tensor| {
            let mut sizes = addend.shape().iter().rev().enumerate();
            addend.rank() <= rank && sizes.all(|(at, &size)| size == 1 || (at, size) == (depth, channels))
        };
        let bias = match addend {
            Some(addend) if is_bias(addend) => Some(addend.reshape([addend.len()])?.broadcast_to([channels])?),
            Some(_) => return Ok(None),
            None => own_bias.cloned(),
        };
        Ok(Some(BoundProduct { kind: &self.kind, x, weight, bias }))
    }
}

impl BoundProduct<'_> {
    /// The shape of the result.
    fn shape(&self) -> Result<Shape> {
        let (x, weight) = (self.x.shape(), self.weight.shape());
        if let ProductKind::Conv(convolution) = self.kind {
            let window_axes = convolution.window_axes(&self.x, &self.weight, false)?;
            let sizes =
                window_axes.into_iter().zip(&x[2..]).map(|(geometry, &size)| geometry.output_size("conv", size, false));
            return [Ok(x[0]), Ok(weight[0])].into_iter().chain(sizes).collect();
        }
        matmul_shape(x, weight)
    }

    /// Whether the launch can add `residual` to its result, which has `shape`.
    fn takes_residual(&self, residual: &Tensor, shape: &[usize]) -> bool {
        let fits = match self.kind {
            ProductKind::Conv(_) => residual.shape() == shape,
            ProductKind::MatMul | ProductKind::Gemm(_) => broadcasts_to(residual.shape(), shape),
        };
        fits && residual.dtype() == self.x.dtype()
    }

    fn launch(&self, epilogue: Epilogue<&Tensor>) -> Result<Tensor> {
        let epilogue = Epilogue { bias: self.bias.as_ref(), ..epilogue };
        match self.kind {
            ProductKind::Conv(convolution) => convolution.run(&self.x, &self.weight, epilogue),
            ProductKind::MatMul | ProductKind::Gemm(_) => multiply(&self.x, &self.weight, epilogue),
        }
    }
}

/// The shape of the product of two operands of rank 2 or more.
pub(super) fn matmul_shape(a: &[usize], b: &[usize]) -> Result<Shape> {
    let mut shape = broadcast_shapes("matmul", &a[..a.len() - 2], &b[..b.len() - 2])?;
    shape.extend([a[a.len() - 2], b[b.len() - 1]]);
    Ok(shape)
}

//! The operators that take an epilogue: `MatMul`, `Gemm` and `Conv`.

use super::fused::Frame;
use super::fusion::broadcasts_to;
use super::pattern::Match;
use crate::layout::{Shape, broadcast_shapes};
use crate::onnx::graph::ValueId;
use crate::onnx::ops::conv::Convolution;
use crate::onnx::ops::product::{Gemm, multiply};
use crate::op::Epilogue;
use crate::{Result, Tensor};

pub(super) struct Product {
    pub x: ValueId,
    pub weight: ValueId,
    /// The node's own third input.
    pub bias: Option<ValueId>,
    kind: Kind,
}

enum Kind {
    MatMul,
    /// Whether each side is transposed.
    Gemm([bool; 2]),
    Conv(Convolution),
}

/// A product with the tensors of one run.
pub(super) struct Ready<'a> {
    kind: &'a Kind,
    pub x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Product {
    pub fn find(found: &mut Match, value: ValueId) -> Option<Self> {
        let node = ["MatMul", "Gemm", "Conv"].into_iter().find_map(|op_type| found.node(value, op_type))?;
        let kind = match node.op_type.as_str() {
            "MatMul" => Kind::MatMul,
            "Conv" => Kind::Conv(Convolution::parse(&node.attributes).ok()?),
            _ => {
                let is_unscaled = |gemm: &Gemm| gemm.alpha == 1.0 && (gemm.beta == 1.0 || node.inputs.len() == 2);
                Kind::Gemm(Gemm::parse(&node.attributes).ok().filter(is_unscaled)?.transposed)
            }
        };
        let input = |index: usize| *node.inputs.get(index)?;
        Some(Self { x: input(0)?, weight: input(1)?, bias: input(2), kind })
    }

    pub fn is_convolution(&self) -> bool {
        matches!(self.kind, Kind::Conv(_))
    }

    /// `None` unless the operands are matrices or more of one dtype, and what is `added` to the result is a bias.
    pub fn prepare(&self, frame: &Frame, added: Option<&Tensor>) -> Result<Option<Ready<'_>>> {
        let (mut sides, own_bias) =
            ([frame.get(self.x)?.clone(), frame.get(self.weight)?.clone()], frame.optional(self.bias)?);
        if sides.iter().chain(own_bias).chain(added).any(|operand| operand.dtype() != sides[0].dtype()) {
            return Ok(None);
        }
        let ranks = sides.each_ref().map(Tensor::rank);
        let rank = ranks[0].max(ranks[1]);
        // The axis of the result that a bias runs along, counted back from the last.
        let (depth, addend) = match self.kind {
            Kind::MatMul if ranks[0].min(ranks[1]) >= 2 => (0, added),
            Kind::Gemm(transposed) if ranks == [2, 2] => {
                for (side, _) in sides.iter_mut().zip(transposed).filter(|(_, is_transposed)| *is_transposed) {
                    *side = side.transpose(0, 1)?;
                }
                (0, own_bias.or(added))
            }
            Kind::Conv(_) if ranks[0].min(ranks[1]) >= 3 => (rank - 2, added),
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
        Ok(Some(Ready { kind: &self.kind, x, weight, bias }))
    }
}

impl Ready<'_> {
    /// The shape of the result.
    pub fn shape(&self) -> Result<Shape> {
        let (x, weight) = (self.x.shape(), self.weight.shape());
        if let Kind::Conv(convolution) = self.kind {
            let slides = convolution.slides(&self.x, &self.weight, false)?;
            let sizes = slides.into_iter().zip(&x[2..]).map(|(slide, &size)| slide.windows("conv", size, false));
            return [Ok(x[0]), Ok(weight[0])].into_iter().chain(sizes).collect();
        }
        matmul_shape(x, weight)
    }

    /// Whether the launch can add this to its result, which has `shape`.
    pub fn takes_residual(&self, residual: &Tensor, shape: &[usize]) -> bool {
        let fits = match self.kind {
            Kind::Conv(_) => residual.shape() == shape,
            Kind::MatMul | Kind::Gemm(_) => broadcasts_to(residual.shape(), shape),
        };
        fits && residual.dtype() == self.x.dtype()
    }

    pub fn launch(&self, epilogue: Epilogue<&Tensor>) -> Result<Tensor> {
        let epilogue = Epilogue { bias: self.bias.as_ref(), ..epilogue };
        match self.kind {
            Kind::Conv(convolution) => convolution.run(&self.x, &self.weight, epilogue),
            Kind::MatMul | Kind::Gemm(_) => multiply(&self.x, &self.weight, epilogue),
        }
    }
}

/// The shape of the product of two operands of rank 2 or more.
pub(super) fn matmul_shape(a: &[usize], b: &[usize]) -> Result<Shape> {
    let mut shape = broadcast_shapes("matmul", &a[..a.len() - 2], &b[..b.len() - 2])?;
    shape.extend([a[a.len() - 2], b[b.len() - 1]]);
    Ok(shape)
}

//! The operators that take an epilogue: `MatMul`, `Gemm` and `Conv`.

use super::fusion::Frame;
use super::pattern::Match;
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

    /// `None` unless the operands are matrices or more, and what is `added` to the result is a bias.
    pub fn prepare(&self, frame: &Frame, added: Option<&Tensor>) -> Result<Option<Ready<'_>>> {
        let (mut sides, own_bias) =
            ([frame.get(self.x)?.clone(), frame.get(self.weight)?.clone()], frame.optional(self.bias)?);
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
            addend.rank() <= rank && addend.shape().iter().rev().enumerate().all(|(at, &size)| at == depth || size == 1)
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
    /// The shape of a product by one matrix.
    pub fn known_shape(&self) -> Option<Vec<usize>> {
        let &[_, columns] = self.weight.shape() else { return None };
        Some([&self.x.shape()[..self.x.rank() - 1], &[columns]].concat())
    }

    pub fn launch(&self, epilogue: Epilogue<&Tensor>) -> Result<Tensor> {
        let epilogue = Epilogue { bias: self.bias.as_ref(), ..epilogue };
        match self.kind {
            Kind::Conv(convolution) => convolution.run(&self.x, &self.weight, epilogue),
            Kind::MatMul | Kind::Gemm(_) => multiply(&self.x, &self.weight, epilogue),
        }
    }
}

//! The classification losses. Half types are computed in F32.

use super::arguments::{expect_rank_from, expect_shape};
use super::{ALL_SAME, OpCall, Operator, SAME, Schema};
use crate::onnx::attributes::Attributes;
use crate::{DType, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("NegativeLogLikelihoodLoss", 2..=3, SAME, |attributes, _| {
        let loss = Loss::parse(attributes)?;
        Ok(Operator::new(move |call| loss.of(&call.input(0)?.widened()?, call)))
    }),
    ("SoftmaxCrossEntropyLoss", 2..=3, ALL_SAME, |attributes, _| {
        let loss = Loss::parse(attributes)?;
        Ok(Operator::many(move |call| {
            let scores = call.input(0)?;
            let log_probabilities = scores.widened()?.log_softmax(1)?;
            Ok(vec![loss.of(&log_probabilities, call)?, log_probabilities.cast(scores.dtype())?])
        }))
    }),
];

#[derive(Clone, Copy)]
enum Reduction {
    /// The sum of the losses, divided by that of their weights.
    Mean,
    Sum,
    None,
}

struct Loss {
    reduction: Reduction,
    /// The label that marks a sample which does not count.
    ignored: Option<i64>,
}

impl Loss {
    fn parse(attributes: &Attributes) -> Result<Self> {
        let reductions = [("mean", Reduction::Mean), ("sum", Reduction::Sum), ("none", Reduction::None)];
        Ok(Self { reduction: attributes.choice("reduction", &reductions)?, ignored: attributes.int("ignore_index")? })
    }

    /// The loss for log-probabilities of `[batch, classes, ..]`, with the node's labels and class weights.
    fn of(&self, log_probabilities: &Tensor, call: &OpCall) -> Result<Tensor> {
        expect_rank_from(2, log_probabilities)?;
        let (shape, labels) = (log_probabilities.shape(), call.input(1)?.cast(DType::I64)?);
        expect_shape("labels", &labels, &[&shape[..1], &shape[2..]].concat())?;
        let counts = self.ignored.map(|ignored| labels.ne(ignored)).transpose()?;
        let if_counted = |x: Tensor| counts.as_ref().map_or(Ok(x.clone()), |counts| counts.where_cond(&x, 0));
        let labels = if_counted(labels)?.eval()?;
        let weights = match call.optional(2) {
            Some(weights) => {
                expect_shape("weights", weights, &shape[1..2])?;
                weights.widened()?.index_select(0, &labels)?
            }
            None => Tensor::ones([], log_probabilities.dtype(), call.device)?.broadcast_to(labels.shape())?,
        };
        let losses = if_counted(log_probabilities.gather(1, &labels.unsqueeze(1)?)?.squeeze(1)?.mul(&weights)?.neg()?)?;
        let reduced = match self.reduction {
            Reduction::Mean => losses.sum(..)?.div(if_counted(weights)?.sum(..)?)?,
            Reduction::Sum => losses.sum(..)?,
            Reduction::None => losses,
        };
        reduced.cast(call.input(0)?.dtype())
    }
}

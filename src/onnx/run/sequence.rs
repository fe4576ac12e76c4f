//! Runs the operators on sequences and optionals.

use std::sync::Arc;

use super::SMALL;
use super::plan::Step;
use super::runner::Runner;
use super::value::{Item, RunValue};
use crate::error::{ensure, error};
use crate::onnx::ops::sequence::{SequenceOp, concat, expect_length, position_among, split};
use crate::{Device, Result, Tensor};

impl Runner<'_, '_> {
    pub fn apply_to_sequence(&self, op: SequenceOp, step: &Step) -> Result<Item> {
        let item =
            |index: usize| step.inputs.get(index).copied().flatten().map_or(Ok(Item::Nothing), |id| self.item(id));
        let on_host = |index| self.input(step, index)?.map(|value| value.on(self.host)).transpose();
        let position = |index, len, bound| on_host(index)?.map(|at| position_among(at, len, bound)).transpose();
        let tensor = |tensor| Item::Tensor(RunValue::new(tensor));
        // An element that stayed deferred would keep its intermediates alive for as long as the sequence lives.
        let element = |index| item(index)?.into_tensor().and_then(|value| value.tensor().eval().map(|_| value));
        Ok(match (op, item(0)?) {
            (SequenceOp::HasElement, first) => {
                tensor(Tensor::from_slice(&[!matches!(first, Item::Nothing)], [], self.host)?)
            }
            (SequenceOp::GetElement, Item::Nothing) => return Err(error!(InvalidArgument, "the optional is empty")),
            (SequenceOp::Optional | SequenceOp::GetElement, first)
            | (SequenceOp::AtOrWhole, first @ Item::Tensor(_)) => first,
            (SequenceOp::Construct, _) => Item::Sequence((0..step.inputs.len()).map(element).collect::<Result<_>>()?),
            (SequenceOp::Split { axis, keeps_axis }, _) => {
                let parts = split(element(0)?.tensor(), on_host(1)?, axis, keeps_axis)?;
                Item::Sequence(parts.into_iter().map(RunValue::new).collect())
            }
            (_, Item::Tensor(_) | Item::Nothing) => return Err(error!(DType, "its first input must be a sequence")),
            (SequenceOp::At | SequenceOp::AtOrWhole, Item::Sequence(list)) => {
                let at = position(1, list.len(), list.len())?.ok_or_else(|| error!(Format, "it needs a position"))?;
                Item::Tensor(list[at].clone())
            }
            (SequenceOp::Concat { axis, is_new_axis }, Item::Sequence(list)) => {
                tensor(concat(&self.on_one_device(&list)?.0, axis, is_new_axis)?)
            }
            (SequenceOp::Erase, Item::Sequence(list)) => {
                let at = position(1, list.len(), list.len())?.or(list.len().checked_sub(1));
                let at = at.ok_or_else(|| error!(Index, "the sequence is empty, so it has no last tensor"))?;
                Item::Sequence([&list[..at], &list[at + 1..]].concat().into())
            }
            (SequenceOp::Insert, Item::Sequence(list)) => {
                expect_length(list.len() + 1)?;
                let at = position(2, list.len(), list.len() + 1)?.unwrap_or(list.len());
                Item::Sequence(Arc::from([&list[..at], &[element(1)?], &list[at..]].concat()))
            }
            (SequenceOp::Length, Item::Sequence(list)) => {
                for index in 1..step.inputs.len() {
                    let is_alike = !matches!(item(index)?, Item::Sequence(other) if other.len() != list.len());
                    ensure!(
                        is_alike,
                        Shape,
                        "input {index} is a sequence of another length than the first's {}",
                        list.len()
                    );
                }
                tensor(Tensor::from_slice(&[list.len() as i64], [], self.host)?)
            }
        })
    }

    /// The values on the host if all of them are there and small, and otherwise on the model's device; and that device.
    pub fn on_one_device<'v>(&self, values: &'v [RunValue]) -> Result<(Vec<&'v Tensor>, &Device)> {
        let is_small = |value: &RunValue| value.known(self.host).is_some_and(|tensor| tensor.len() <= SMALL);
        let device = if values.iter().all(is_small) { self.host } else { self.device };
        Ok((values.iter().map(|value| value.on(device)).collect::<Result<_>>()?, device))
    }
}

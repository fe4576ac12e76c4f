//! The operators that the rewrites put in the place of several nodes.
//!
//! Patterns are matched at load, when shapes are not known yet. So a [`FusedOperator`] has a fast path, which checks in
//! each run that the operands fit one fused op, and it also keeps the nodes that it replaced. If the fast path
//! declines, the trace records why, and those nodes run one by one. Each file here has the fast path of one pattern.

mod attention;
mod mask;
mod norm;
mod product;
mod quantized;
mod transpose;

pub(in crate::onnx) use attention::{FusedAttention, GroupedHeads, RepeatedHeads, Scores};
pub(in crate::onnx) use mask::{Mask, Masking};
pub(in crate::onnx) use norm::FusedNorm;
pub(in crate::onnx) use product::{FusedProduct, Product, ProductKind};
pub(in crate::onnx) use quantized::ScaledProduct;
pub(in crate::onnx) use transpose::swap_last_axes;

use crate::error::error;
use crate::onnx::graph::ValueId;
use crate::onnx::ops::{OpCall, Operator};
use crate::{DType, Result, Tensor};

/// Computes a pattern's result with a fused op. It must check that the operands fit, and decline if they do not,
/// because an error from it ends the run.
pub(in crate::onnx) type FastPath = dyn Fn(&mut Frame) -> Result<Outcome> + Send + Sync;

pub(in crate::onnx) enum Outcome {
    Done(Tensor),
    /// The operands do not fit the fused op. The trace shows the reason.
    Declined(&'static str),
}

/// Makes a fast path decline, for the reason given, unless the condition holds.
macro_rules! require {
    ($condition:expr, $reason:expr) => {
        let holds: bool = $condition;
        if !holds {
            return Ok($crate::onnx::ops::fused::Outcome::Declined($reason));
        }
    };
}
use require;

/// What the match took for granted, which the fused node must check in each run.
pub(in crate::onnx) struct Assumptions {
    /// The highest rank among the one-element constants that the match read as numbers. In the original nodes,
    /// broadcasting with them gives the result at least this rank.
    pub numbers_rank: usize,
    /// The replaceable weights whose elements the match read. It holds only while a run leaves them as they are.
    pub defaults: Vec<ValueId>,
}

/// One of the nodes that a fused node replaced.
pub(in crate::onnx) struct ReplacedNode {
    pub operator: Operator,
    pub inputs: Vec<Option<ValueId>>,
    pub output: ValueId,
}

/// The operator of a fused node. `subject`, `fast_path`, `mask` and `half_result` are those of the rewrite's `Fusion`.
pub(in crate::onnx) struct FusedOperator {
    /// The words by which the trace names the node.
    pub label: String,
    pub subject: ValueId,
    pub fast_path: Box<FastPath>,
    pub mask: Option<Mask>,
    pub half_result: Option<DType>,
    pub steps: Vec<ReplacedNode>,
    /// The id that each of the node's inputs had when the pattern was matched. The mask's tensors come last.
    pub inputs: Vec<ValueId>,
    /// How many of the inputs, from the first on, are host inputs.
    pub host_inputs: usize,
    pub assumptions: Assumptions,
}

impl FusedOperator {
    pub fn run(&self, call: &OpCall) -> Result<Tensor> {
        let mut frame = Frame { fused: self, call, results: Vec::new() };
        match self.try_fast_path(&mut frame)? {
            Outcome::Done(result) => return Ok(result),
            Outcome::Declined(reason) => frame.report_declined(reason),
        }
        frame.results.clear();
        for (done, step) in self.steps.iter().enumerate() {
            let result = frame.run_step(step, self.half_result.is_some())?;
            let is_needed = |id: ValueId| self.steps[done + 1..].iter().any(|later| later.inputs.contains(&Some(id)));
            frame.results.retain(|&(id, _)| is_needed(id));
            frame.set(step.output, result);
        }
        let (_, result) = frame.results.pop().ok_or_else(missing_value)?;
        result.cast(self.half_result.unwrap_or(result.dtype()))
    }

    fn try_fast_path(&self, frame: &mut Frame) -> Result<Outcome> {
        let call = frame.call;
        require!(frame.get(self.subject)?.dtype().is_float(), "its operands are not floats");
        require!(!call.inputs[self.host_inputs..].iter().flatten().any(Tensor::is_empty), "an operand is empty");
        // A small default is on the host, and a tensor that a run gives in its place is on the device. So a default
        // that is not `known` has been replaced.
        let mut inputs = self.inputs.iter().zip(call.known);
        require!(
            inputs.all(|(id, known)| known.is_some() || !self.assumptions.defaults.contains(id)),
            "the run has replaced one of its constants"
        );
        Ok(match (self.fast_path)(frame)? {
            Outcome::Done(result) if result.rank() < self.assumptions.numbers_rank => {
                Outcome::Declined("a constant has more axes than the result would")
            }
            outcome => outcome,
        })
    }
}

/// The error for a value that is neither an input nor a result so far, which would be a bug in a rewrite.
fn missing_value() -> crate::Error {
    error!(Kernel, "a fused operator lacks one of its values")
}

/// The values of one run of a fused operator, under the ids that they had when the pattern was matched.
pub(in crate::onnx) struct Frame<'a> {
    fused: &'a FusedOperator,
    call: &'a OpCall<'a>,
    results: Vec<(ValueId, Tensor)>,
}

impl<'a> Frame<'a> {
    /// One of the pattern's operands, on the call's device.
    pub fn get(&self, id: ValueId) -> Result<&'a Tensor> {
        self.call.input(self.position(id, false).ok_or_else(missing_value)?)
    }

    pub fn optional(&self, id: Option<ValueId>) -> Result<Option<&'a Tensor>> {
        id.map(|id| self.get(id)).transpose()
    }

    /// The elements of an operand that is a host input.
    pub fn integers(&self, id: ValueId) -> Result<Vec<i64>> {
        self.call.input(self.position(id, true).ok_or_else(missing_value)?)?.to_vec()
    }

    /// The Bool mask and the float mask, each if the pattern has it.
    pub fn masks(&self) -> [Option<&'a Tensor>; 2] {
        let Some(mask) = &self.fused.mask else { return [None; 2] };
        let mut parts = self.call.inputs[self.call.inputs.len() - mask.part_count()..].iter().flatten();
        mask.parts().map(|is_there| if is_there { parts.next() } else { None })
    }

    /// Records, in the device's statistics and in any trace, that the node or a part of it runs unfused.
    pub fn report_declined(&self, reason: &'static str) {
        self.call.device.record_declined_fusion(&self.fused.label, reason);
    }

    /// Sets a value inside the pattern, for [`Self::run`] to use.
    pub fn set(&mut self, id: ValueId, tensor: Tensor) {
        self.results.retain(|&(other, _)| other != id);
        self.results.push((id, tensor));
    }

    /// Runs the one replaced node that computes `output`.
    pub fn run(&self, output: ValueId) -> Result<Tensor> {
        self.run_step(self.fused.steps.iter().find(|step| step.output == output).ok_or_else(missing_value)?, false)
    }

    fn run_step(&self, step: &ReplacedNode, widens_halves: bool) -> Result<Tensor> {
        let prepare = |input: &Tensor| match input.dtype() {
            DType::F16 | DType::BF16 if widens_halves => input.widened(),
            _ => Ok(input.clone()),
        };
        let (mut inputs, mut known) = (Vec::new(), Vec::new());
        for (index, &id) in step.inputs.iter().enumerate() {
            let on_host = step.operator.host_inputs.contains(&index);
            let position = id.and_then(|id| self.position(id, on_host));
            let result = self.results.iter().find(|(result, _)| Some(*result) == id).map(|(_, tensor)| tensor);
            inputs.push(result.or_else(|| self.call.optional(position?)).map(prepare).transpose()?);
            known.push(position.and_then(|position| self.call.known.get(position)?.clone()));
        }
        let result = step.operator.run(&OpCall { inputs: &inputs, known: &known, outputs: 1, ..*self.call })?.pop();
        result.ok_or_else(missing_value)?.to_device(self.call.device)
    }

    fn position(&self, id: ValueId, on_host: bool) -> Option<usize> {
        let FusedOperator { inputs, host_inputs, .. } = self.fused;
        (0..inputs.len()).find(|&index| inputs[index] == id && (index < *host_inputs) == on_host)
    }
}

/// Runs a written-out activation as the one scalar function `name`.
pub(in crate::onnx) fn apply_activation(frame: &Frame, name: &'static str, operand: ValueId) -> Result<Outcome> {
    frame.get(operand)?.apply(name, &[]).map(Outcome::Done)
}

/// Whether a tensor of this shape broadcasts to `target`, so that adding it does not enlarge the result.
pub(super) fn broadcasts_to(shape: &[usize], target: &[usize]) -> bool {
    let mut sizes = shape.iter().rev().zip(target.iter().rev());
    shape.len() <= target.len() && sizes.all(|(&size, &wanted)| size == wanted || size == 1)
}

/// Whether `axis`, which may be negative, is `depth` places before the last of `rank` axes.
fn is_trailing_axis(axis: i64, depth: usize, rank: usize) -> bool {
    let from_end = -1 - depth as i64;
    depth < rank && (axis == from_end || axis == rank as i64 + from_end)
}

//! One operator in the place of several nodes. Shapes and dtypes are known only in a run, so it keeps those nodes,
//! and runs them when its own way does not fit.

use super::mask::Mask;
use super::pattern::Match;
use crate::error::error;
use crate::onnx::graph::{Action, Node, ValueId};
pub(super) use crate::onnx::ops::unless_refused;
use crate::onnx::ops::{Call, Operator};
use crate::{Result, Tensor};

/// Matches a pattern whose last node gives this value.
pub(super) type Rule = fn(&mut Match, ValueId) -> Option<Fusion>;

/// What a rule found.
pub(super) struct Fusion {
    /// The main operand. A shortcut is tried only if it has float elements.
    subject: ValueId,
    /// What else the shortcut reads.
    others: Vec<ValueId>,
    shortcut: Box<Shortcut>,
    /// A value that the shortcut needs and the graph does not yet have. It becomes [`Frame::mask`].
    pub mask: Option<Mask>,
}

/// Gives the pattern's result. It declines with `None`, or with an op's refusal of its arguments.
type Shortcut = dyn Fn(&mut Frame) -> Result<Option<Tensor>> + Send + Sync;

/// The positions of host inputs, which come first. No pattern has more.
const HOST_INPUTS: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

/// One of the nodes that were replaced.
struct Step {
    op_type: String,
    operator: Operator,
    inputs: Vec<Option<ValueId>>,
    output: ValueId,
}

impl Fusion {
    pub fn new(
        subject: ValueId,
        others: impl IntoIterator<Item = Option<ValueId>>,
        shortcut: impl Fn(&mut Frame) -> Result<Option<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        Self { subject, others: others.into_iter().flatten().collect(), shortcut: Box::new(shortcut), mask: None }
    }

    pub fn with_mask(self, mask: Option<Mask>) -> Self {
        Self { mask, ..self }
    }

    /// All that the shortcut reads. None may be computed inside the pattern.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        self.others.iter().copied().chain([self.subject]).chain(self.mask.iter().flat_map(Mask::operands))
    }

    /// The node that replaces `nodes`, which are in order and have one output each.
    pub fn into_node(self, nodes: &[&Node], numbers_rank: usize, mask: Option<ValueId>) -> Option<Node> {
        let step = |node: &&Node| match (&node.action, &node.outputs[..]) {
            (Action::Operator(operator), &[Some(output)]) => Some(Step {
                op_type: node.op_type.clone(),
                operator: operator.clone(),
                inputs: node.inputs.clone(),
                output,
            }),
            _ => None,
        };
        let steps = nodes.iter().map(step).collect::<Option<Vec<Step>>>()?;
        let (on_host, on_device) = (outer_inputs(&steps, true), outer_inputs(&steps, false));
        let host_inputs = HOST_INPUTS.get(..on_host.len())?;
        let inputs: Vec<ValueId> = on_host.into_iter().chain(on_device).chain(mask).collect();

        let op_type = steps.iter().map(|step| step.op_type.as_str()).collect::<Vec<_>>().join("+");
        let (last, node_inputs) = (nodes.last()?, inputs.iter().copied().map(Some).collect());
        let fused = Fused { fusion: self, steps, inputs, host_inputs: host_inputs.len(), numbers_rank };
        let operator = Operator::new(move |call| fused.run(call)).host_inputs(host_inputs);
        let is_growing = |node: &&Node| matches!(&node.action, Action::Operator(operator) if operator.grows);
        let operator = if nodes.iter().any(is_growing) { operator.grows() } else { operator };
        let node = Node::new(&op_type, Action::Operator(operator), node_inputs, last.outputs.clone());
        Some(Node { name: last.name.clone(), ..node })
    }
}

/// The values from outside that the steps take on the host, or those that they take on the device.
fn outer_inputs(steps: &[Step], on_host: bool) -> Vec<ValueId> {
    let mut found = Vec::new();
    for step in steps {
        for (index, &input) in step.inputs.iter().enumerate() {
            let is_new = |id: &ValueId| !found.contains(id) && steps.iter().all(|step| step.output != *id);
            found.extend(input.filter(|id| step.operator.host_inputs.contains(&index) == on_host && is_new(id)));
        }
    }
    found
}

struct Fused {
    fusion: Fusion,
    steps: Vec<Step>,
    /// What the steps call each of the node's inputs.
    inputs: Vec<ValueId>,
    /// How many of them are on the host.
    host_inputs: usize,
    /// Broadcasting with the pattern's numbers would raise the result to this rank.
    numbers_rank: usize,
}

impl Fused {
    fn run(&self, call: &Call) -> Result<Tensor> {
        let mut frame = Frame { fused: self, call, results: Vec::new() };
        let subject = frame.get(self.fusion.subject)?;
        if subject.dtype().is_float()
            && !subject.is_empty()
            && let Some(result) = unless_refused((self.fusion.shortcut)(&mut frame))?.flatten()
            && result.rank() >= self.numbers_rank
        {
            return Ok(result);
        }
        frame.results.clear();
        for (done, step) in self.steps.iter().enumerate() {
            let result = frame.run(step.output)?;
            let is_needed = |id: ValueId| self.steps[done + 1..].iter().any(|later| later.inputs.contains(&Some(id)));
            frame.results.retain(|&(id, _)| is_needed(id));
            frame.set(step.output, result);
        }
        frame.results.pop().map(|(_, result)| result).ok_or_else(lost)
    }
}

fn lost() -> crate::Error {
    error!(Kernel, "a fused operator lacks one of its values")
}

/// The values of one run of a fused operator, under the ids that they had when the pattern was matched.
pub(super) struct Frame<'a> {
    fused: &'a Fused,
    call: &'a Call<'a>,
    results: Vec<(ValueId, Tensor)>,
}

impl<'a> Frame<'a> {
    /// One of the pattern's operands, on the call's device.
    pub fn get(&self, id: ValueId) -> Result<&'a Tensor> {
        self.call.input(self.position(id, false).ok_or_else(lost)?)
    }

    pub fn optional(&self, id: Option<ValueId>) -> Result<Option<&'a Tensor>> {
        id.map(|id| self.get(id)).transpose()
    }

    /// An operand that its node reads as numbers.
    pub fn integers(&self, id: ValueId) -> Result<Vec<i64>> {
        self.call.input(self.position(id, true).ok_or_else(lost)?)?.to_vec()
    }

    /// The value of [`Fusion::mask`].
    pub fn mask(&self) -> Option<&'a Tensor> {
        self.fused.fusion.mask.as_ref().and(self.call.inputs.last()?.as_ref())
    }

    /// Gives a value inside the pattern, for [`Self::run`].
    pub fn set(&mut self, id: ValueId, tensor: Tensor) {
        self.results.retain(|&(other, _)| other != id);
        self.results.push((id, tensor));
    }

    /// Runs the one node that gave `output`.
    pub fn run(&self, output: ValueId) -> Result<Tensor> {
        let step = self.fused.steps.iter().find(|step| step.output == output).ok_or_else(lost)?;
        let (mut inputs, mut known) = (Vec::new(), Vec::new());
        for (index, &id) in step.inputs.iter().enumerate() {
            let on_host = step.operator.host_inputs.contains(&index);
            let position = id.and_then(|id| self.position(id, on_host));
            let result = self.results.iter().find(|(result, _)| Some(*result) == id).map(|(_, tensor)| tensor);
            inputs.push(result.or_else(|| self.call.optional(position?)).cloned());
            known.push(position.and_then(|position| self.call.known.get(position)?.clone()));
        }
        let result = step.operator.run(&Call { inputs: &inputs, known: &known, outputs: 1, ..*self.call })?.pop();
        result.ok_or_else(lost)?.to_device(self.call.device)
    }

    fn position(&self, id: ValueId, on_host: bool) -> Option<usize> {
        let Fused { inputs, host_inputs, .. } = self.fused;
        (0..inputs.len()).find(|&index| inputs[index] == id && (index < *host_inputs) == on_host)
    }
}

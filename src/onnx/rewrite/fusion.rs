//! One operator in the place of several nodes. Shapes are known only in a run, so it keeps those nodes, and runs
//! them when its fast path declines.

use super::pattern::Match;
use crate::onnx::graph::{Action, Node, Value, ValueId, label};
use crate::onnx::ops::Operator;
use crate::onnx::ops::fused::{Assumptions, FastPath, Frame, FusedOperator, Mask, Outcome, ReplacedNode};
use crate::{DType, Result};

/// Matches a pattern whose last node gives this value.
pub(super) type Rule = fn(&mut Match, ValueId) -> Option<Fusion>;

/// What a rule found.
pub(super) struct Fusion {
    /// The main operand. A fast path is tried only if this is a float, and no operand is empty.
    pub subject: ValueId,
    /// What else the fast path reads.
    others: Vec<ValueId>,
    pub fast_path: Box<FastPath>,
    /// Values that the fast path needs and the graph does not yet have. They become [`Frame::masks`].
    pub mask: Option<Mask>,
    /// The half type of the result, for a pattern that could overflow in it. If the fast path declines, the nodes
    /// then run in F32 as the fast path would have, so that declining costs only time.
    pub half_result: Option<DType>,
    /// Whether to fuse even if others read values inside the pattern. The nodes that give those stay in the graph.
    pub allows_other_readers: bool,
}

/// The positions of host inputs, which come first. No pattern has more.
const HOST_INPUTS: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

impl Fusion {
    pub fn new(
        subject: ValueId,
        others: impl IntoIterator<Item = Option<ValueId>>,
        fast_path: impl Fn(&mut Frame) -> Result<Outcome> + Send + Sync + 'static,
    ) -> Self {
        let (others, fast_path) = (others.into_iter().flatten().collect(), Box::new(fast_path));
        Self { subject, others, fast_path, mask: None, half_result: None, allows_other_readers: false }
    }

    /// All that the fast path reads. None may be computed inside the pattern.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        self.others.iter().copied().chain([self.subject]).chain(self.mask.iter().flat_map(Mask::operands))
    }

    /// The node that replaces `nodes`, which are in order and have one output each. `mask` has the mask's parts.
    pub fn into_node(
        self,
        nodes: &[&Node],
        values: &[Value],
        assumptions: Assumptions,
        mask: &[ValueId],
    ) -> Option<Node> {
        let step = |node: &&Node| match (&node.action, &node.outputs[..]) {
            (Action::Operator(operator), &[Some(output)]) => {
                Some(ReplacedNode { operator: operator.clone(), inputs: node.inputs.clone(), output })
            }
            _ => None,
        };
        let steps = nodes.iter().map(step).collect::<Option<Vec<ReplacedNode>>>()?;
        let (on_host, on_device) = (outer_inputs(&steps, true), outer_inputs(&steps, false));
        let host_inputs = HOST_INPUTS.get(..on_host.len())?;
        let inputs: Vec<ValueId> = on_host.into_iter().chain(on_device).chain(mask.iter().copied()).collect();

        let op_type = nodes.iter().map(|node| node.op_type.as_str()).collect::<Vec<_>>().join("+");
        let (last, node_inputs) = (nodes.last()?, inputs.iter().copied().map(Some).collect());
        let label = label(&op_type, &last.name, &values[steps.last()?.output].name);
        let Self { subject, fast_path, mask, half_result, .. } = self;
        let fused = FusedOperator {
            label,
            subject,
            fast_path,
            mask,
            half_result,
            steps,
            inputs,
            host_inputs: host_inputs.len(),
            assumptions,
        };
        let operator = Operator::new(move |call| fused.run(call)).host_inputs(host_inputs);
        let is_growing = |node: &&Node| matches!(&node.action, Action::Operator(operator) if operator.grows);
        let operator = if nodes.iter().any(is_growing) { operator.grows() } else { operator };
        let node = Node::new(&op_type, Action::Operator(operator), node_inputs, last.outputs.clone());
        Some(Node { name: last.name.clone(), ..node })
    }
}

/// The values from outside that the steps take on the host, or those that they take on the device.
fn outer_inputs(steps: &[ReplacedNode], on_host: bool) -> Vec<ValueId> {
    let mut found = Vec::new();
    for step in steps {
        for (index, &input) in step.inputs.iter().enumerate() {
            let is_new = |id: &ValueId| !found.contains(id) && steps.iter().all(|step| step.output != *id);
            found.extend(input.filter(|id| step.operator.host_inputs.contains(&index) == on_host && is_new(id)));
        }
    }
    found
}

//! What a rule returns for a match, and how that becomes one node with a [`FusedOperator`].

use super::pattern::Match;
use crate::onnx::graph::{Action, Node, Value, ValueId, label};
use crate::onnx::ops::Operator;
use crate::onnx::ops::fused::{Assumptions, FastPath, Frame, FusedOperator, Mask, Outcome, ReplacedNode};
use crate::{DType, Result};

/// Tries to match a pattern whose last node computes this value.
pub(super) type Rule = fn(&mut Match, ValueId) -> Option<Fusion>;

/// A matched pattern.
pub(super) struct Fusion {
    /// The main operand. The fast path is tried only if this is a float tensor, and no operand is empty.
    pub subject: ValueId,
    /// The other values that the fast path reads.
    others: Vec<ValueId>,
    pub fast_path: Box<FastPath>,
    /// Attention's masks, which a new node combines. The fast path gets the result from [`Frame::masks`].
    pub mask: Option<Mask>,
    /// The dtype of the result, if it is a half type in which the pattern's intermediates could overflow. If the fast
    /// path declines, the replaced nodes then run in F32, as the fused op would have.
    pub half_result: Option<DType>,
    /// Whether to fuse even if other nodes read values inside the pattern. The nodes that compute those values then
    /// stay in the graph as well.
    pub allows_other_readers: bool,
}

/// A fused node's host inputs come first, so their positions are a prefix of this list. No pattern has more.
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

    /// Every value that the fast path reads. None of them may be computed inside the pattern.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        self.others.iter().copied().chain([self.subject]).chain(self.mask.iter().flat_map(Mask::operands))
    }

    /// The node that replaces `nodes`, which are in order and have one output each. `mask` has the outputs of the
    /// mask's node.
    pub fn into_node(
        self,
        nodes: &[&Node],
        values: &[Value],
        assumptions: Assumptions,
        mask: &[ValueId],
    ) -> Option<Node> {
        let step = |node: &&Node| {
            let Action::Operator(operator) = &node.action else { return None };
            Some(ReplacedNode { operator: operator.clone(), inputs: node.inputs.clone(), output: node.output()? })
        };
        let steps = nodes.iter().map(step).collect::<Option<Vec<ReplacedNode>>>()?;
        let (on_host, on_device) = (outer_inputs(&steps, true), outer_inputs(&steps, false));
        let (host_inputs, host_positions) = (on_host.len(), HOST_INPUTS.get(..on_host.len())?);
        let inputs: Vec<ValueId> = on_host.into_iter().chain(on_device).chain(mask.iter().copied()).collect();

        let op_type = nodes.iter().map(|node| node.op_type.as_str()).collect::<Vec<_>>().join("+");
        let (last, node_inputs) = (nodes.last()?, inputs.iter().copied().map(Some).collect());
        let label = label(&op_type, &last.name, &values[steps.last()?.output].name);
        let Self { subject, fast_path, mask, half_result, .. } = self;
        let fused =
            FusedOperator { label, subject, fast_path, mask, half_result, steps, inputs, host_inputs, assumptions };
        let grows = fused.steps.iter().any(|step| step.operator.grows);
        let operator = Operator::new(move |call| fused.run(call)).host_inputs(host_positions);
        let operator = if grows { operator.grows() } else { operator };
        let node = Node::new(&op_type, Action::Operator(operator), node_inputs, last.outputs.clone());
        Some(Node { name: last.name.clone(), ..node })
    }
}

/// The values from outside the pattern that its nodes take as host inputs, or else those that they take as other
/// inputs.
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

//! Compiles a block into a list of steps that does not depend on the device. Each step lists the values that it is the
//! last to need, which the runner frees after it.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::usage::{self, Usage};
use crate::DType;
use crate::onnx::Dim;
use crate::onnx::graph::{Action, Block, Node, Value, ValueId};
use crate::onnx::ops::Operator;

/// The steps of one block.
pub(super) struct BlockPlan {
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    pub steps: Vec<Step>,
    /// The block's own values that are still live after its last step.
    pub frees: Vec<ValueId>,
}

pub(super) struct Step {
    pub label: String,
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    pub action: Action<Box<BlockPlan>>,
    /// Whether the node is shape arithmetic whose result the host will read.
    pub feeds_host: bool,
    /// A number that two steps share only if they compute the same function. Only such a step's result is memoised.
    pub computation: Option<usize>,
    /// For a `Loop`, the dtype and shape of each scan output if it runs no iterations.
    pub empty_scans: Vec<(DType, Vec<usize>)>,
    pub frees: Vec<ValueId>,
}

/// Numbers the distinct computations. One is an operator's key, a count of outputs, and [`Step::feeds_host`], which may
/// decide the device that it runs on.
pub(super) type Computations = FxHashMap<(Arc<str>, usize, bool), usize>;

impl BlockPlan {
    pub fn new(block: Block, values: &[Value], usage: &[Usage], computations: &mut Computations) -> Self {
        // For each of the block's own values, the position of the last step that needs it. For an output it is `end`.
        let end = block.nodes.len();
        let mut last_uses: FxHashMap<ValueId, usize> = block.inputs.iter().map(|&id| (id, 0)).collect();
        for (index, node) in block.nodes.iter().enumerate() {
            node.visit_uses(&mut |id| last_uses.get_mut(&id).into_iter().for_each(|last| *last = index));
            last_uses.extend(node.outputs.iter().flatten().map(|&id| (id, index)));
        }
        block.outputs.iter().for_each(|id| last_uses.get_mut(id).into_iter().for_each(|last| *last = end));

        let mut steps: Vec<Step> =
            block.nodes.into_iter().map(|node| Step::new(node, values, usage, computations)).collect();
        let mut frees = Vec::new();
        for (id, last) in last_uses {
            steps.get_mut(last).map_or(&mut frees, |step| &mut step.frees).push(id);
        }
        Self { inputs: block.inputs, outputs: block.outputs, steps, frees }
    }
}

impl Step {
    fn new(node: Node, values: &[Value], usage: &[Usage], computations: &mut Computations) -> Self {
        let (label, feeds_host) = (node.label(values), usage::feeds_host(&node, usage));
        let computation = match &node.action {
            Action::Operator(Operator { key: Some(key), .. }) => {
                let next = computations.len();
                Some(*computations.entry((key.clone(), node.outputs.len(), feeds_host)).or_insert(next))
            }
            _ => None,
        };
        let mut plan = |block| Box::new(BlockPlan::new(block, values, usage, computations));
        let mut empty_scans = Vec::new();
        let action = match node.action {
            Action::Operator(operator) => Action::Operator(operator),
            Action::Sequence(op) => Action::Sequence(op),
            Action::If(branches) => Action::If(branches.map(plan)),
            Action::Loop(body) => {
                let scans = node.outputs.iter().skip(body.inputs.len().saturating_sub(2));
                empty_scans.extend(scans.map(|id| empty_scan(id.map(|id| &values[id]))));
                Action::Loop(plan(body))
            }
        };
        Self {
            label,
            inputs: node.inputs,
            outputs: node.outputs,
            action,
            feeds_host,
            computation,
            empty_scans,
            frees: Vec::new(),
        }
    }
}

fn empty_scan(declared: Option<&Value>) -> (DType, Vec<usize>) {
    let dims = declared.and_then(|value| value.shape.as_ref()?.get(1..)).unwrap_or_default();
    let sizes = dims.iter().map(|dim| if let Dim::Fixed(size) = dim { *size } else { 0 });
    let dtype = declared.and_then(|value| value.inferred_dtype.or(value.dtype));
    (dtype.unwrap_or(DType::F32), std::iter::once(0).chain(sizes).collect())
}

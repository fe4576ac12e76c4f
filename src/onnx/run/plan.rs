//! A graph made ready to run, on whatever device: its steps, and the values that each is the last to need.

use rustc_hash::FxHashMap;

use super::usage::{self, Usage};
use crate::DType;
use crate::onnx::Dim;
use crate::onnx::graph::{Action, Block, Node, Value, ValueId};
use crate::onnx::ops::Operator;

/// A block's steps.
pub(super) struct BlockPlan {
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    pub steps: Vec<Step>,
    /// The values of its own that are left when the last step is done.
    pub frees: Vec<ValueId>,
}

pub(super) struct Step {
    pub label: String,
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    pub work: Work,
    pub frees: Vec<ValueId>,
}

pub(super) enum Work {
    Operator {
        operator: Operator,
        feeds_host: bool,
    },
    If(Box<[BlockPlan; 2]>),
    Loop {
        body: Box<BlockPlan>,
        /// The dtype and shape of each scan output after no turns.
        empty_scans: Vec<(DType, Vec<usize>)>,
    },
}

impl BlockPlan {
    pub fn new(block: Block, values: &[Value], usage: &[Usage]) -> Self {
        // The position of the last step that needs each of the block's own values, or one past the last step.
        let end = block.nodes.len();
        let mut last_uses: FxHashMap<ValueId, usize> = block.inputs.iter().map(|&id| (id, 0)).collect();
        for (index, node) in block.nodes.iter().enumerate() {
            node.visit_uses(&mut |id| last_uses.get_mut(&id).into_iter().for_each(|last| *last = index));
            last_uses.extend(node.outputs.iter().flatten().map(|&id| (id, index)));
        }
        block.outputs.iter().for_each(|id| last_uses.get_mut(id).into_iter().for_each(|last| *last = end));

        let mut steps: Vec<Step> = block.nodes.into_iter().map(|node| Step::new(node, values, usage)).collect();
        let mut frees = Vec::new();
        for (id, last) in last_uses {
            steps.get_mut(last).map_or(&mut frees, |step| &mut step.frees).push(id);
        }
        Self { inputs: block.inputs, outputs: block.outputs, steps, frees }
    }
}

impl Step {
    fn new(node: Node, values: &[Value], usage: &[Usage]) -> Self {
        let (label, feeds_host) = (node.label(values), usage::feeds_host(&node, usage));
        let routine = |block| BlockPlan::new(block, values, usage);
        let work = match node.action {
            Action::Operator(operator) => Work::Operator { operator, feeds_host },
            Action::If(branches) => Work::If(Box::new(branches.map(routine))),
            Action::Loop(body) => {
                let scans = node.outputs.iter().skip(body.inputs.len().saturating_sub(2));
                let empty_scans = scans.map(|id| empty_scan(id.map(|id| &values[id]))).collect();
                Work::Loop { body: Box::new(routine(body)), empty_scans }
            }
        };
        Self { label, inputs: node.inputs, outputs: node.outputs, work, frees: Vec::new() }
    }
}

fn empty_scan(declared: Option<&Value>) -> (DType, Vec<usize>) {
    let dims = declared.and_then(|value| value.shape.as_ref()?.get(1..)).unwrap_or_default();
    let sizes = dims.iter().map(|dim| if let Dim::Fixed(size) = dim { *size } else { 0 });
    let dtype = declared.and_then(|value| value.inferred_dtype.or(value.dtype));
    (dtype.unwrap_or(DType::F32), std::iter::once(0).chain(sizes).collect())
}

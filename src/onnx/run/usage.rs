//! Works out how each value of a graph is used, which decides on which device and when it is computed. A forward pass
//! finds the values that depend on data on the device, and a backward pass finds those that the host will read.

use super::SMALL;
use crate::DType;
use crate::onnx::graph::{Action, Block, Graph, Node, ValueId};
use crate::onnx::ops::Operator;

#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub is_used: bool,
    /// The dtype that was inferred at load. A debug build checks it in each run.
    pub dtype: Option<DType>,
    /// How often the value's elements are read. A read inside a loop, of a value from outside it, counts as more than
    /// one.
    pub reads: usize,
    /// Whether the value depends on the elements of an input or of a large constant, and so is computed on the device.
    is_from_device: bool,
    /// Whether the value is read on the host, or goes into shape arithmetic whose result is.
    is_wanted_on_host: bool,
    /// The number of loops around the value's definition.
    loops: usize,
}

pub(super) fn of(graph: &Graph) -> Vec<Usage> {
    let mut usage = vec![Usage::default(); graph.values.len()];
    for (usage, value) in usage.iter_mut().zip(&graph.values) {
        usage.dtype = value.inferred_dtype;
        usage.is_from_device = value.weight().is_some_and(|tensor| tensor.len() > SMALL);
    }
    for &id in graph.main.inputs.iter().filter(|&&id| graph.values[id].default.is_none()) {
        usage[id].is_from_device = true;
    }
    graph.main.visit_uses(&mut |id| usage[id].is_used = true);
    forward(&graph.main, 0, &mut usage);
    backward(&graph.main, &mut usage);
    usage
}

/// Whether a node is shape arithmetic whose result the host will read.
pub(super) fn feeds_host(node: &Node, usage: &[Usage]) -> bool {
    node.outputs.iter().flatten().any(|&id| usage[id].is_wanted_on_host && !usage[id].is_from_device)
}

/// Whether an operator computes on an input, as opposed to reading it on the host or taking its shape.
pub(super) fn is_data(operator: &Operator, index: usize) -> bool {
    !operator.host_inputs.contains(&index) && !operator.shape_inputs.contains(&index)
}

fn inputs(node: &Node) -> impl Iterator<Item = (usize, ValueId)> {
    node.inputs.iter().enumerate().filter_map(|(index, id)| Some((index, (*id)?)))
}

fn forward(block: &Block, loops: usize, usage: &mut [Usage]) {
    let read = |usage: &mut Usage| usage.reads += if usage.loops < loops { 2 } else { 1 };
    block.inputs.iter().for_each(|&id| usage[id].loops = loops);
    for node in &block.nodes {
        let mut is_from_device = false;
        for (index, id) in inputs(node) {
            match &node.action {
                Action::Operator(operator) if operator.shape_inputs.contains(&index) => continue,
                Action::Operator(operator) => is_from_device |= is_data(operator, index) && usage[id].is_from_device,
                Action::Sequence(op) => is_from_device |= !op.reads_on_host(index) && usage[id].is_from_device,
                Action::If(_) | Action::Loop(_) => {}
            }
            read(&mut usage[id]);
        }
        let inner_loops = loops + usize::from(matches!(node.action, Action::Loop(_)));
        node.blocks().iter().for_each(|block| forward(block, inner_loops, usage));
        for &id in node.outputs.iter().flatten() {
            (usage[id].is_from_device, usage[id].loops) = (is_from_device, loops);
        }
    }
    block.outputs.iter().for_each(|&id| read(&mut usage[id]));
}

fn backward(block: &Block, usage: &mut [Usage]) {
    for node in block.nodes.iter().rev() {
        for block in node.blocks() {
            // The first output of a loop's body is the condition, which the host always reads.
            let condition = matches!(node.action, Action::Loop(_)).then_some(true);
            let outputs = node.outputs.iter().map(|id| id.is_some_and(|id| usage[id].is_wanted_on_host));
            let wanted: Vec<bool> = condition.into_iter().chain(outputs).collect();
            block.outputs.iter().zip(wanted).for_each(|(&id, wanted)| usage[id].is_wanted_on_host |= wanted);
            backward(block, usage);
        }
        let feeds_host = feeds_host(node, usage);
        for (index, id) in inputs(node) {
            usage[id].is_wanted_on_host |= match &node.action {
                Action::Operator(operator) => {
                    operator.host_inputs.contains(&index) || feeds_host && is_data(operator, index)
                }
                Action::Sequence(op) => op.reads_on_host(index),
                Action::If(_) => true,
                Action::Loop(body) => index < 2 || usage[body.inputs[index]].is_wanted_on_host,
            };
        }
    }
}

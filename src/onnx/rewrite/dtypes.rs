//! Infers each value's dtype from those of the model's inputs and constants, by the rule in each operator's row.
//!
//! The types that a file declares for other values are not used. Nothing checks them, and tools that convert a model to
//! F16 often leave them as they were.

use super::use_counts::UseCounts;
use crate::DType::{self, Bool, I64};
use crate::Result;
use crate::onnx::graph::{Action, Block, Graph, Node, Value};
use crate::onnx::ops::NodeDtypes;

/// Fills in [`Value::inferred_dtype`].
pub(super) fn apply(graph: &mut Graph, _: &mut UseCounts, main: &mut Block) -> Result<()> {
    for value in &mut graph.values {
        value.inferred_dtype = value.constant.as_ref().map(|constant| constant.dtype());
    }
    for &id in &main.inputs {
        let input = &mut graph.values[id];
        // A run's input is checked against the declared dtype, but a default is not, so the two must agree.
        let agrees = |dtype: &DType| input.default.as_ref().is_none_or(|default| default.dtype() == *dtype);
        input.inferred_dtype = input.dtype.filter(agrees);
    }
    infer_block(&mut graph.values, main);
    Ok(())
}

fn infer_block(values: &mut [Value], block: &Block) {
    for node in &block.nodes {
        let inputs: Vec<Option<DType>> = node.inputs.iter().map(|id| values[(*id)?].inferred_dtype).collect();
        let outputs = match &node.action {
            Action::Operator(operator) => {
                let known = NodeDtypes { attributes: &node.attributes, inputs: &inputs };
                (0..node.outputs.len()).map(|output| (operator.output_dtype)(&known, output)).collect()
            }
            Action::If(branches) => {
                branches.iter().for_each(|branch| infer_block(values, branch));
                let [first, second] = branches.each_ref().map(|branch| of_outputs(values, branch));
                first.into_iter().zip(second).map(|(first, second)| first.filter(|_| first == second)).collect()
            }
            Action::Sequence(_) => Vec::new(),
            Action::Loop(body) => of_loop(values, body, inputs.get(2..).unwrap_or_default()),
        };
        for (id, dtype) in node.outputs.iter().zip(outputs) {
            id.iter().for_each(|&id| values[id].inferred_dtype = dtype);
        }
    }
}

fn of_outputs(values: &[Value], block: &Block) -> Vec<Option<DType>> {
    block.outputs.iter().map(|&id| values[id].inferred_dtype).collect()
}

/// The dtypes of a loop's outputs. It assumes that the body keeps the dtypes of the carried values, and discards all
/// that it inferred in the body if that turns out to be false.
fn of_loop(values: &mut [Value], body: &Block, carried: &[Option<DType>]) -> Vec<Option<DType>> {
    for (&id, &dtype) in body.inputs.iter().zip([Some(I64), Some(Bool)].iter().chain(carried)) {
        values[id].inferred_dtype = dtype;
    }
    infer_block(values, body);
    let mut outputs: Vec<Option<DType>> = of_outputs(values, body).into_iter().skip(1).collect();
    if carried.iter().zip(&outputs).any(|(first, next)| first.is_some() && first != next) {
        forget(values, body);
        return Vec::new();
    }
    // A loop that runs no iterations returns its initial values, so an output's dtype is known only if theirs is.
    outputs.iter_mut().zip(carried).for_each(|(output, &first)| *output = first);
    outputs
}

fn forget(values: &mut [Value], block: &Block) {
    let outputs = block.nodes.iter().flat_map(|node| node.outputs.iter().flatten());
    block.inputs.iter().chain(outputs).for_each(|&id| values[id].inferred_dtype = None);
    block.nodes.iter().flat_map(Node::blocks).for_each(|inner| forget(values, inner));
}

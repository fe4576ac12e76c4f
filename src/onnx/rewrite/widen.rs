//! Keeps the intermediates of an F16 graph in F32 where they could overflow.
//!
//! F16 ends at 65504, so the square of 256 is already infinite. ONNX Runtime's CPU provider computes a whole F16 graph
//! in F32, so a converted model may have such intermediates and still work there. Fused norms and attention compute in
//! F32 by themselves. This pass covers the spellings that no pattern matches, without widening the whole model:
//!
//! 1. It finds the nodes whose result is often far larger than their inputs, and is read by more arithmetic: powers,
//!    squares, exponentials and sums, and the scores and masks that go into a softmax.
//! 2. It runs each such node in F32, and also the arithmetic and the views that follow, up to a softmax or to any other
//!    operator. Every value keeps its F16 form as a `Cast`, which the next pass removes if nothing reads it.
//!
//! BF16 has the range of F32, and needs none of this.

use rustc_hash::FxHashMap;

use super::use_counts::UseCounts;
use crate::onnx::graph::{Block, Graph, Node, ValueId};
use crate::onnx::ops::fused::Mask;
use crate::{DType, Result};

/// The operators whose result can overflow for inputs of an ordinary size.
const OVERFLOWING: &[&str] =
    &["CumSum", "Exp", "Pow", "ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum", "ReduceSumSquare"];

/// The operators that are computed in F32 once one of their inputs is: those that are cheap, and have no weights.
///
/// The list must be wide. If a value reached one operand of a node unrounded, and the other through an operator that is
/// missing here, the node would divide a number by infinity, or subtract a rounded value from itself.
#[rustfmt::skip]
const CARRYING: &[&str] = &[
    "Abs", "Add", "ArgMax", "ArgMin", "AveragePool", "Cast", "Ceil", "Clip", "Concat", "Cos", "Div", "Equal",
    "Expand", "Flatten", "Floor", "Gather", "GatherElements", "GatherND", "GlobalAveragePool", "GlobalMaxPool",
    "Greater", "GreaterOrEqual", "IsInf", "LeakyRelu", "Less", "LessOrEqual", "Log", "LpNormalization", "Max",
    "MaxPool", "Mean", "Min", "Mod", "Mul", "Neg", "Pad", "Reciprocal", "ReduceLogSum", "ReduceMax", "ReduceMean",
    "ReduceMin", "Relu", "Reshape", "Round", "Sin", "Slice", "Split", "Sqrt", "Squeeze", "Sub", "Sum", "Tile", "TopK",
    "Transpose", "Trilu", "Unsqueeze", "Where",
];

fn carries_f32(op_type: &str) -> bool {
    OVERFLOWING.contains(&op_type) || CARRYING.contains(&op_type)
}

/// What reads a value. A value has no entry unless one of its readers could take it in F32.
#[derive(Clone, Copy, Default)]
struct Readers {
    /// A sum or a mean reads it directly.
    sum: bool,
    /// It reaches a softmax, perhaps through other arithmetic.
    softmax: bool,
}

pub(super) fn apply(graph: &mut Graph, uses: &mut UseCounts, block: &mut Block) -> Result<()> {
    let mut readers = FxHashMap::<ValueId, Readers>::default();
    for node in block.nodes.iter().rev() {
        let is_softmax = matches!(&*node.op_type, "Softmax" | "LogSoftmax" | Mask::OP_TYPE);
        let feeds_softmax = node.output().and_then(|id| readers.get(&id)).is_some_and(|next| next.softmax);
        for &id in node.inputs.iter().flatten().filter(|_| is_softmax || carries_f32(&node.op_type)) {
            let entry = readers.entry(id).or_default();
            entry.sum |= matches!(&*node.op_type, "AveragePool" | "GlobalAveragePool" | "ReduceMean" | "ReduceSum");
            entry.softmax |= is_softmax || feeds_softmax;
        }
    }

    // For each F16 value that was computed in F32, the value before it was rounded.
    let mut unrounded = FxHashMap::default();
    for mut node in std::mem::take(&mut block.nodes) {
        node.blocks_mut().iter_mut().try_for_each(|inner| apply(graph, uses, inner))?;
        let dtype = |id: &ValueId| graph.values[*id].inferred_dtype;
        let half_output = node.output().filter(|id| dtype(id) == Some(DType::F16));
        let is_softmax = matches!(&*node.op_type, "Softmax" | "LogSoftmax");
        let starts = half_output.and_then(|id| readers.get(&id)).is_some_and(|&next| may_overflow(graph, &node, next));
        let continues = (is_softmax || carries_f32(&node.op_type))
            && node.inputs.iter().flatten().any(|id| unrounded.contains_key(id));
        // An input of unknown dtype could be F16, and would then not mix with the widened ones.
        let widens =
            (starts || continues) && node.inputs.iter().chain(&node.outputs).flatten().all(|id| dtype(id).is_some());
        // Fused attention and its mask take F32 and F16 operands together, and fused attention still gives F16.
        let takes_either = node.op_type == Mask::OP_TYPE || node.op_type.contains("+Softmax+") && half_output.is_some();

        for input in node.inputs.iter_mut().flatten().filter(|_| widens || takes_either) {
            if let Some(&wide) = unrounded.get(input) {
                uses.release(graph, std::mem::replace(input, wide));
                uses.acquire(wide);
            } else if widens && graph.values[*input].inferred_dtype == Some(DType::F16) {
                let wide = add_f32_value(graph, uses, *input);
                block.nodes.push(Node::cast(&graph.registry, std::mem::replace(input, wide), DType::F32, wide)?);
            }
        }
        let mut casts = Vec::new();
        for output in node.outputs.iter_mut().flatten().filter(|_| widens) {
            if graph.values[*output].inferred_dtype == Some(DType::F16) {
                let wide = add_f32_value(graph, uses, *output);
                let half = std::mem::replace(output, wide);
                casts.push(Node::cast(&graph.registry, wide, DType::F16, half)?);
                unrounded.extend((!is_softmax).then_some((half, wide)));
            }
        }
        block.nodes.extend([node].into_iter().chain(casts));
    }
    Ok(())
}

fn may_overflow(graph: &Graph, node: &Node, readers: Readers) -> bool {
    match &*node.op_type {
        "Mul" => readers.sum || node.input(0) == node.input(1),
        // Two masks that each hide a key with -65504.
        "Add" => readers.softmax,
        // Attention's scores. A product with a weight is left alone, since each run would have to widen the weight.
        "Einsum" | "MatMul" | "MatMul+Add" => {
            readers.softmax && node.inputs.iter().take(2).flatten().all(|&id| graph.values[id].weight().is_none())
        }
        op_type => OVERFLOWING.contains(&op_type),
    }
}

/// A new F32 value with one use. It takes the name of `half`, so that an error names its node as before.
fn add_f32_value(graph: &mut Graph, uses: &mut UseCounts, half: ValueId) -> ValueId {
    let id = uses.add_value(graph);
    uses.acquire(id);
    (graph.values[id].name, graph.values[id].inferred_dtype) = (graph.values[half].name.clone(), Some(DType::F32));
    id
}

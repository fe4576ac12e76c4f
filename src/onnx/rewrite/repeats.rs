//! Common subexpression elimination. Exporters compute the same sizes and masks again for each layer.

use rustc_hash::FxHashMap;

use super::use_counts::UseCounts;
use crate::layout::MAX_RANK;
use crate::onnx::graph::{Graph, Node, ValueId};
use crate::{DType, Tensor};

/// Only these operators are deduplicated. Doing so for others could give a value inside a pattern a second reader,
/// which would keep the pattern from being fused.
const SHARED: &[&str] = &["Concat", "Gather", "Shape", "Slice", "Squeeze", "Unsqueeze", "Where"];

/// The output of each distinct node so far in one block.
#[derive(Default)]
pub(super) struct Repeats(FxHashMap<NodeKey, ValueId>);

#[derive(PartialEq, Eq, Hash)]
struct NodeKey {
    op_type: String,
    attributes: Vec<(String, Vec<i64>)>,
    inputs: Vec<Option<OperandKey>>,
}

#[derive(PartialEq, Eq, Hash)]
enum OperandKey {
    Value(ValueId),
    /// A short constant is compared by its contents, since exporters give each use a copy of its own.
    Literal(DType, Vec<usize>, Vec<u8>),
}

impl Repeats {
    /// If the node repeats an earlier one, returns the earlier node's output and then its own.
    pub fn find(&mut self, graph: &Graph, uses: &UseCounts, node: &Node) -> Option<[ValueId; 2]> {
        let ([Some(output)], true) = (&node.outputs[..], SHARED.contains(&node.op_type.as_str())) else { return None };
        let literal =
            |tensor: &Tensor| Some(OperandKey::Literal(tensor.dtype(), tensor.shape().into(), tensor.to_bytes().ok()?));
        let operand = |id: ValueId| {
            let short = graph.values[id].constant.as_ref().filter(|tensor| tensor.len() <= MAX_RANK);
            short.and_then(literal).unwrap_or(OperandKey::Value(id))
        };
        let inputs = node.inputs.iter().map(|id| id.map(operand)).collect();
        let key = NodeKey { op_type: node.op_type.clone(), attributes: node.attributes.as_integers()?, inputs };
        let first = self.0.entry(key).or_insert(*output);
        // An earlier output that has no uses left cannot be reused: if it was folded, its constant has been freed.
        if uses.count(*first) == 0 {
            *first = *output;
        }
        (first != output).then_some([*first, *output])
    }
}

//! Finds the nodes that repeat an earlier one. Exporters work out the same sizes and masks again for each layer.

use rustc_hash::FxHashMap;

use super::use_counts::UseCounts;
use crate::layout::MAX_RANK;
use crate::onnx::graph::{Graph, Node, ValueId};
use crate::{DType, Tensor};

/// Sharing other operators would give a value inside a pattern a second user, and so keep it from being fused.
const SHARED: &[&str] = &["Concat", "Gather", "Shape", "Slice", "Squeeze", "Unsqueeze", "Where"];

/// The output of each distinct node so far in one block.
#[derive(Default)]
pub(super) struct Repeats(FxHashMap<Work, ValueId>);

#[derive(PartialEq, Eq, Hash)]
struct Work {
    op_type: String,
    attributes: Vec<(String, Vec<i64>)>,
    inputs: Vec<Option<Operand>>,
}

#[derive(PartialEq, Eq, Hash)]
enum Operand {
    Value(ValueId),
    /// A short constant goes by its content, since each use has a copy of its own.
    Literal(DType, Vec<usize>, Vec<u8>),
}

impl Repeats {
    /// The output of the earlier node that this one repeats, and its own.
    pub fn find(&mut self, graph: &Graph, uses: &UseCounts, node: &Node) -> Option<[ValueId; 2]> {
        let ([Some(output)], true) = (&node.outputs[..], SHARED.contains(&node.op_type.as_str())) else { return None };
        let literal =
            |tensor: &Tensor| Some(Operand::Literal(tensor.dtype(), tensor.shape().into(), tensor.to_bytes().ok()?));
        let operand = |id: ValueId| {
            let short = graph.values[id].constant.as_ref().filter(|tensor| tensor.len() <= MAX_RANK);
            short.and_then(literal).unwrap_or(Operand::Value(id))
        };
        let inputs = node.inputs.iter().map(|id| id.map(operand)).collect();
        let work = Work { op_type: node.op_type.clone(), attributes: node.attributes.as_integers()?, inputs };
        let first = self.0.entry(work).or_insert(*output);
        // An earlier output with no use left is gone: if it was folded, its constant has been freed.
        if uses.count(*first) == 0 {
            *first = *output;
        }
        (first != output).then_some([*first, *output])
    }
}

//! Notes which weights serve only as one side of products, or only as filters, so that a CPU can keep them packed.

use rustc_hash::FxHashMap;

use super::use_counts::{UseCounts, bytes};
use crate::onnx::graph::{Block, Graph, Node, ValueId};
use crate::onnx::ops::conv::Convolution;
use crate::onnx::ops::product::Gemm;
use crate::op::Role;

pub(super) fn apply(graph: &mut Graph, usage: &UseCounts, main: &Block) {
    let mut uses = FxHashMap::default();
    count(main, &mut uses);
    for ((id, role), count) in uses {
        let value = &mut graph.values[id];
        // A weight is held twice while it is packed.
        let fits =
            value.constant.as_ref().or(value.default.as_ref()).is_some_and(|weight| usage.has_room_for(bytes(weight)));
        if fits && count == usage.count(id) {
            value.role = Some(role);
        }
    }
}

fn count(block: &Block, uses: &mut FxHashMap<(ValueId, Role), usize>) {
    for node in &block.nodes {
        node.blocks().iter().for_each(|inner| count(inner, uses));
        if let (Some(&Some(weight)), Some(role)) = (node.inputs.get(1), role_of_second_input(node)) {
            *uses.entry((weight, role)).or_default() += 1;
        }
    }
}

fn role_of_second_input(node: &Node) -> Option<Role> {
    match node.op_type.as_str() {
        "MatMul" => Some(Role::Matrix { transposed: false }),
        "Gemm" => Some(Role::Matrix { transposed: Gemm::parse(&node.attributes).ok()?.transposed[1] }),
        "Conv" => Some(Role::Filters { groups: Convolution::parse(&node.attributes).ok()?.groups }),
        _ => None,
    }
}

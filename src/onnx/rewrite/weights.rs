//! Finds the constants that can become a [`Weight`](crate::Weight): those that serve only as the right side of products,
//! or only as filters.

use rustc_hash::FxHashMap;

use super::use_counts::{UseCounts, bytes};
use crate::Result;
use crate::onnx::graph::{Block, Graph, Node, ValueId, WeightUse};
use crate::onnx::ops::conv::Convolution;
use crate::onnx::ops::product::Gemm;

pub(super) fn apply(graph: &mut Graph, uses: &mut UseCounts, main: &mut Block) -> Result<()> {
    let mut weight_uses = FxHashMap::default();
    count(main, &mut weight_uses);
    for ((id, weight_use), count) in weight_uses {
        let value = &mut graph.values[id];
        // A weight is held twice while it is packed.
        let fits = value.weight().is_some_and(|weight| uses.has_room_for(bytes(weight)));
        if fits && count == uses.count(id) {
            value.weight_use = Some(weight_use);
        }
    }
    Ok(())
}

fn count(block: &Block, uses: &mut FxHashMap<(ValueId, WeightUse), usize>) {
    for node in &block.nodes {
        node.blocks().iter().for_each(|inner| count(inner, uses));
        if let (Some(&Some(weight)), Some(weight_use)) = (node.inputs.get(1), use_of_second_input(node)) {
            *uses.entry((weight, weight_use)).or_default() += 1;
        }
    }
}

fn use_of_second_input(node: &Node) -> Option<WeightUse> {
    match node.op_type.as_str() {
        "MatMul" => Some(WeightUse::Matrix { transposed: false }),
        // With another `alpha`, a half-precision matrix is first widened, which would unpack it in each run.
        "Gemm" => {
            let gemm = Gemm::parse(&node.attributes).ok().filter(|gemm| gemm.alpha == 1.0)?;
            Some(WeightUse::Matrix { transposed: gemm.transposed[1] })
        }
        "Conv" => Some(WeightUse::Filters { groups: Convolution::parse(&node.attributes).ok()?.groups }),
        _ => None,
    }
}

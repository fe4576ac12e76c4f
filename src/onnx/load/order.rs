//! Sorts a block's nodes topologically, since not every tool writes them in an order in which they can run.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use crate::Result;
use crate::error::error;
use crate::onnx::graph::{Node, Value};

/// Kahn's algorithm. It always takes the earliest node that is ready, so a sorted list keeps its order.
pub(super) fn sort(nodes: Vec<Node>, values: &[Value]) -> Result<Vec<Node>> {
    let mut producers = FxHashMap::default();
    for (index, node) in nodes.iter().enumerate() {
        producers.extend(node.outputs.iter().flatten().map(|&id| (id, index)));
    }
    let (mut waits, mut consumers) = (vec![0_usize; nodes.len()], vec![Vec::new(); nodes.len()]);
    for (index, node) in nodes.iter().enumerate() {
        node.visit_uses(&mut |id| {
            if let Some(&producer) = producers.get(&id) {
                waits[index] += 1;
                consumers[producer].push(index);
            }
        });
    }
    let mut ready: BinaryHeap<_> = (0..nodes.len()).filter(|&index| waits[index] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(nodes.len());
    while let Some(Reverse(index)) = ready.pop() {
        order.push(index);
        for &consumer in &consumers[index] {
            waits[consumer] -= 1;
            if waits[consumer] == 0 {
                ready.push(Reverse(consumer));
            }
        }
    }
    if let Some(mut stuck) = waits.iter().position(|&waits| waits > 0) {
        // A stuck node may only depend on a cycle. Walking back through stuck producers, the first node that is met
        // twice is on the cycle itself.
        let mut seen = vec![false; nodes.len()];
        while !std::mem::replace(&mut seen[stuck], true) {
            nodes[stuck].visit_uses(&mut |id| {
                stuck = producers.get(&id).copied().filter(|&producer| waits[producer] > 0).unwrap_or(stuck);
            });
        }
        return Err(error!(Format, "the graph has a cycle: {} depends on its own output", nodes[stuck].label(values)));
    }
    let mut nodes: Vec<Option<Node>> = nodes.into_iter().map(Some).collect();
    Ok(order.into_iter().filter_map(|index| nodes[index].take()).collect())
}

//! Counts each value's uses while the passes edit the graph, and removes the constants and nodes that have none.

use crate::onnx::graph::{Block, Graph, Node, Value, ValueId};
use crate::{Result, Tensor};

/// A constant of at most this many bytes is too small to matter for peak memory, and may be copied freely.
pub(super) const SMALL_BYTES: usize = 64 << 10;

pub(super) struct UseCounts {
    /// For each value, its uses by nodes at any depth and as an output of any block.
    counts: Vec<usize>,
    /// The size of the constants that the model had before any rewrite.
    pub weight_bytes: usize,
}

pub(super) fn bytes(tensor: &Tensor) -> usize {
    tensor.len().saturating_mul(tensor.dtype().size())
}

impl UseCounts {
    pub fn of(graph: &Graph, main: &Block) -> Self {
        let mut counts = vec![0; graph.values.len()];
        main.visit_uses(&mut |id| counts[id] += 1);
        let weight_bytes = graph.values.iter().filter_map(|value| value.constant.as_ref()).map(bytes).sum();
        Self { counts, weight_bytes }
    }

    pub fn count(&self, id: ValueId) -> usize {
        self.counts[id]
    }

    /// A new value, with no use yet.
    pub fn add_value(&mut self, graph: &mut Graph) -> ValueId {
        self.counts.push(0);
        graph.add_value(Value::default())
    }

    /// Adds one use.
    pub fn acquire(&mut self, id: ValueId) {
        self.counts[id] += 1;
    }

    /// Counts every use of `from` as one of `to`.
    pub fn transfer(&mut self, from: ValueId, to: ValueId) {
        self.counts[to] += std::mem::take(&mut self.counts[from]);
    }

    /// Removes one use. A constant is freed when its last use is removed.
    pub fn release(&mut self, graph: &mut Graph, id: ValueId) {
        self.counts[id] -= 1;
        let Some(size) = graph.values[id].constant.as_ref().filter(|_| self.counts[id] == 0).map(bytes) else { return };
        graph.values[id].constant = None;
        if size > SMALL_BYTES {
            graph.device.trim_memory();
        }
    }

    /// Removes all the uses by a node that has left the graph.
    pub fn release_node(&mut self, graph: &mut Graph, node: &Node) {
        node.visit_uses(&mut |id| self.release(graph, id));
    }

    /// Whether loading can hold this many more bytes, while it replaces a weight, and stay under 1.5 times the model's
    /// size.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        bytes <= SMALL_BYTES.max(self.weight_bytes / 4)
    }
}

/// Removes the nodes whose outputs nothing uses. It goes from the last node back, so that a whole dead chain goes.
pub(super) fn remove_dead_nodes(graph: &mut Graph, uses: &mut UseCounts, block: &mut Block) -> Result<()> {
    for mut node in std::mem::take(&mut block.nodes).into_iter().rev() {
        if node.outputs.iter().flatten().all(|&id| uses.count(id) == 0) {
            uses.release_node(graph, &node);
        } else {
            node.blocks_mut().iter_mut().try_for_each(|inner| remove_dead_nodes(graph, uses, inner))?;
            block.nodes.push(node);
        }
    }
    block.nodes.reverse();
    Ok(())
}

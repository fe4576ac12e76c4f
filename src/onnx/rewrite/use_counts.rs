//! Counts each value's uses, and frees the constants and nodes that have none.

use crate::Tensor;
use crate::onnx::graph::{Block, Graph, Node, Value, ValueId};

/// A constant of at most this many bytes is not a weight, and may be copied freely.
pub(super) const SMALL_BYTES: usize = 64 << 10;

pub(super) struct UseCounts {
    /// For each value: its uses by nodes at any depth, and as an output of any block.
    counts: Vec<usize>,
    /// The size of the constants that the model came with.
    pub weight_bytes: usize,
}

pub(super) fn bytes(tensor: &Tensor) -> usize {
    tensor.len().saturating_mul(tensor.dtype().size())
}

impl UseCounts {
    pub fn of(graph: &Graph) -> Self {
        let mut counts = vec![0; graph.values.len()];
        graph.main.visit_uses(&mut |id| counts[id] += 1);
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

    pub fn acquire(&mut self, id: ValueId) {
        self.counts[id] += 1;
    }

    /// Counts every use of `from` as one of `to`.
    pub fn transfer(&mut self, from: ValueId, to: ValueId) {
        self.counts[to] += std::mem::take(&mut self.counts[from]);
    }

    /// Ends one use. A constant's last frees it.
    pub fn release(&mut self, graph: &mut Graph, id: ValueId) {
        self.counts[id] -= 1;
        let Some(size) = graph.values[id].constant.as_ref().filter(|_| self.counts[id] == 0).map(bytes) else { return };
        graph.drop_constant(id);
        if size > SMALL_BYTES {
            graph.device.trim_memory();
        }
    }

    /// Ends the uses by a node that has left the graph.
    pub fn release_node(&mut self, graph: &mut Graph, node: &Node) {
        node.visit_uses(&mut |id| self.release(graph, id));
    }

    /// Whether this many more bytes, held while a weight is replaced, keep loading under 1.5 times the model's size.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        bytes <= SMALL_BYTES.max(self.weight_bytes / 4)
    }

    pub fn remove_dead_nodes(&mut self, graph: &mut Graph, block: &mut Block) {
        for mut node in std::mem::take(&mut block.nodes).into_iter().rev() {
            if node.outputs.iter().flatten().all(|&id| self.count(id) == 0) {
                self.release_node(graph, &node);
            } else {
                node.blocks_mut().iter_mut().for_each(|inner| self.remove_dead_nodes(graph, inner));
                block.nodes.push(node);
            }
        }
        block.nodes.reverse();
    }
}

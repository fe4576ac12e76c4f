//! Applies one rule to every node of every block.

use rustc_hash::FxHashMap;

use super::fusion::Rule;
use super::mask::Mask;
use super::pattern::{Match, Producers};
use super::usage::Usage;
use crate::onnx::graph::{Block, Graph, Node, ValueId};

/// It goes from the last node to the first, so that the longest form of a pattern is met first. Each pattern has a
/// bounded size, which keeps the time linear.
pub(super) fn apply(graph: &mut Graph, usage: &mut Usage, block: &mut Block, rule: Rule) {
    let mut sweep = Sweep { graph, usage, producers: Producers::default(), masks: FxHashMap::default() };
    let (mut roots, mut kept) = (Vec::new(), Vec::new());
    for (position, mut node) in std::mem::take(&mut block.nodes).into_iter().enumerate() {
        node.blocks_mut().iter_mut().for_each(|inner| apply(sweep.graph, sweep.usage, inner, rule));
        if let [Some(output)] = node.outputs[..] {
            roots.push(output);
            sweep.producers.insert(output, (position, node));
        } else {
            kept.push((position, node));
        }
    }
    for root in roots.into_iter().rev() {
        sweep.fuse(root, rule);
    }

    // A mask comes just before its first user, at the same position, and the sort is stable.
    let masks = sweep.masks.into_iter().map(|(mask, shared)| (shared.position, mask.into_node(shared.value)));
    let mut nodes: Vec<(usize, Node)> = masks.collect();
    nodes.iter().for_each(|(_, node)| node.visit_uses(&mut |id| sweep.usage.acquire(id)));
    nodes.extend(kept.into_iter().chain(sweep.producers.into_values()));
    nodes.sort_by_key(|&(position, _)| position);
    block.nodes = nodes.into_iter().map(|(_, node)| node).collect();
}

struct Sweep<'a> {
    graph: &'a mut Graph,
    usage: &'a mut Usage,
    producers: Producers,
    /// A model's layers all have one mask, which is made once.
    masks: FxHashMap<Mask, SharedMask>,
}

struct SharedMask {
    value: ValueId,
    /// That of its first user.
    position: usize,
}

impl Sweep<'_> {
    fn fuse(&mut self, root: ValueId, rule: Rule) -> Option<()> {
        let position = self.producers.get(&root)?.0;
        let mut found = Match::new(self.graph, self.usage, &self.producers, root);
        let fusion = rule(&mut found, root).filter(|_| found.is_sealed())?;
        let (taken, numbers_rank) = (found.taken(), found.numbers_rank());
        if taken.len() < 2 || fusion.operands().any(|operand| taken.contains(&operand)) {
            return None;
        }
        let mask = fusion.mask.clone().map(|mask| self.share(mask, position));
        let nodes: Vec<&Node> = taken.iter().map(|id| &self.producers[id].1).collect();
        let fused = fusion.into_node(&nodes, numbers_rank, mask)?;
        fused.visit_uses(&mut |id| self.usage.acquire(id));
        for (_, node) in taken.iter().filter_map(|id| self.producers.remove(id)) {
            self.usage.release_node(self.graph, &node);
        }
        self.producers.insert(root, (position, fused));
        Some(())
    }

    fn share(&mut self, mask: Mask, position: usize) -> ValueId {
        let new = || SharedMask { value: self.usage.add_value(self.graph), position };
        let shared = self.masks.entry(mask).or_insert_with(new);
        shared.position = position;
        shared.value
    }
}

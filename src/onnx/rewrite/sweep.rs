//! Tries one fusion rule on every node of every block, and replaces each match with a fused node.

use rustc_hash::FxHashMap;

use super::fusion::Rule;
use super::pattern::{Match, Producers};
use super::use_counts::UseCounts;
use crate::Result;
use crate::onnx::graph::{Action, Block, Graph, Node, ValueId};
use crate::onnx::ops::Operator;
use crate::onnx::ops::fused::Mask;

/// Goes from the last node to the first, so that the longest form of a pattern is matched first. Each pattern has a
/// bounded size, so the time is linear in the number of nodes.
pub(super) fn fuse(graph: &mut Graph, uses: &mut UseCounts, block: &mut Block, rule: Rule) -> Result<()> {
    let mut sweep = Sweep { graph, uses, producers: Producers::default(), masks: FxHashMap::default() };
    let (mut roots, mut kept) = (Vec::new(), Vec::new());
    for (position, mut node) in std::mem::take(&mut block.nodes).into_iter().enumerate() {
        node.blocks_mut().iter_mut().try_for_each(|inner| fuse(sweep.graph, sweep.uses, inner, rule))?;
        if let Some(output) = node.output() {
            roots.push(output);
            sweep.producers.insert(output, (position, node));
        } else {
            kept.push((position, node));
        }
    }
    for root in roots.into_iter().rev() {
        sweep.fuse_at(root, rule);
    }

    // A mask's node has the position of its first user. It is listed first and the sort is stable, so it comes before
    // that user.
    let masks = sweep.masks.into_iter().map(|(mask, shared)| (shared.position, mask_node(mask, &shared.parts)));
    let mut nodes: Vec<(usize, Node)> = masks.collect();
    nodes.iter().for_each(|(_, node)| node.visit_uses(&mut |id| sweep.uses.acquire(id)));
    nodes.extend(kept.into_iter().chain(sweep.producers.into_values()));
    nodes.sort_by_key(|&(position, _)| position);
    block.nodes = nodes.into_iter().map(|(_, node)| node).collect();
    Ok(())
}

fn mask_node(mask: Mask, outputs: &[ValueId]) -> Node {
    let (inputs, outputs) = (mask.operands().map(Some).collect(), outputs.iter().copied().map(Some).collect());
    Node::new(Mask::OP_TYPE, Action::Operator(Operator::many(move |call| mask.compute(call))), inputs, outputs)
}

struct Sweep<'a> {
    graph: &'a mut Graph,
    uses: &'a mut UseCounts,
    producers: Producers,
    /// The layers of a model usually have the same masks, and share one node that combines them.
    masks: FxHashMap<Mask, SharedMask>,
}

struct SharedMask {
    parts: Vec<ValueId>,
    /// The position in the block of the mask's first user.
    position: usize,
}

impl Sweep<'_> {
    fn fuse_at(&mut self, root: ValueId, rule: Rule) -> Option<()> {
        let position = self.producers.get(&root)?.0;
        let mut found = Match::new(self.graph, self.uses, &self.producers, root);
        let fusion = rule(&mut found, root).filter(|fusion| fusion.allows_other_readers || found.is_sealed())?;
        let (taken, assumptions) = (found.taken(), found.assumptions());
        if taken.len() < 2 || fusion.operands().any(|operand| taken.contains(&operand)) {
            return None;
        }
        let mask = fusion.mask.clone().map(|mask| self.share(mask, position)).unwrap_or_default();
        let nodes: Vec<&Node> = taken.iter().map(|id| &self.producers[id].1).collect();
        let fused = fusion.into_node(&nodes, &self.graph.values, assumptions, &mask)?;
        fused.visit_uses(&mut |id| self.uses.acquire(id));
        // Going back from the root, a node's readers inside the pattern are removed before its own use count is
        // checked.
        for id in taken.into_iter().rev() {
            if (id == root || self.uses.count(id) == 0)
                && let Some((_, node)) = self.producers.remove(&id)
            {
                self.uses.release_node(self.graph, &node);
            }
        }
        self.producers.insert(root, (position, fused));
        Some(())
    }

    fn share(&mut self, mask: Mask, position: usize) -> Vec<ValueId> {
        let parts = 0..mask.part_count();
        let new = || SharedMask { parts: parts.map(|_| self.uses.add_value(self.graph)).collect(), position };
        let shared = self.masks.entry(mask).or_insert_with(new);
        shared.position = position;
        shared.parts.clone()
    }
}

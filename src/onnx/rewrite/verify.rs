//! Checks that a pass has left a well-formed graph. A debug build runs this after every pass.

use super::use_counts::UseCounts;
use crate::Result;
use crate::error::ensure;
use crate::onnx::graph::{Block, Graph, ValueId};

/// Fails unless each value is defined once, before its uses and in their scope, and `uses` has the right counts.
pub(super) fn check(graph: &Graph, uses: &UseCounts, main: &Block) -> Result<()> {
    let is_constant: Vec<bool> = graph.values.iter().map(|value| value.constant.is_some()).collect();
    Definitions { graph, in_scope: is_constant.clone(), has_source: is_constant }.check_block(main)?;

    let actual = UseCounts::of(graph, main);
    for (id, value) in graph.values.iter().enumerate() {
        let (count, counted) = (actual.count(id), uses.count(id));
        ensure!(counted == count, Kernel, "`{}` has {count} uses, and {counted} were counted", value.name);
    }
    Ok(())
}

/// Both lists are indexed by value.
struct Definitions<'a> {
    graph: &'a Graph,
    in_scope: Vec<bool>,
    has_source: Vec<bool>,
}

impl Definitions<'_> {
    fn check_block(&mut self, block: &Block) -> Result<()> {
        block.inputs.iter().try_for_each(|&id| self.define(id))?;
        for node in &block.nodes {
            node.inputs.iter().flatten().try_for_each(|&id| self.expect_defined(id))?;
            node.blocks().iter().try_for_each(|inner| self.check_block(inner))?;
            node.outputs.iter().flatten().try_for_each(|&id| self.define(id))?;
        }
        block.outputs.iter().try_for_each(|&id| self.expect_defined(id))?;
        let outputs = block.nodes.iter().flat_map(|node| node.outputs.iter().flatten());
        block.inputs.iter().chain(outputs).for_each(|&id| self.in_scope[id] = false);
        Ok(())
    }

    fn define(&mut self, id: ValueId) -> Result<()> {
        ensure!(!self.has_source[id], Kernel, "`{}` is defined twice", self.graph.values[id].name);
        (self.has_source[id], self.in_scope[id]) = (true, true);
        Ok(())
    }

    fn expect_defined(&self, id: ValueId) -> Result<()> {
        ensure!(self.in_scope[id], Kernel, "`{}` is used where it is not defined", self.graph.values[id].name);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;
    use crate::onnx::graph::{Action, Node, Value};
    use crate::onnx::ops::registry::{DOMAINS, Registry};

    fn registry() -> Registry {
        Registry::new(DOMAINS, |_| None).unwrap()
    }

    fn negation(x: ValueId, y: ValueId) -> Node {
        Node::parse(&registry(), ("", "Neg"), Default::default(), vec![Some(x)], vec![Some(y)]).unwrap()
    }

    /// The error, if any, for a graph with the input `v0` and the output `v2`. `extra` gets one use too many.
    fn fault(nodes: Vec<Node>, extra: Option<ValueId>) -> Option<String> {
        let values = (0..4).map(|id| Value { name: format!("v{id}"), ..Value::default() }).collect();
        let main = Block { inputs: vec![0], outputs: vec![2], nodes };
        let graph = Graph { registry: registry(), device: Device::cpu(), values, main };
        let mut uses = UseCounts::of(&graph, &graph.main);
        extra.into_iter().for_each(|id| uses.acquire(id));
        check(&graph, &uses, &graph.main).err().map(|error| error.to_string())
    }

    #[test]
    fn each_kind_of_unsound_graph_is_found() {
        assert_eq!(fault(vec![negation(0, 1), negation(1, 2)], None), None);
        let branch = |nodes, output| Block { inputs: Vec::new(), outputs: vec![output], nodes };
        let branches = [branch(vec![negation(0, 3)], 3), branch(Vec::new(), 0)];
        let choice = Node::new("If", Action::If(branches), vec![Some(0)], vec![Some(1)]);
        for (nodes, extra, expected) in [
            (vec![negation(1, 2), negation(0, 1)], None, "`v1` is used where it is not defined"),
            (vec![negation(0, 1)], None, "`v2` is used where it is not defined"),
            (vec![choice, negation(3, 2)], None, "`v3` is used where it is not defined"),
            (vec![negation(0, 2), negation(0, 2)], None, "`v2` is defined twice"),
            (vec![negation(0, 2)], Some(0), "`v0` has 1 uses, and 2 were counted"),
        ] {
            let found = fault(nodes, extra).unwrap();
            assert!(found.contains(expected), "{found}");
        }
    }
}

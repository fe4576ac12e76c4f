//! Builds the subgraphs of `If` and `Loop`, and checks that they fit their node.

use super::Builder;
use crate::Result;
use crate::error::{ensure, error};
use crate::onnx::Dim;
use crate::onnx::graph::{Action, Block, ValueId};
use crate::onnx::load::proto;
use crate::onnx::load::scope::Scope;

impl<'a> Builder<'a> {
    pub(super) fn branches(
        &mut self,
        node: &'a proto::Node,
        inputs: &[Option<ValueId>],
        scope: &Scope<'a, '_>,
    ) -> Result<Action> {
        let (branches, outputs) =
            (self.only_subgraphs(["then_branch", "else_branch"], node, scope)?, node.outputs.len());
        ensure!(inputs.len() == 1, Format, "it must have one input, the condition");
        ensure!(
            branches.iter().all(|branch| branch.inputs.is_empty() && branch.outputs.len() == outputs),
            Format,
            "each branch must have no inputs, and {outputs} outputs as the node has"
        );
        Ok(Action::If(branches))
    }

    pub(super) fn body(
        &mut self,
        node: &'a proto::Node,
        inputs: &[Option<ValueId>],
        outputs: &[Option<ValueId>],
        scope: &Scope<'a, '_>,
    ) -> Result<Action> {
        let [body] = self.only_subgraphs(["body"], node, scope)?;
        let carried = inputs.get(2..).unwrap_or_default();
        ensure!(carried.iter().all(Option::is_some), Format, "a value that it carries is omitted");
        let (takes, gives) = (2 + carried.len(), 1 + carried.len().max(outputs.len()));
        ensure!(
            body.inputs.len() == takes && body.outputs.len() >= gives,
            Format,
            "its body must have {takes} inputs and {gives} outputs, not {} and {}",
            body.inputs.len(),
            body.outputs.len()
        );
        self.declare_scans(&body, outputs);
        Ok(Action::Loop(body))
    }

    /// Builds the subgraphs in the attributes with these names. The node may have no other attribute.
    pub(super) fn only_subgraphs<const N: usize>(
        &mut self,
        names: [&str; N],
        node: &'a proto::Node,
        scope: &Scope<'a, '_>,
    ) -> Result<[Block; N]> {
        if let Some(other) = node.attributes.iter().find(|attribute| !names.contains(&&*attribute.name)) {
            return Err(error!(Unsupported, "the attribute `{}` is not implemented", other.name));
        }
        self.subgraphs(names, node, scope)
    }

    pub(super) fn subgraphs<const N: usize>(
        &mut self,
        names: [&str; N],
        node: &'a proto::Node,
        scope: &Scope<'a, '_>,
    ) -> Result<[Block; N]> {
        let mut blocks = std::array::from_fn(|_| Block::default());
        for (block, name) in blocks.iter_mut().zip(names) {
            let graph = node.attributes.iter().find(|attribute| attribute.name == name);
            let graph = graph.and_then(|attribute| attribute.graph.as_ref());
            let graph = graph.ok_or_else(|| error!(Format, "the attribute `{name}` must be there, and be a graph"))?;
            *block = self.block(graph, scope.inner(node))?;
        }
        Ok(blocks)
    }

    /// Gives a loop's scan outputs the types that its body declares. If the loop runs no iterations, nothing else says
    /// what dtype and shape those outputs have.
    pub(super) fn declare_scans(&mut self, body: &Block, outputs: &[Option<ValueId>]) {
        let values = &mut self.graph.values;
        for (&part, &whole) in body.outputs[1..].iter().zip(outputs).skip(body.inputs.len() - 2) {
            let Some(whole) = whole else { continue };
            // The names of sizes are dropped. A name may be long, and any number of outputs may copy this one shape.
            let unnamed = |dim: &Dim| if let Dim::Fixed(size) = *dim { Dim::Fixed(size) } else { Dim::Unknown };
            let shape =
                values[part].shape.as_ref().map(|dims| [&Dim::Unknown].into_iter().chain(dims).map(unnamed).collect());
            values[whole].dtype = values[whole].dtype.or(values[part].dtype);
            values[whole].shape = values[whole].shape.take().or(shape);
        }
    }
}

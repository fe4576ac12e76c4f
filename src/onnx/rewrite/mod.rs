//! Rewrites at load, which make a graph faster and leave its answers as they are.

mod activation;
mod attention;
mod batch_norm;
mod dtypes;
mod epilogue;
mod fold;
mod fusion;
mod no_ops;
mod norm;
mod pattern;
mod quantized;
mod repeats;
mod roles;
mod sweep;
mod transpose;
mod use_counts;
mod verify;

use super::graph::{Block, Graph};
use crate::Result;
use fusion::Rule;
use use_counts::UseCounts;

/// A rule comes before those that would take a part of its pattern.
const RULES: [(&str, Rule); 6] = [
    ("fusing attention", attention::rule),
    ("fusing transposes", transpose::rule),
    ("fusing norms", norm::rule),
    ("fusing products", epilogue::rule),
    ("fusing integer products", quantized::rule),
    ("fusing activations", activation::rule),
];

/// Rewrites every block. The model's inputs and outputs keep their number and order; their names are held elsewhere.
pub(super) fn apply(graph: &mut Graph) -> Result<()> {
    let uses = UseCounts::of(graph);
    let main = std::mem::take(&mut graph.main);
    dtypes::apply(graph, &main);
    let mut passes = Passes { graph, uses, main };
    let remove_dead_nodes = |graph: &mut Graph, uses: &mut UseCounts, main: &mut Block| {
        uses.remove_dead_nodes(graph, main);
        Ok(())
    };
    passes.run("removing unused nodes", remove_dead_nodes)?;
    passes.run("folding", fold::apply)?;
    // What only fed a no-op is now unused, and would count as a second reader of a value inside a pattern.
    passes.run("removing the nodes that folding left unused", remove_dead_nodes)?;
    passes.run("folding batch norms", batch_norm::apply)?;
    roles::apply(passes.graph, &passes.uses, &passes.main);
    for (name, rule) in RULES {
        passes.run(name, |graph, uses, main| {
            sweep::apply(graph, uses, main, rule);
            Ok(())
        })?;
    }
    passes.graph.main = passes.main;
    Ok(())
}

/// A graph while its main block is being edited.
struct Passes<'a> {
    graph: &'a mut Graph,
    uses: UseCounts,
    main: Block,
}

impl Passes<'_> {
    fn run(
        &mut self,
        name: &str,
        pass: impl FnOnce(&mut Graph, &mut UseCounts, &mut Block) -> Result<()>,
    ) -> Result<()> {
        pass(self.graph, &mut self.uses, &mut self.main)?;
        if cfg!(debug_assertions) {
            verify::check(self.graph, &self.uses, &self.main)
                .map_err(|cause| cause.within(format_args!("a bug in wgtensor broke the graph while {name}")))?;
        }
        Ok(())
    }
}

//! Rewrites at load, which make a graph faster and leave its answers as they are.

mod activation;
mod attention;
mod batch_norm;
mod epilogue;
mod fold;
mod fusion;
mod mask;
mod norm;
mod pattern;
mod product;
mod quantized;
mod repeats;
mod roles;
mod sweep;
mod transpose;
mod usage;

use super::graph::Graph;
use crate::Result;
use fusion::Rule;
use usage::Usage;

/// A rule comes before those that would take a part of its pattern.
const RULES: [Rule; 6] =
    [attention::rule, transpose::rule, norm::rule, epilogue::rule, quantized::rule, activation::rule];

/// Rewrites every block. The model's inputs and outputs keep their number and order; their names are held elsewhere.
pub(super) fn apply(graph: &mut Graph) -> Result<()> {
    let mut usage = Usage::of(graph);
    let mut main = std::mem::take(&mut graph.main);
    usage.remove_dead_nodes(graph, &mut main);
    fold::apply(graph, &mut usage, &mut main)?;
    batch_norm::apply(graph, &mut usage, &mut main)?;
    roles::apply(graph, &usage, &main);
    for rule in RULES {
        sweep::apply(graph, &mut usage, &mut main, rule);
    }
    graph.main = main;
    Ok(())
}

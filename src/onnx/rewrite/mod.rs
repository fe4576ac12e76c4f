//! The rewrites, which run once, at load. They make a graph faster, and keep its answers but for rounding.
//!
//! [`PASSES`] lists them in order. A fusion has a rule, which matches a pattern backwards from its last node with the
//! helpers in `pattern`. `sweep` tries the rule on every node, and replaces each match with one node, whose operator is
//! in `ops::fused`.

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
mod projections;
mod quantized;
mod repeats;
mod sweep;
mod transpose;
mod use_counts;
mod verify;
mod weights;
mod widen;

use super::graph::{Block, Graph};
use crate::Result;
use sweep::fuse;
use use_counts::{UseCounts, remove_dead_nodes};

/// A pass edits a block and the blocks inside it, and keeps the use counts up to date.
type Pass = fn(&mut Graph, &mut UseCounts, &mut Block) -> Result<()>;

/// The passes in order, each with the words by which an error names it. A fusion comes before any other that would
/// take some of its nodes.
const PASSES: &[(&str, Pass)] = &[
    ("inferring dtypes", dtypes::apply),
    ("removing unused nodes", remove_dead_nodes),
    ("folding", fold::apply),
    // A node that only fed a no-op is now unused, and would count as a second reader of a value inside a pattern.
    ("removing the nodes that folding left unused", remove_dead_nodes),
    ("folding batch norms", batch_norm::apply),
    ("fusing attention", |graph, uses, main| fuse(graph, uses, main, attention::rule)),
    ("joining projections", projections::apply),
    // Attention cannot read a packed matrix, so this comes once constant keys and values no longer go into a `MatMul`.
    ("choosing the weights to pack", weights::apply),
    ("fusing transposes", |graph, uses, main| fuse(graph, uses, main, transpose::rule)),
    ("fusing norms", |graph, uses, main| fuse(graph, uses, main, norm::rule)),
    ("fusing products", |graph, uses, main| fuse(graph, uses, main, epilogue::rule)),
    ("fusing integer products", |graph, uses, main| fuse(graph, uses, main, quantized::rule)),
    ("fusing activations", |graph, uses, main| fuse(graph, uses, main, activation::rule)),
    ("widening F16 intermediates", widen::apply),
    ("removing the casts that widening left unused", remove_dead_nodes),
];

/// Rewrites every block. The main block's inputs and outputs keep their number and order, but not their names, which
/// the model's signature holds.
pub(super) fn apply(graph: &mut Graph) -> Result<()> {
    let mut uses = UseCounts::of(graph, &graph.main);
    let mut main = std::mem::take(&mut graph.main);
    for (name, pass) in PASSES {
        pass(graph, &mut uses, &mut main)?;
        if cfg!(debug_assertions) {
            verify::check(graph, &uses, &main)
                .map_err(|cause| cause.within(format_args!("a bug in wgtensor broke the graph while {name}")))?;
        }
    }
    graph.main = main;
    Ok(())
}

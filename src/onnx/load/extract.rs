//! Cuts the main graph down to what the outputs that the caller has chosen need.

use std::collections::{HashMap, HashSet};

use super::{limits, proto};
use crate::Result;
use crate::error::ensure;

/// Makes `names` the outputs of the graph, with no declared types, and removes the nodes and weights that they do not need.
pub(super) fn choose_outputs(graph: &mut proto::Graph, names: &[String]) -> Result<()> {
    let outputs_of =
        |(position, node): (usize, &proto::Node)| node.outputs.clone().into_iter().map(move |name| (name, position));
    let producers: HashMap<String, usize> = graph.nodes.iter().enumerate().flat_map(outputs_of).collect();
    for name in names {
        let weights = graph.initializers.iter().chain(graph.sparse_initializers.iter().map(|sparse| &sparse.values));
        let mut given = graph.inputs.iter().map(|input| &input.name).chain(weights.map(|weight| &weight.name));
        ensure!(
            !name.is_empty() && (producers.contains_key(name) || given.any(|given| given == name)),
            InvalidArgument,
            "the main graph has no value `{name}` to make an output of; name an output of one of its nodes"
        );
    }
    let (mut needed, mut pending) = (HashSet::new(), names.to_vec());
    let mut is_kept = vec![false; graph.nodes.len()];
    while let Some(name) = pending.pop() {
        if let Some(&position) = producers.get(&name).filter(|&&position| !is_kept[position] && !name.is_empty()) {
            is_kept[position] = true;
            add_reads(&graph.nodes[position], &mut pending, 0)?;
        }
        needed.insert(name);
    }
    needed.extend(graph.inputs.iter().map(|input| input.name.clone()));

    let mut is_kept = is_kept.into_iter();
    graph.nodes.retain(|_| is_kept.next() == Some(true));
    graph.initializers.retain(|weight| needed.contains(&weight.name));
    graph.sparse_initializers.retain(|weight| needed.contains(&weight.values.name));
    graph.value_infos.append(&mut graph.outputs);
    graph.outputs.extend(names.iter().map(|name| proto::ValueInfo { name: name.clone(), value_type: None }));
    Ok(())
}

/// Appends every name that a node reads, itself or inside its subgraphs.
fn add_reads(node: &proto::Node, names: &mut Vec<String>, depth: usize) -> Result<()> {
    limits::check_nesting(depth)?;
    names.extend(node.inputs.iter().cloned());
    for graph in node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref()) {
        names.extend(graph.outputs.iter().map(|output| output.name.clone()));
        graph.nodes.iter().try_for_each(|inner| add_reads(inner, names, depth + 1))?;
    }
    Ok(())
}

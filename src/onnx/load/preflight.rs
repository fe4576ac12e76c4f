//! Checks a model's structure before anything is built or any weight is read. It walks every node that would run,
//! through subgraphs and function calls, and refuses a model that is too large or has unsupported operators.

use std::collections::{BTreeSet, HashMap};

use prost::Message;

use super::limits;
use super::proto::{self, Arguments};
use crate::Result;
use crate::error::ensure;
use crate::onnx::Loader;
use crate::onnx::ops::names_without_schema;
use crate::onnx::ops::registry::{Registry, canonical_domain, qualified_name};

/// A function's domain, name and overload.
type Key<'a> = [&'a str; 3];

/// The functions that a model defines for itself.
pub(super) struct Functions<'a>(HashMap<Key<'a>, &'a proto::Function>);

impl<'a> Functions<'a> {
    pub fn new(functions: &'a [proto::Function]) -> Self {
        let key =
            |function: &'a proto::Function| [canonical_domain(&function.domain), &function.name, &function.overload];
        Self(functions.iter().map(|function| (key(function), function)).collect())
    }

    pub fn called_by(&self, node: &'a proto::Node) -> Option<&'a proto::Function> {
        self.0.get(&[canonical_domain(&node.domain), &node.op_type, &node.overload]).copied()
    }
}

/// Fails if the graph is too large or too deep, or has unsupported operators. The error lists all such operators.
pub(super) fn check<'a>(
    graph: &'a proto::Graph,
    functions: &Functions<'a>,
    registry: &Registry,
    loader: &Loader,
    file_bytes: u64,
) -> Result<()> {
    let mut counts =
        Counts { functions, file_bytes, operators: BTreeSet::new(), nodes: 0, values: 0, inlined_bytes: 0 };
    counts.graph(graph, None, 0)?;
    let unsupported: Vec<String> = (counts.operators.into_iter())
        .filter(|&(domain, name)| registry.find(domain, name).is_none())
        .map(|(domain, name)| qualified_name(domain, name))
        .filter(|name| !loader.has_operator(name) && names_without_schema().all(|known| known != name))
        .collect();
    ensure!(
        unsupported.is_empty(),
        Unsupported,
        "the model has operators that are not supported: {}; use a variant of the model without them, supply \
         them with `onnx::Loader::operator`, or choose outputs that do not need them with `onnx::Loader::outputs`",
        unsupported.join(", ")
    );
    Ok(())
}

/// What the builder would make, counted by following the same subgraphs and calls.
struct Counts<'a, 'f> {
    functions: &'f Functions<'a>,
    file_bytes: u64,
    /// The domain and the name of each operator in use.
    operators: BTreeSet<(&'a str, &'a str)>,
    nodes: u64,
    values: u64,
    inlined_bytes: u64,
}

impl<'a> Counts<'a, '_> {
    fn graph(&mut self, graph: &'a proto::Graph, call: Option<&Arguments<'a>>, depth: usize) -> Result<()> {
        self.count_values(graph.initializers.len() + graph.sparse_initializers.len() + graph.inputs.len())?;
        self.nodes(&graph.nodes, call, depth)
    }

    fn nodes(&mut self, nodes: &'a [proto::Node], call: Option<&Arguments<'a>>, depth: usize) -> Result<()> {
        limits::check_nesting(depth)?;
        self.nodes += nodes.len() as u64;
        limits::EXPANDED_NODES.check(self.nodes, self.file_bytes)?;
        for node in nodes {
            self.count_values(node.outputs.len())?;
            for graph in node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref()) {
                self.graph(graph, call, depth + 1)?;
            }
            if let Some(function) = self.functions.called_by(node) {
                self.count_inlined(function.encoded_len())?;
                self.nodes(&function.nodes, Some(&node.arguments(call, Some(function))), depth + 1)?;
                continue;
            }
            self.operators.insert((canonical_domain(&node.domain), &node.op_type));
            if call.is_some() {
                // An attribute's value may come from the caller, in which case the function's own size did not include
                // it.
                let attributes: usize = node.arguments(call, None).iter().map(|(_, value)| value.copied_bytes()).sum();
                self.count_inlined(attributes + size_of_val(&node.inputs[..]))?;
            }
        }
        Ok(())
    }

    fn count_values(&mut self, more: usize) -> Result<()> {
        self.values += more as u64;
        limits::EXPANDED_VALUES.check(self.values, self.file_bytes)
    }

    fn count_inlined(&mut self, bytes: usize) -> Result<()> {
        self.inlined_bytes += bytes as u64;
        limits::EXPANDED_BYTES.check(self.inlined_bytes, self.file_bytes)
    }
}

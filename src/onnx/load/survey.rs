//! A first look at every node that would run, which refuses a model before any of its weights is read.

use std::collections::{BTreeSet, HashMap};

use super::{MAX_NESTING, proto, too_deep};
use crate::Result;
use crate::error::ensure;
use crate::onnx::attributes::Attributes;
use crate::onnx::ops;

/// With functions inlined.
const MAX_NODES: usize = 1_000_000;
const MAX_ATTRIBUTES: usize = 256;

/// A function's domain, name and overload.
type Key<'a> = [&'a str; 3];

/// The functions that a model defines for itself.
pub(super) struct Functions<'a>(HashMap<Key<'a>, &'a proto::Function>);

impl<'a> Functions<'a> {
    pub fn new(functions: &'a [proto::Function]) -> Self {
        Self(functions.iter().map(|function| (key_of(function), function)).collect())
    }

    pub fn called_by(&self, node: &'a proto::Node) -> Option<&'a proto::Function> {
        self.0.get(&[&*node.domain, &node.op_type, &node.overload]).copied()
    }
}

fn key_of(function: &proto::Function) -> Key<'_> {
    [&function.domain, &function.name, &function.overload]
}

/// Fails if the graph is too large or too deep, or has operators that are not supported. It lists them all.
pub(super) fn check<'a>(graph: &'a proto::Graph, functions: &Functions<'a>, opset: u32) -> Result<()> {
    let mut survey = Survey { functions, sizes: HashMap::new(), operators: BTreeSet::new() };
    survey.count(&graph.nodes, 0)?;
    let unsupported: Vec<String> = (survey.operators.into_iter())
        .filter_map(|(domain, op_type)| match op_type {
            _ if !proto::is_default_domain(domain) => Some(format!("{domain}.{op_type}")),
            "Constant" | "If" | "Loop" => None,
            _ => matches!(ops::parse(op_type, &Attributes::default(), opset), Ok(None)).then(|| op_type.to_owned()),
        })
        .collect();
    ensure!(
        unsupported.is_empty(),
        Unsupported,
        "the model has operators that are not supported: {}; export it without them",
        unsupported.join(", ")
    );
    Ok(())
}

struct Survey<'a, 'f> {
    functions: &'f Functions<'a>,
    /// The nodes of each function that has been counted.
    sizes: HashMap<Key<'a>, usize>,
    /// Domains and names.
    operators: BTreeSet<(&'a str, &'a str)>,
}

impl<'a> Survey<'a, '_> {
    fn count(&mut self, nodes: &'a [proto::Node], depth: usize) -> Result<usize> {
        if depth > MAX_NESTING {
            return Err(too_deep());
        }
        let mut total = nodes.len();
        for node in nodes {
            ensure!(
                node.attributes.len() <= MAX_ATTRIBUTES,
                Unsupported,
                "a {} node has more than {MAX_ATTRIBUTES} attributes",
                node.op_type
            );
            for graph in node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref()) {
                total += self.count(&graph.nodes, depth + 1)?;
            }
            match self.functions.called_by(node) {
                Some(function) => total += self.count_function(function, depth + 1)?,
                None => drop(self.operators.insert((&node.domain, &node.op_type))),
            }
            ensure!(total <= MAX_NODES, Unsupported, "the graph is too large: it has more than {MAX_NODES} nodes");
        }
        Ok(total)
    }

    fn count_function(&mut self, function: &'a proto::Function, depth: usize) -> Result<usize> {
        if let Some(&size) = self.sizes.get(&key_of(function)) {
            return Ok(size);
        }
        let size = self.count(&function.nodes, depth)?;
        self.sizes.insert(key_of(function), size);
        Ok(size)
    }
}

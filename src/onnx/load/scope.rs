//! Resolves value names. A subgraph sees the names of the graphs around it, and a function's body sees only its own.

use std::collections::HashMap;

use super::proto::{self, Arguments};
use crate::Result;
use crate::error::{ensure, error};
use crate::onnx::graph::ValueId;

/// The names of one graph, or of one call of a function.
#[derive(Default)]
pub(super) struct Scope<'a, 's> {
    /// `None` is an optional input of a function that the call omitted.
    names: HashMap<&'a str, Option<ValueId>>,
    outer: Option<&'s Scope<'a, 's>>,
    /// Values of `outer` from this id on are outputs of the node that holds this subgraph, or of later nodes. They do
    /// not exist yet when the subgraph runs.
    first_later: ValueId,
    /// Inside a function, the attributes of the call.
    pub call: Option<&'s Arguments<'a>>,
}

impl<'a, 's> Scope<'a, 's> {
    /// The scope of a subgraph of `node`, which also sees this one.
    pub fn inner(&'s self, node: &proto::Node) -> Self {
        let first_later = node.outputs.iter().find_map(|name| self.own(name)).unwrap_or(0);
        Self { names: HashMap::new(), outer: Some(self), first_later, call: self.call }
    }

    /// The scope of a function's body, which sees nothing of its caller's.
    pub fn of_call(arguments: &'s Arguments<'a>) -> Self {
        Self { call: Some(arguments), ..Self::default() }
    }

    pub fn is_main(&self) -> bool {
        self.outer.is_none() && self.call.is_none()
    }

    pub fn define(&mut self, name: &'a str, id: Option<ValueId>) -> Result<()> {
        ensure!(self.names.insert(name, id).is_none(), Format, "the value `{name}` is defined twice");
        Ok(())
    }

    /// The value with this name, if this scope itself defines it.
    pub fn own(&self, name: &str) -> Option<ValueId> {
        self.names.get(name).copied().flatten()
    }

    /// The value with this name, if an enclosing graph has defined it by the time that this graph runs.
    pub fn in_outer(&self, name: &str) -> Option<ValueId> {
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        scopes.find_map(|scope| scope.outer?.own(name).filter(|&id| id < scope.first_later))
    }

    /// ONNX lets only a subgraph's inputs shadow outer values. Runtimes disagree on what any other shadowing means, so
    /// it is refused.
    pub fn expect_not_in_outer(&self, name: &str) -> Result<()> {
        ensure!(
            self.in_outer(name).is_none(),
            Format,
            "a subgraph defines `{name}`, and so does a graph around it, which ONNX forbids; rename one of them with \
             the `onnx` package"
        );
        Ok(())
    }

    /// The values with these names. An empty name gives `None`, and those at the end are dropped.
    pub fn resolve_all(&self, names: &[String]) -> Result<Vec<Option<ValueId>>> {
        let mut ids = names.iter().map(|name| self.resolve(name)).collect::<Result<Vec<_>>>()?;
        while ids.pop_if(|id| id.is_none()).is_some() {}
        Ok(ids)
    }

    pub fn resolve(&self, name: &str) -> Result<Option<ValueId>> {
        if name.is_empty() {
            return Ok(None);
        }
        let found = std::iter::successors(Some(self), |scope| scope.outer).find_map(|scope| scope.names.get(name));
        found.copied().ok_or_else(|| error!(Format, "the value `{name}` is used, and nothing defines it"))
    }
}

//! What names mean at one place in a model.

use std::collections::HashMap;

use super::{MAX_NESTING, proto, too_deep};
use crate::Result;
use crate::error::{ensure, error};
use crate::onnx::graph::ValueId;

/// A node's attributes by name, with references to those of a function's call resolved.
pub(super) type Arguments<'a> = Vec<(&'a str, &'a proto::Attribute)>;

/// The names of one graph, or of one call of a function.
#[derive(Default)]
pub(super) struct Scope<'a, 's> {
    /// `None` is an optional input that the call left out.
    names: HashMap<&'a str, Option<ValueId>>,
    outer: Option<&'s Scope<'a, 's>>,
    /// The attributes of the call, within a function.
    pub call: Option<&'s Arguments<'a>>,
    depth: usize,
}

impl<'a, 's> Scope<'a, 's> {
    /// The scope of a subgraph, which also sees this one.
    pub fn inner(&'s self) -> Result<Self> {
        if self.depth >= MAX_NESTING {
            return Err(too_deep());
        }
        Ok(Self { names: HashMap::new(), outer: Some(self), call: self.call, depth: self.depth + 1 })
    }

    /// The scope of a function's body, which sees nothing of this one.
    pub fn of_call(&'s self, arguments: &'s Arguments<'a>) -> Result<Self> {
        Ok(Self { outer: None, call: Some(arguments), ..self.inner()? })
    }

    pub fn is_main(&self) -> bool {
        self.depth == 0
    }

    pub fn define(&mut self, name: &'a str, id: Option<ValueId>) -> Result<()> {
        ensure!(self.names.insert(name, id).is_none(), Format, "the value `{name}` is defined twice");
        Ok(())
    }

    /// The value of this name that this very scope defines.
    pub fn own(&self, name: &str) -> Option<ValueId> {
        self.names.get(name).copied().flatten()
    }

    /// The values of these names, without the blanks at the end.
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

    pub fn arguments(&self, node: &'a proto::Node) -> Arguments<'a> {
        let resolve = |attribute: &'a proto::Attribute| match self.call {
            Some(call) if !attribute.reference.is_empty() => {
                call.iter().find(|(name, _)| *name == attribute.reference).map(|&(_, value)| (&*attribute.name, value))
            }
            _ => Some((&*attribute.name, attribute)),
        };
        node.attributes.iter().filter_map(resolve).collect()
    }
}

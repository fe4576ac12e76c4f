//! What names mean at one place in a model.

use std::collections::HashMap;

use super::proto::Arguments;
use crate::Result;
use crate::error::{ensure, error};
use crate::onnx::graph::ValueId;

/// The names of one graph, or of one call of a function.
#[derive(Default)]
pub(super) struct Scope<'a, 's> {
    /// `None` is an optional input that the call left out.
    names: HashMap<&'a str, Option<ValueId>>,
    outer: Option<&'s Scope<'a, 's>>,
    /// The attributes of the call, within a function.
    pub call: Option<&'s Arguments<'a>>,
}

impl<'a, 's> Scope<'a, 's> {
    /// The scope of a subgraph, which also sees this one.
    pub fn inner(&'s self) -> Self {
        Self { names: HashMap::new(), outer: Some(self), call: self.call }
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
}

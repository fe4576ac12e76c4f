//! Empties the functions that are marked `@identity`, for a backend whose arithmetic follows IEEE 754 and so does not
//! need them.

use std::borrow::Cow;

use super::Shader;
use super::ir::replace_body;
use crate::Result;

impl Shader {
    /// The same shader, in which each function that is marked `@identity` only returns its first argument.
    pub fn without_identities(&self) -> Result<Cow<'_, Self>> {
        let is_marked =
            |function: &naga::Function| function.name.as_ref().is_some_and(|name| self.source.is_identity(name));
        if !self.module.functions.iter().any(|(_, function)| is_marked(function)) {
            return Ok(Cow::Borrowed(self));
        }
        let mut module = self.module.clone();
        for (_, function) in module.functions.iter_mut().filter(|(_, function)| is_marked(function)) {
            replace_body(function, |_| None);
        }
        Self::validate(self.source.clone(), module, self.is_users).map(Cow::Owned)
    }
}

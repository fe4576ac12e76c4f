//! Empties the functions that are marked `@identity`, for a compiler whose arithmetic is IEEE 754's.

use std::borrow::Cow;

use naga::{Arena, Block, Expression, Statement};

use super::Shader;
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
            function.local_variables = Arena::new();
            function.expressions = Arena::new();
            function.named_expressions.clear();
            let value = Some(function.expressions.append(Expression::FunctionArgument(0), naga::Span::UNDEFINED));
            function.body = Block::from_vec(vec![Statement::Return { value }]);
        }
        Self::validate(self.source.clone(), module, self.is_users).map(Cow::Owned)
    }
}

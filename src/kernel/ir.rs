//! Small queries and edits on naga's IR that several passes share.

use naga::{Arena, Block, Expression, Function, Handle, Span, Statement, Type, TypeInner, UniqueArena};

/// The types in `ty` that are neither structs nor arrays, such as scalars and vectors, in the order of declaration.
pub(crate) fn leaf_types(types: &UniqueArena<Type>, ty: Handle<Type>) -> Box<dyn Iterator<Item = &TypeInner> + '_> {
    match &types[ty].inner {
        TypeInner::Struct { members, .. } => Box::new(members.iter().flat_map(|member| leaf_types(types, member.ty))),
        TypeInner::Array { base, .. } => leaf_types(types, *base),
        leaf => Box::new(std::iter::once(leaf)),
    }
}

/// The expression that a chain of member and index accesses starts from: for a pointer, a variable or a parameter.
pub(super) fn root_of(function: &Function, expression: Handle<Expression>) -> &Expression {
    match function.expressions[expression] {
        Expression::Access { base, .. } | Expression::AccessIndex { base, .. } => root_of(function, base),
        ref root => root,
    }
}

/// Makes `function` return the expression that `result` builds on its first argument, or else that argument itself.
pub(super) fn replace_body(function: &mut Function, result: impl FnOnce(Handle<Expression>) -> Option<Expression>) {
    let span = Span::total_span(function.body.span_iter().map(|(_, span)| *span));
    (function.body, function.expressions, function.local_variables) = (Block::new(), Arena::new(), Arena::new());
    function.named_expressions.clear();
    let mut value = function.expressions.append(Expression::FunctionArgument(0), span);
    if let Some(expression) = result(value) {
        value = function.expressions.append(expression, span);
        function.body.push(Statement::Emit(function.expressions.range_from(1)), span);
    }
    function.body.push(Statement::Return { value: Some(value) }, span);
}

//! Turns subgroup built-ins that an entry point takes in a struct into separate arguments. naga's HLSL writer fills in
//! only separate ones. It writes those in a struct as inputs with no semantic, which DX12's compiler refuses.

use naga::{Binding, BuiltIn, Expression, Function, FunctionArgument, Handle, Module, Span, Statement};
use naga::{StructMember, Type, TypeInner};

/// If the entry point has such a struct, it becomes an ordinary function. A new entry point takes each member as an
/// argument, builds the structs and calls that function.
pub(super) fn with_unpacked_builtins(mut module: Module) -> Module {
    let is_hidden = |argument: &FunctionArgument| members(&module.types[argument.ty]).iter().any(is_of_subgroups);
    if !module.entry_points[0].function.arguments.iter().any(is_hidden) {
        return module;
    }
    let mut inner = std::mem::take(&mut module.entry_points[0].function);
    let mut outer = Function { name: inner.name.replace("entry_body".into()), ..Function::default() };
    let mut arguments = Vec::new();
    for argument in &mut inner.arguments {
        if let Some(binding) = argument.binding.take() {
            arguments.push(add_argument(&mut outer, argument.ty, Some(binding)));
            continue;
        }
        let fields = members(&module.types[argument.ty]).iter();
        let components = fields.map(|member| add_argument(&mut outer, member.ty, member.binding.clone())).collect();
        let whole = outer.expressions.append(Expression::Compose { ty: argument.ty, components }, Span::UNDEFINED);
        outer.body.push(Statement::Emit(outer.expressions.range_from(whole.index())), Span::UNDEFINED);
        arguments.push(whole);
    }
    let function = module.functions.append(inner, Span::UNDEFINED);
    outer.body.push(Statement::Call { function, arguments, result: None }, Span::UNDEFINED);
    outer.body.push(Statement::Return { value: None }, Span::UNDEFINED);
    module.entry_points[0].function = outer;
    module
}

fn members(ty: &Type) -> &[StructMember] {
    match &ty.inner {
        TypeInner::Struct { members, .. } => members,
        _ => &[],
    }
}

fn is_of_subgroups(member: &StructMember) -> bool {
    use BuiltIn::{NumSubgroups, SubgroupId, SubgroupInvocationId, SubgroupSize};
    matches!(member.binding, Some(Binding::BuiltIn(NumSubgroups | SubgroupId | SubgroupInvocationId | SubgroupSize)))
}

fn add_argument(function: &mut Function, ty: Handle<Type>, binding: Option<Binding>) -> Handle<Expression> {
    let position = function.arguments.len() as u32;
    function.arguments.push(FunctionArgument { name: Some("input".into()), ty, binding });
    function.expressions.append(Expression::FunctionArgument(position), Span::UNDEFINED)
}

//! Takes subgroup built-ins out of an entry point's struct, since naga's HLSL writer only fills in those that are
//! arguments of their own. It writes the others as inputs with no semantic, which DX12's compiler refuses.

use naga::{Binding, BuiltIn, Expression, Function, FunctionArgument, Handle, Module, Span, Statement};
use naga::{StructMember, Type, TypeInner};

/// Where needed, the entry point becomes an ordinary function, and a new one builds its structs and calls it.
pub(super) fn with_loose_builtins(mut module: Module) -> Module {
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

#[cfg(test)]
mod tests {
    use naga::back::hlsl;
    use naga::valid::{Capabilities, ValidationFlags, Validator};

    use super::*;
    use crate::kernel::{Shader, Source};
    use crate::tests::variants::library_shaders;

    #[track_caller]
    fn assert_hlsl_asks_for_the_width(shader: &Shader) {
        let module = with_loose_builtins(shader.module.clone());
        let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
        let (options, pipeline, mut text) = (hlsl::Options::default(), hlsl::PipelineOptions::default(), String::new());
        hlsl::Writer::new(&mut text, &options, &pipeline).write(&module, &info, None).unwrap();
        assert!(text.contains("WaveGetLaneCount()"), "{text}");
    }

    #[test]
    fn the_librarys_subgroup_builtins_reach_hlsl() {
        let mut shaders = library_shaders();
        shaders.retain(|shader| shader.source.text().contains("@builtin(subgroup_size)"));
        assert!(!shaders.is_empty());
        shaders.iter().for_each(|shader| assert_hlsl_asks_for_the_width(shader));
    }

    #[test]
    fn a_struct_may_stand_beside_other_arguments() {
        let text = "
            struct Lanes { @builtin(subgroup_size) width: u32 }
            @group(0) @binding(1) var<storage, read_write> out: array<u32>;
            @compute @workgroup_size(4)
            fn main(lanes: Lanes, @builtin(local_invocation_index) i: u32) { out[i] = lanes.width; }";
        assert_hlsl_asks_for_the_width(&Shader::parse(Source::new("sample", text)).unwrap());
    }
}

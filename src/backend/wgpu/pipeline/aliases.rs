//! Merges the types that differ only by an `alias`.
//!
//! naga keeps `alias T = f32` as a second type beside `f32`. Its HLSL writer defines helper functions once for each
//! type, but names them by the type's structure. So `T()` beside `f32()` would define `ZeroValuefloat` twice, which
//! both of DX12's compilers refuse.

use naga::{Arena, Expression, Function, Handle, Module, SpecialTypes, Type, TypeInner};

/// Removes the name of every type but a struct, so that naga's arena merges the types that have the same structure.
pub(super) fn without_aliases(mut module: Module) -> Module {
    let old_types = std::mem::take(&mut module.types);
    let mut merged = Merged(Vec::with_capacity(old_types.len()));
    // In the arena a type comes after the types that it contains, so their new handles are already known.
    for (handle, ty) in old_types.iter() {
        let mut inner = ty.inner.clone();
        let mut name = None;
        match &mut inner {
            TypeInner::Struct { members, .. } => {
                name.clone_from(&ty.name);
                members.iter_mut().for_each(|member| merged.update(&mut member.ty));
            }
            TypeInner::Array { base, .. } | TypeInner::BindingArray { base, .. } | TypeInner::Pointer { base, .. } => {
                merged.update(base)
            }
            _ => {}
        }
        merged.0.push(module.types.insert(Type { name, inner }, old_types.get_span(handle)));
    }

    merged.update_special_types(&mut module.special_types);
    module.constants.iter_mut().for_each(|(_, constant)| merged.update(&mut constant.ty));
    module.overrides.iter_mut().for_each(|(_, constant)| merged.update(&mut constant.ty));
    module.global_variables.iter_mut().for_each(|(_, variable)| merged.update(&mut variable.ty));
    merged.update_expressions(&mut module.global_expressions);
    module.functions.iter_mut().for_each(|(_, function)| merged.update_function(function));
    module.entry_points.iter_mut().for_each(|entry| merged.update_function(&mut entry.function));
    module
}

/// The new handle of each type, by the index of its old one.
struct Merged(Vec<Handle<Type>>);

impl Merged {
    fn update(&self, ty: &mut Handle<Type>) {
        *ty = self.0[ty.index()];
    }

    fn update_special_types(&self, types: &mut SpecialTypes) {
        let SpecialTypes {
            ray_desc,
            ray_intersection,
            ray_vertex_return,
            external_texture_params,
            external_texture_transfer_function,
            predeclared_types,
        } = types;
        let optional = [
            ray_desc,
            ray_intersection,
            ray_vertex_return,
            external_texture_params,
            external_texture_transfer_function,
        ];
        optional.into_iter().flatten().chain(predeclared_types.values_mut()).for_each(|ty| self.update(ty));
    }

    fn update_function(&self, function: &mut Function) {
        function.arguments.iter_mut().for_each(|argument| self.update(&mut argument.ty));
        function.result.iter_mut().for_each(|result| self.update(&mut result.ty));
        function.local_variables.iter_mut().for_each(|(_, variable)| self.update(&mut variable.ty));
        self.update_expressions(&mut function.expressions);
    }

    fn update_expressions(&self, expressions: &mut Arena<Expression>) {
        for (_, expression) in expressions.iter_mut() {
            if let Expression::ZeroValue(ty)
            | Expression::Compose { ty, .. }
            | Expression::Bitcast { ty, .. }
            | Expression::AtomicResult { ty, .. }
            | Expression::WorkGroupUniformLoadResult { ty }
            | Expression::SubgroupOperationResult { ty } = expression
            {
                self.update(ty);
            }
        }
    }
}

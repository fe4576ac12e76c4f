//! Makes a user's module look like one of the library's: no overrides, one uniform, and bindings numbered in a row.

use naga::back::pipeline_constants::{PipelineConstantError, process_overrides};
use naga::proc::IndexableLength;
use naga::valid::Capabilities;
use naga::{AddressSpace, ArraySize, Expression, Handle, Module, ResourceBinding, Type, TypeInner};

use super::text::{end_of_call, without_comments};
use super::{Choices, Definition, Specialized, extent, parse, scope, validate};
use crate::Result;
use crate::error::{ensure, error};
use crate::kernel::{Shader, Source, dump};

/// Half of what CUDA takes as a kernel's parameters. Other uniforms become buffers that are only read.
const MAX_UNIFORM_BYTES: u32 = 2048;
const READ_ONLY: AddressSpace = AddressSpace::Storage { access: naga::StorageAccess::LOAD };

pub(super) fn specialize(definition: &Definition, choices: &Choices) -> Result<Specialized> {
    let name = &definition.name;
    let text = without_padding(definition, choices)?;
    let mut module = with_constants(definition, choices, &text)?;
    let (uniform, storage) = renumber(definition, &mut module);
    dump(name, "wgsl", &text);
    let padding = |index: &usize| choices.padded.iter().find(|padded| padded.0 == *index).map_or(0, |padded| padded.1);
    let padding_items = storage.iter().map(padding).collect();
    let shader = Shader { padding_items, ..Shader::of_user(Source::whole(name, text), module)? };
    Ok(Specialized { group_work: extent::measure(&shader)?, shader: shader.into(), uniform, storage })
}

fn narrowed(name: &str, text: &str) -> Result<Module> {
    let mut module = parse(name, text)?;
    scope::keep_only(name, &mut module);
    Ok(module)
}

/// The source, with each `arrayLength` of a padded binding lessened by its padding. Lines stay where they are.
fn without_padding(definition: &Definition, choices: &Choices) -> Result<String> {
    let (name, mut text) = (&definition.name, definition.text.clone());
    if choices.padded.is_empty() {
        return Ok(text);
    }
    let module = narrowed(name, &text)?;
    let (code, mut insertions) = (without_comments(&text), Vec::new());
    for expressions in super::functions(&module).map(|function| &function.expressions) {
        for (handle, expression) in expressions.iter() {
            let Expression::ArrayLength(mut pointer) = *expression else { continue };
            if let Expression::AccessIndex { base, .. } = expressions[pointer] {
                pointer = base;
            }
            let Expression::GlobalVariable(variable) = expressions[pointer] else { continue };
            let variable = module.global_variables[variable].name.as_ref();
            let is_it = |padded: &&(usize, u32)| variable == Some(&definition.parameters[padded.0].name);
            if let Some((_, items)) = choices.padded.iter().find(is_it) {
                let start = expressions.get_span(handle).to_range().unwrap_or_default().start;
                insertions.extend([(start, "(".into()), (end_of_call(&code, start), format!(" - {items}u)"))]);
            }
        }
    }
    insertions.sort_unstable();
    insertions.into_iter().rev().for_each(|(at, piece)| text.insert_str(at, &piece));
    Ok(text)
}

fn with_constants(definition: &Definition, choices: &Choices, text: &str) -> Result<Module> {
    let name = &definition.name;
    let module = narrowed(name, text)?;
    if module.overrides.is_empty() {
        return Ok(module);
    }
    let info = validate(name, text, &module, Capabilities::all())?;
    let value = |&(index, bits): &(usize, u64)| (definition.constants[index].key.clone(), f64::from_bits(bits));
    let refuse = |why: String| error!(Kernel, "{name}: the kernel is not valid with these `override` constants: {why}");
    let values = choices.constants.iter().map(value).collect();
    let (module, _) = process_overrides(&module, &info, None, &values).map_err(|fault| match fault {
        PipelineConstantError::ValidationError(fault) => refuse(fault.emit_to_string(text)),
        other => refuse(other.to_string()),
    })?;
    let mut module = module.into_owned();
    for (handle, ty) in types_of(&module) {
        if let TypeInner::Array { base, size: size @ ArraySize::Pending(_), stride } = ty {
            let count = match size.resolve(module.to_ctx()) {
                Ok(IndexableLength::Known(count)) => std::num::NonZeroU32::new(count),
                _ => None,
            };
            let count = count.ok_or_else(|| refuse("an array's length is not positive".into()))?;
            let fits = count.get().checked_mul(stride).is_some_and(|bytes| bytes <= naga::valid::MAX_TYPE_SIZE);
            ensure!(fits, Unsupported, "{name}: no device has workgroup memory for an array of {count} items");
            replace_type(&mut module, handle, TypeInner::Array { base, size: ArraySize::Constant(count), stride });
        }
    }
    module.overrides.clear();
    scope::keep_only(name, &mut module);
    Ok(module)
}

fn types_of(module: &Module) -> Vec<(Handle<Type>, TypeInner)> {
    module.types.iter().map(|(handle, ty)| (handle, ty.inner.clone())).collect()
}

/// The arena holds each type once, so the new one gets a name that no WGSL item can have.
fn replace_type(module: &mut Module, handle: Handle<Type>, inner: TypeInner) {
    module.types.replace(handle, Type { name: Some(format!("type {}", handle.index())), inner });
}

/// Gives the parameter that stays a uniform, and those of the storage buffers.
fn renumber(definition: &Definition, module: &mut Module) -> (Option<usize>, Vec<usize>) {
    let (mut uniform, mut storage) = (None, Vec::new());
    for (_, variable) in module.global_variables.iter_mut() {
        let parameters = &definition.parameters;
        let Some(index) = parameters.iter().position(|parameter| variable.name.as_ref() == Some(&parameter.name))
        else {
            continue;
        };
        if variable.space == AddressSpace::Uniform {
            let fits = parameters[index].fixed_bytes <= MAX_UNIFORM_BYTES.into()
                && !has_f16_matrix(&module.types, variable.ty);
            if uniform.is_none() && fits {
                uniform = Some(index);
                variable.binding = Some(ResourceBinding { group: 0, binding: 0 });
                continue;
            }
            variable.space = READ_ONLY;
        }
        storage.push(index);
        variable.binding = Some(ResourceBinding { group: 0, binding: storage.len() as u32 });
    }
    (uniform, storage)
}

/// Its columns lie closer together than Vulkan allows in a uniform, and naga passes them on as they are.
fn has_f16_matrix(types: &naga::UniqueArena<naga::Type>, ty: naga::Handle<naga::Type>) -> bool {
    match &types[ty].inner {
        naga::TypeInner::Matrix { scalar, .. } => scalar.width == 2,
        naga::TypeInner::Array { base, .. } => has_f16_matrix(types, *base),
        naga::TypeInner::Struct { members, .. } => members.iter().any(|member| has_f16_matrix(types, member.ty)),
        _ => false,
    }
}

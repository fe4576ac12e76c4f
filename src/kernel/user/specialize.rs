//! Gives a user's module the form of the library's own: no overrides, one uniform, and consecutive binding numbers.

use naga::back::pipeline_constants::{PipelineConstantError, process_overrides};
use naga::proc::IndexableLength;
use naga::valid::Capabilities;
use naga::{AddressSpace, ArraySize, Expression, Module, ResourceBinding, Type, TypeInner};

use super::text::{end_of_call, without_comments};
use super::{Choices, Definition, Specialized, extent, parse, scope, validate};
use crate::Result;
use crate::error::{ensure, error};
use crate::kernel::ir::root_of;
use crate::kernel::{Shader, Source, dump, leaf_types};

/// The largest uniform: half of the 4 KiB that CUDA allows for a kernel's parameters. A larger uniform, and any after
/// the first, becomes a read-only storage buffer.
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
    let shader = Shader { padding_items, ..Shader::validate(Source::whole(name, text), module, true)? };
    Ok(Specialized { group_work: extent::measure(&shader)?, shader: shader.into(), uniform, storage })
}

fn narrowed(name: &str, text: &str) -> Result<Module> {
    let mut module = parse(name, text)?;
    scope::keep_only(name, &mut module);
    Ok(module)
}

/// The source, with the padding subtracted from each `arrayLength` of a padded binding. Line numbers do not change.
fn without_padding(definition: &Definition, choices: &Choices) -> Result<String> {
    let (name, mut text) = (&definition.name, definition.text.clone());
    if choices.padded.is_empty() {
        return Ok(text);
    }
    let module = narrowed(name, &text)?;
    let (code, mut insertions) = (without_comments(&text), Vec::new());
    for function in super::functions(&module) {
        for (handle, expression) in function.expressions.iter() {
            let Expression::ArrayLength(pointer) = *expression else { continue };
            let Expression::GlobalVariable(variable) = *root_of(function, pointer) else { continue };
            let variable = module.global_variables[variable].name.as_ref();
            let is_it = |padded: &&(usize, u32)| variable == Some(&definition.parameters[padded.0].name);
            if let Some((_, items)) = choices.padded.iter().find(is_it) {
                let start = function.expressions.get_span(handle).to_range().unwrap_or_default().start;
                insertions.extend([(start, "(".into()), (end_of_call(&code, start), format!(" - {items}u)"))]);
            }
        }
    }
    insertions.sort_unstable();
    insertions.into_iter().rev().for_each(|(at, piece)| text.insert_str(at, &piece));
    Ok(text)
}

/// Parses `text` and replaces its `override`s by their values, including those that are the lengths of arrays.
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
    for (handle, ty) in Vec::from_iter(module.types.iter().map(|(handle, ty)| (handle, ty.inner.clone()))) {
        if let TypeInner::Array { base, size: size @ ArraySize::Pending(_), stride } = ty {
            let count = match size.resolve(module.to_ctx()) {
                Ok(IndexableLength::Known(count)) => std::num::NonZeroU32::new(count),
                _ => None,
            };
            let count = count.ok_or_else(|| refuse("an array's length is not positive".into()))?;
            let fits = count.get().checked_mul(stride).is_some_and(|bytes| bytes <= naga::valid::MAX_TYPE_SIZE);
            ensure!(fits, Unsupported, "{name}: no device has workgroup memory for an array of {count} items");
            // The arena cannot hold two equal types, so the new one gets a unique name that no WGSL item can have.
            let inner = TypeInner::Array { base, size: ArraySize::Constant(count), stride };
            module.types.replace(handle, Type { name: Some(format!("type {}", handle.index())), inner });
        }
    }
    module.overrides.clear();
    scope::keep_only(name, &mut module);
    Ok(module)
}

/// Renumbers the bindings. Returns the parameter that stays a uniform, and those that are storage buffers, in order.
fn renumber(definition: &Definition, module: &mut Module) -> (Option<usize>, Vec<usize>) {
    let (mut uniform, mut storage) = (None, Vec::new());
    for (_, variable) in module.global_variables.iter_mut() {
        let parameters = &definition.parameters;
        let Some(index) = parameters.iter().position(|parameter| variable.name.as_ref() == Some(&parameter.name))
        else {
            continue;
        };
        if variable.space == AddressSpace::Uniform {
            // The columns of an f16 matrix lie closer together than Vulkan allows in a uniform, and naga does not pad
            // them.
            let has_f16_matrix = leaf_types(&module.types, variable.ty)
                .any(|leaf| matches!(leaf, TypeInner::Matrix { scalar, .. } if scalar.width == 2));
            let fits = parameters[index].fixed_bytes <= MAX_UNIFORM_BYTES.into() && !has_f16_matrix;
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

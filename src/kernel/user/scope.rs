//! Narrows a module to one entry point, and refuses anything in it but computing on buffers, such as textures.

use naga::valid::{Capabilities, ModuleInfo};
use naga::{AddressSpace, Module, TypeInner};

use super::validate;
use crate::Result;
use crate::error::{ensure, error};

/// The optional WGSL features that a kernel may use. On a device that lacks one, the kernel falls back to the CPU.
const EXTENSIONS: Capabilities = Capabilities::FLOAT64
    .union(Capabilities::SHADER_FLOAT16)
    .union(Capabilities::SUBGROUP)
    .union(Capabilities::SUBGROUP_BARRIER)
    .union(Capabilities::COOPERATIVE_MATRIX);

/// Narrows the valid `module`, whose analysis is `info`, to the entry point `name`.
pub(super) fn narrow(name: &str, text: &str, module: &mut Module, info: &ModuleInfo) -> Result<()> {
    let entries = &module.entry_points;
    let position = entries.iter().position(|entry| entry.name == name).ok_or_else(|| {
        let known: Vec<&str> = entries.iter().map(|entry| entry.name.as_str()).collect();
        error!(Kernel, "{name}: the source has no entry point `{name}`; its entry points are {known:?}")
    })?;
    let stage = format!("{:?}", entries[position].stage).to_lowercase();
    ensure!(stage == "compute", Kernel, "{name}: the entry point is a {stage} shader, and a kernel needs `@compute`");

    let refuse = |what: &str, variable: &Option<String>, span: naga::Span| {
        let (variable, line) = (variable.as_deref().unwrap_or_default(), span.location(text).line_number);
        Err(error!(Kernel, "{name}: `{variable}`, on line {line}, is {what}; a kernel computes on buffers alone"))
    };
    for (handle, variable) in module.global_variables.iter() {
        let is_used_by = |entry: usize| !info.get_entry_point(entry)[handle].is_empty();
        // A variable that only other entry points use is dropped below, so it may be of any kind.
        let is_anothers = !is_used_by(position) && (0..entries.len()).any(is_used_by);
        let what = foreign_type(&module.types[variable.ty].inner).or(foreign_space(variable.space));
        if let Some(what) = what.filter(|_| !is_anothers) {
            return refuse(what, &variable.name, module.global_variables.get_span(handle));
        }
    }
    keep_only(name, module);
    for locals in super::functions(module).map(|function| &function.local_variables) {
        for (handle, local) in locals.iter() {
            if let Some(what) = foreign_type(&module.types[local.ty].inner) {
                return refuse(what, &local.name, locals.get_span(handle));
            }
        }
    }
    validate(name, text, module, EXTENSIONS).map(drop)
}

/// Drops all that the entry point does not reach, from a valid module.
pub(super) fn keep_only(name: &str, module: &mut Module) {
    module.entry_points.retain(|entry| entry.name == name);
    naga::compact::compact(module, naga::compact::KeepUnused::No);
}

fn foreign_type(ty: &TypeInner) -> Option<&'static str> {
    Some(match ty {
        TypeInner::Image { .. } => "a texture",
        TypeInner::Sampler { .. } => "a sampler",
        TypeInner::AccelerationStructure { .. } => "an acceleration structure",
        TypeInner::RayQuery { .. } | TypeInner::HitObject => "a ray query",
        TypeInner::BindingArray { .. } => "a binding array",
        _ => return None,
    })
}

fn foreign_space(space: AddressSpace) -> Option<&'static str> {
    match space {
        AddressSpace::Private | AddressSpace::WorkGroup | AddressSpace::Uniform | AddressSpace::Storage { .. } => None,
        AddressSpace::Immediate => Some("an immediate (a push constant)"),
        _ => Some("a payload of another shader stage"),
    }
}

//! Holds a shader to WebGPU's default limits and features.
//!
//! The driver device cannot: an adapter has only one, and it has all that the adapter offers.

use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::Result;
use crate::error::{ensure, error};
use crate::kernel::Shader;

pub(super) fn check(shader: &Shader) -> Result<()> {
    let (name, module) = (shader.source.name(), &shader.module);
    let core = Capabilities::default();
    let validated = Validator::new(ValidationFlags::all(), core).validate(module);
    validated.map_err(|fault| {
        error!(
            Unsupported,
            "{name}: the shader needs an optional feature, which `portable(true)` turns off:\n{}",
            fault.emit_to_string(shader.source.text())
        )
    })?;

    let uses = shader.info.get_entry_point(0);
    let variables = module.global_variables.iter();
    let shared_bytes = variables
        .filter(|(handle, it)| {
            it.space == naga::AddressSpace::WorkGroup && !uses[*handle].is_empty()
        })
        .map(|(_, it)| module.types[it.ty].inner.size(module.to_ctx()))
        .map(|bytes| u64::from(bytes).next_multiple_of(16))
        .sum();
    let [x, y, z] = shader.entry().workgroup_size.map(u64::from);
    let limits = wgpu::Limits::defaults();
    let needs = [
        (
            "storage buffers",
            shader.writable.len() as u64,
            limits.max_storage_buffers_per_shader_stage,
        ),
        (
            "bytes of workgroup memory",
            shared_bytes,
            limits.max_compute_workgroup_storage_size,
        ),
        (
            "invocations a workgroup",
            x * y * z,
            limits.max_compute_invocations_per_workgroup,
        ),
        (
            "invocations along z",
            z,
            limits.max_compute_workgroup_size_z,
        ),
    ];
    for (what, needed, allowed) in needs {
        ensure!(
            needed <= allowed.into(),
            Unsupported,
            "{name}: the shader needs {needed} {what}, and `portable(true)` allows {allowed}"
        );
    }
    Ok(())
}

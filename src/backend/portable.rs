//! Holds a shader to WebGPU's default limits and features.
//!
//! A driver cannot: its device is shared, and has all that the GPU offers.

use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::Result;
use crate::error::{ensure, error};
use crate::kernel::Shader;

#[cfg(feature = "cuda")]
pub(super) const MAX_BINDING_BYTES: u64 = 128 << 20;
#[cfg(feature = "cuda")]
pub(super) const MAX_BUFFER_BYTES: u64 = 256 << 20;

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
        .filter(|(handle, it)| it.space == naga::AddressSpace::WorkGroup && !uses[*handle].is_empty())
        .map(|(_, it)| module.types[it.ty].inner.size(module.to_ctx()))
        .map(|bytes| u64::from(bytes).next_multiple_of(16))
        .sum();
    let [x, y, z] = shader.entry().workgroup_size.map(u64::from);
    let needs = [
        ("storage buffers", shader.writable.len() as u64, 8),
        ("bytes of workgroup memory", shared_bytes, 16 << 10),
        ("invocations a workgroup", x * y * z, 256),
        ("invocations along z", z, 64),
    ];
    for (what, needed, allowed) in needs {
        ensure!(
            needed <= allowed,
            Unsupported,
            "{name}: the shader needs {needed} {what}, and `portable(true)` allows {allowed}"
        );
    }
    Ok(())
}

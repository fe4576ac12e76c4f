//! Checks a shader against a device's limits and features, or against WebGPU's defaults for `portable(true)`.
//!
//! The driver cannot enforce WebGPU's defaults for us, because every `Device` on a GPU shares one driver device, which
//! is opened with all that the GPU offers.

use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::Result;
use crate::error::{ensure, error};
use crate::kernel::Shader;

#[cfg(feature = "cuda")]
pub(super) const MAX_BINDING_BYTES: u64 = 128 << 20;
#[cfg(feature = "cuda")]
pub(super) const MAX_BUFFER_BYTES: u64 = 256 << 20;

/// The features and resources that a shader may use.
pub(super) struct ShaderLimits {
    pub features: Capabilities,
    pub storage_buffers: u32,
    pub workgroup_bytes: u32,
    pub invocations: u32,
    pub workgroup_size: [u32; 3],
}

const WEBGPU: ShaderLimits = ShaderLimits {
    features: Capabilities::empty(),
    storage_buffers: 8,
    workgroup_bytes: 16 << 10,
    invocations: 256,
    workgroup_size: [256, 256, 64],
};

const OPTIONAL_FEATURES: [(Capabilities, &str); 4] = [
    (Capabilities::FLOAT64, "f64"),
    (Capabilities::SHADER_FLOAT16, "f16"),
    (Capabilities::SUBGROUP, "subgroups"),
    (Capabilities::SUBGROUP_BARRIER, "subgroupBarrier"),
];

pub(super) fn check(shader: &Shader) -> Result<()> {
    WEBGPU.check(shader, "`portable(true)`")
}

impl ShaderLimits {
    /// Fails with `Unsupported` if the shader exceeds these limits. `whose` names their owner in the message.
    pub fn check(&self, shader: &Shader, whose: &str) -> Result<()> {
        let name = shader.source.name();
        let is_valid_with =
            |features| Validator::new(ValidationFlags::all(), features).validate(&shader.module).is_ok();
        if !is_valid_with(self.features) {
            let lacking = OPTIONAL_FEATURES.iter().filter(|(feature, _)| !self.features.contains(*feature));
            let needed = lacking.filter(|(feature, _)| !is_valid_with(feature.complement())).map(|(_, name)| *name);
            let needed = needed.collect::<Vec<_>>().join(", ");
            return Err(error!(
                Unsupported,
                "{name}: the shader needs an optional feature ({needed}) that {whose} lacks"
            ));
        }
        let size = shader.entry().workgroup_size.map(u64::from);
        for (what, needed, allowed) in [
            ("storage buffers", shader.writable.len() as u64, self.storage_buffers),
            ("bytes of workgroup memory", shader.workgroup_bytes(), self.workgroup_bytes),
            ("invocations a workgroup", shader.invocations(), self.invocations),
            ("invocations along x", size[0], self.workgroup_size[0]),
            ("invocations along y", size[1], self.workgroup_size[1]),
            ("invocations along z", size[2], self.workgroup_size[2]),
        ] {
            let fits = needed <= allowed.into();
            ensure!(fits, Unsupported, "{name}: the shader needs {needed} {what}, and {whose} allows {allowed}");
        }
        Ok(())
    }
}

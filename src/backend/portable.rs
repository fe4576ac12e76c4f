//! Checks a shader against a device's limits and features, or against WebGPU's defaults for `portable(true)`.
//!
//! The driver cannot enforce WebGPU's defaults for us, because every `Device` on a GPU shares one driver device, which
//! is opened with all that the GPU offers.

use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::Result;
use crate::error::{ensure, error};
use crate::kernel::{MatrixType, Shader};
use crate::op::CooperativeMatrices;

#[cfg(feature = "cuda")]
pub(super) const MAX_BINDING_BYTES: u64 = 128 << 20;
#[cfg(feature = "cuda")]
pub(super) const MAX_BUFFER_BYTES: u64 = 256 << 20;

/// The features and resources that a shader may use.
pub(super) struct ShaderLimits {
    pub features: Capabilities,
    pub matrices: Option<CooperativeMatrices>,
    pub storage_buffers: u32,
    pub workgroup_bytes: u32,
    pub invocations: u32,
    pub workgroup_size: [u32; 3],
}

const WEBGPU: ShaderLimits = ShaderLimits {
    features: Capabilities::empty(),
    matrices: None,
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
        self.check_matrices(shader, whose)?;
        let is_valid_with =
            |features| Validator::new(ValidationFlags::all(), features).validate(&shader.module).is_ok();
        if !is_valid_with(self.features | Capabilities::COOPERATIVE_MATRIX) {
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

    fn check_matrices(&self, shader: &Shader, whose: &str) -> Result<()> {
        let (name, needs, width) = (shader.source.name(), &shader.matrices, shader.entry().workgroup_size[0]);
        if needs.types.is_empty() {
            return Ok(());
        }
        let lacks = || error!(Unsupported, "{name}: the shader needs cooperative matrices, which {whose} lacks");
        let offered = self.matrices.ok_or_else(lacks)?;
        let is_offered = |ty: &&MatrixType| {
            ty.side == offered.side
                && match (ty.role, ty.scalar == naga::Scalar::F16) {
                    (naga::CooperativeRole::C, is_f16) => !is_f16,
                    (_, true) => offered.f16,
                    (_, false) => offered.f32,
                }
        };
        let needed = match needs.types.iter().find(|ty| !is_offered(ty)) {
            Some(MatrixType { side, scalar, role }) => {
                format!("coop_mat{side}x{side}<f{}, {role:?}>", 8 * scalar.width)
            }
            None if needs.vector_arrays && !offered.vec4_arrays => "cooperative matrices in an array of vectors".into(),
            None if !width.is_multiple_of(offered.subgroup) => {
                format!("cooperative matrices in {width} invocations along x")
            }
            None => return Ok(()),
        };
        Err(error!(Unsupported, "{name}: the shader needs {needed}, and the matrices of {whose} are {offered}"))
    }
}

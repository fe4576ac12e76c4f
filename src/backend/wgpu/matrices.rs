//! Chooses among the cooperative matrices that an adapter lists, and has them proved by a trial launch.

use wgpu::{CooperativeMatrixProperties, CooperativeScalarType};

use super::Wgpu;
use super::subgroups::has_one_width;
use crate::backend::adapter::Api;
pub(super) use crate::backend::matrix_trial::MatrixSupport;
use crate::error::error;
use crate::kernel::Shader;
use crate::op::CooperativeMatrices;
use crate::{ErrorKind, Result};

/// With wider subgroups, four of them would not fit in the 256 invocations that every device allows.
const MAX_WIDTH: u32 = 64;

impl MatrixSupport {
    /// Runs the trial once for each driver device.
    pub(in crate::backend) fn of(gpu: &Wgpu, api: Api) -> Result<&Self> {
        let (driver, info) = (&gpu.driver, gpu.driver.device.adapter_info());
        Self::once(&driver.matrices, &info.name, || {
            let width = if has_one_width(api, &info) { 32 } else { info.subgroup_max_size };
            let claimed = claimed(&driver.matrix_shapes(), driver.device.features(), width, api);
            let found = claimed.map_or(Ok(Self::Absent), |claimed| Self::prove(gpu, claimed));
            // wgpu takes any failure of a Vulkan driver's compiler for the loss of the device.
            if found.as_ref().is_err_and(|fault| fault.kind() == ErrorKind::DeviceLost) {
                Self::once(&driver.matrices, &info.name, || Ok(Self::Faulty("the driver gave the device up".into())))?;
            }
            found
        })
    }
}

/// The feature of cooperative matrices, if a device may be asked for it, and otherwise no feature.
///
/// On Vulkan, wgpu offers it wherever the driver lists shapes, and panics if the driver then refuses the feature. Lavapipe
/// does that when its subgroups are narrow.
pub(super) fn feature_to_request(adapter: &wgpu::Adapter) -> wgpu::Features {
    let feature = wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
    let is_offered = adapter.features().contains(feature | wgpu::Features::SUBGROUP);
    match is_offered && (adapter.get_info().backend == wgpu::Backend::Metal || has_vulkan_feature(adapter)) {
        true => feature,
        false => wgpu::Features::empty(),
    }
}

/// Reads Vulkan's `cooperativeMatrix` feature, from an adapter that has its extension and has subgroups.
#[cfg(any(target_os = "linux", target_os = "windows"))]
fn has_vulkan_feature(adapter: &wgpu::Adapter) -> bool {
    /// `VkPhysicalDeviceCooperativeMatrixFeaturesKHR`: its structure type, the next in its chain, that feature and another.
    #[repr(C)]
    struct MatrixFeatures(u32, *mut std::ffi::c_void, u32, u32);
    let mut matrix = MatrixFeatures(1_000_506_000, std::ptr::null_mut(), 0, 0);
    // SAFETY: `as_hal` requires that the adapter is not destroyed, and this only reads its features. Subgroups imply
    // Vulkan 1.1, which has the function. The driver knows the chained structure, which outlives the call.
    unsafe {
        let Some(vulkan) = adapter.as_hal::<wgpu::hal::api::Vulkan>() else { return false };
        let (instance, device) = (vulkan.shared_instance().raw_instance(), vulkan.raw_physical_device());
        // wgpu does not export Vulkan's types, so the first call is what tells Rust the type of `features`.
        let mut features = Default::default();
        instance.get_physical_device_features2(device, &mut features);
        features.p_next = (&raw mut matrix).cast();
        instance.get_physical_device_features2(device, &mut features);
    }
    matrix.2 != 0
}

#[cfg(not(any(target_os = "linux", target_os = "windows")))]
fn has_vulkan_feature(_: &wgpu::Adapter) -> bool {
    false
}

/// Fails with `Unsupported` if a user's kernel does something with matrices that naga cannot write for this API.
pub(super) fn expect_translatable(shader: &Shader, backend: wgpu::Backend) -> Result<()> {
    let (name, needs) = (shader.source.name(), &shader.matrices);
    let sizes = Vec::from_iter(shader.workgroup_variable_bytes());
    let what = match backend {
        _ if needs.types.is_empty() => return Ok(()),
        wgpu::Backend::Metal if needs.arithmetic => "adds or scales cooperative matrices, which Metal cannot",
        // Matrices bring in Vulkan's memory model, under which naga leaves each access to a buffer private.
        wgpu::Backend::Vulkan if needs.storage_barriers => {
            "has both cooperative matrices and a `storageBarrier`, which then orders nothing on Vulkan"
        }
        // A matrix must be aligned to 16 bytes, and a driver need align a variable only for its own type.
        wgpu::Backend::Vulkan if sizes.len() > 1 && sizes.iter().any(|bytes| bytes % 16 != 0) => {
            "has a workgroup variable that may misalign its cooperative matrices on Vulkan; pad each to a multiple of \
             16 bytes"
        }
        _ => return Ok(()),
    };
    Err(error!(Unsupported, "{name}: the shader {what}"))
}

/// The largest square matrices with F32 sums among the `shapes` that a driver lists.
fn claimed(
    shapes: &[CooperativeMatrixProperties],
    features: wgpu::Features,
    subgroup: u32,
    api: Api,
) -> Option<CooperativeMatrices> {
    let usable = features.contains(wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX | wgpu::Features::SUBGROUP);
    let lists = |side, factors| {
        shapes.iter().any(|it| {
            [it.m_size, it.n_size, it.k_size] == [side; 3]
                && (it.ab_type, it.cr_type) == (factors, CooperativeScalarType::F32)
        })
    };
    let of_side = |side| CooperativeMatrices {
        side,
        f16: lists(side, CooperativeScalarType::F16) && features.contains(wgpu::Features::SHADER_F16),
        f32: lists(side, CooperativeScalarType::F32),
        subgroup,
        // naga's Metal writer passes the pointer on as it is, to a function that takes only scalars.
        vec4_arrays: api == Api::Vulkan,
    };
    [16, 8].map(of_side).into_iter().find(|it| usable && subgroup <= MAX_WIDTH && (it.f16 || it.f32))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::adapter::GpuOptions;
    use crate::backend::wgpu::adapters;

    const NVIDIA: CooperativeMatrices = CooperativeMatrices::of_halves(16);
    const APPLE: CooperativeMatrices = CooperativeMatrices { side: 8, f32: true, vec4_arrays: false, ..NVIDIA };

    #[test]
    fn only_square_matrices_with_f32_sums_are_claimed() {
        use CooperativeScalarType::{F16, F32};
        let shape = |[m_size, n_size, k_size]: [u32; 3], ab_type, cr_type| CooperativeMatrixProperties {
            m_size,
            n_size,
            k_size,
            ab_type,
            cr_type,
            saturating_accumulation: false,
        };
        let (all, unusable) = (wgpu::Features::all(), [shape([16; 3], F16, F16), shape([16, 8, 16], F16, F32)]);
        assert_eq!(claimed(&unusable, all, 32, Api::Vulkan), None);
        let both_sides = [shape([8; 3], F16, F32), shape([8; 3], F32, F32), shape([16; 3], F16, F32)];
        assert_eq!(claimed(&both_sides, all, 32, Api::Vulkan), Some(NVIDIA));
        assert_eq!(claimed(&both_sides[..2], all, 32, Api::Metal), Some(APPLE));
        assert_eq!(claimed(&both_sides, all, 128, Api::Vulkan), None);
        // An app's own device may lack a feature that its adapter has.
        assert_eq!(claimed(&both_sides, all - wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX, 32, Api::Vulkan), None);
        assert_eq!(claimed(&both_sides[2..], all - wgpu::Features::SHADER_F16, 32, Api::Vulkan), None);
    }

    #[test]
    fn what_naga_cannot_write_for_an_api_is_unsupported_there() {
        let refusals = |body: &str| {
            let text = format!(
                "enable wgpu_cooperative_matrix; var<workgroup> tile: array<f32, 64>; var<workgroup> flag: u32;
                @compute @workgroup_size(32) fn main() {{ {body} }}"
            );
            [wgpu::Backend::Vulkan, wgpu::Backend::Metal].map(|backend| {
                let outcome = expect_translatable(&crate::tests::parse_shader(&text), backend);
                outcome.is_err_and(|fault| fault.kind() == ErrorKind::Unsupported)
            })
        };
        assert_eq!(refusals("var m: coop_mat8x8<f32, C>; var x = 1.0; x *= x; workgroupBarrier();"), [false; 2]);
        assert_eq!(refusals("storageBarrier();"), [false; 2]);
        assert_eq!(refusals("var m: coop_mat8x8<f32, C>; m = m * 2.0f;"), [false, true]);
        assert_eq!(refusals("var m: coop_mat8x8<f32, C>; storageBarrier();"), [true, false]);
        assert_eq!(refusals("coopStore(coop_mat8x8<f32, C>(), &tile[0]);"), [false; 2]);
        assert_eq!(refusals("coopStore(coop_mat8x8<f32, C>(), &tile[0]); flag = 1u;"), [true, false]);
    }

    #[test]
    fn an_adapter_passes_the_trial_for_what_it_lists_and_a_portable_device_has_no_matrices() {
        let Some(adapter) = adapters().into_iter().next() else {
            return crate::tests::skip("no GPU adapter");
        };
        let gpu = Wgpu::open(&adapter, GpuOptions::default()).unwrap();
        let found = MatrixSupport::of(&gpu, adapter.api).unwrap();
        assert!(!found.is_faulty(), "{found}");
        assert_eq!(gpu.limits.matrices, found.proven());
        let portable = Wgpu::open(&adapter, GpuOptions { portable: true, ..GpuOptions::default() }).unwrap();
        assert_eq!((portable.limits.matrices, portable.limits.workgroup_bytes), (None, 16 << 10));
    }
}

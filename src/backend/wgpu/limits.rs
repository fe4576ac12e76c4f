//! Builds the [`Limits`] by which ops are lowered for a wgpu device: its sizes, its work budget and its shader
//! variants.

use super::Wgpu;
use super::driver::Driver;
use super::matrices::MatrixSupport;
use super::subgroups::Subgroups;
use crate::Result;
use crate::backend::adapter::{Adapter, Api, DeviceKind, GpuOptions, NVIDIA};
use crate::error::error;
use crate::op::Limits;
use crate::op::tuning::{self, Class, Features, Tuning};

/// The most work in one submission, until `speed.rs` has measured that more is safe. It takes a tenth of the drivers'
/// 2 s watchdog at 10 G multiply-adds a second, which is an estimate for a slow GPU.
const WORK_BUDGET: u64 = 1 << 31;
/// The same time at 40 G multiply-adds a second. A discrete GPU would idle between smaller submissions.
const DISCRETE_WORK_BUDGET: u64 = 1 << 33;

/// Vulkan lets a driver flush an f16 subnormal to zero. So on Vulkan, shaders load `f16` natively only on desktop GPUs
/// and lavapipe. These are the vendor numbers of NVIDIA, AMD, Intel and Mesa.
const F16_VENDORS: [u32; 4] = [NVIDIA, 0x1002, 0x8086, 0x10005];

/// The device's limits, with the plain variants. [`with_proven_features`] gives the real ones later, since it needs
/// trial launches.
pub(super) fn of(driver: &Driver, adapter: &Adapter, options: GpuOptions) -> Limits {
    let mut allowed = driver.limits.clone();
    if options.portable {
        allowed = allowed.or_worse_values_from(&wgpu::Limits::defaults());
    }
    let whole_blocks = |bytes: u64| bytes / 256 * 256;
    let max_buffer_bytes = whole_blocks(allowed.max_buffer_size);
    Limits {
        max_binding_bytes: whole_blocks(allowed.max_storage_buffer_binding_size).min(max_buffer_bytes),
        max_buffer_bytes,
        max_bindings: allowed.max_storage_buffers_per_shader_stage as usize,
        f64: !options.portable && driver.device.features().contains(wgpu::Features::SHADER_F64),
        workgroup_bytes: allowed.max_compute_workgroup_storage_size,
        subgroup: 0,
        matrices: None,
        exact_halves: false,
        work_budget: options.work_budget.unwrap_or(match adapter.kind {
            DeviceKind::Discrete => DISCRETE_WORK_BUDGET,
            _ => WORK_BUDGET,
        }),
        tuning: Tuning::PLAIN,
    }
}

/// The device's limits with the features that pass their trial launches, and with the adapter's row of the tuning
/// table, to which `changes` are made.
pub(super) fn with_proven_features(gpu: &Wgpu, adapter: &Adapter, changes: &str) -> Result<Limits> {
    let class = match adapter.kind {
        DeviceKind::Discrete => Class::Discrete,
        DeviceKind::Software => Class::Software,
        _ => Class::Integrated,
    };
    let subgroup = Subgroups::of(gpu, adapter.api)?.width();
    let matrices = if subgroup > 0 { MatrixSupport::of(gpu, adapter.api)?.proven() } else { None };
    let features = Features {
        subgroup,
        matrices,
        f16: gpu.driver.device.features().contains(wgpu::Features::SHADER_F16)
            && (adapter.api != Api::Vulkan || F16_VENDORS.contains(&adapter.model.0)),
    };
    let row = Tuning::of(class, features, changes)
        .map_err(|why| error!(Unsupported, "{} is {changes:?}, and {why}", tuning::VARIABLE))?;
    log::debug!("{} has {features:?}, and takes {row:?}", adapter.name);
    Ok(Limits { subgroup, matrices, exact_halves: super::halves::are_exact(gpu)?, tuning: row, ..gpu.limits })
}

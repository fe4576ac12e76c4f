//! What lowering is told of a wgpu device: its limits, its work budget and its row of the table of variants.

use super::driver::Driver;
use super::subgroups::Subgroups;
use crate::Result;
use crate::backend::adapter::{Adapter, Api, DeviceKind, NVIDIA};
use crate::error::error;
use crate::op::Limits;
use crate::op::tuning::{self, Class, Features, Tuning};

/// A tenth of the drivers' 2 s watchdog, on a GPU that manages only 10 G multiply-adds a second.
const WORK_BUDGET: u64 = 1 << 31;
/// The same time at 40 G a second. A fast card would idle between smaller launches.
const DISCRETE_WORK_BUDGET: u64 = 1 << 33;

/// Vulkan lets a driver read an f16 subnormal as zero. So there we load `f16` only on the desktop's GPUs and lavapipe:
/// these are the vendor numbers of NVIDIA, AMD, Intel and Mesa.
const F16_VENDORS: [u32; 4] = [NVIDIA, 0x1002, 0x8086, 0x10005];

#[derive(Clone, Copy, Default)]
pub(crate) struct Options<'a> {
    pub portable: bool,
    pub work_budget: Option<u64>,
    /// Changes to the adapter's row, which a portable device has no use for.
    pub tuning: &'a str,
}

/// With the plain variants, since the adapter's [`row`] depends on a trial launch.
pub(super) fn of(driver: &Driver, adapter: &Adapter, options: Options) -> Limits {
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
        work_budget: options.work_budget.unwrap_or(match adapter.kind {
            DeviceKind::Discrete => DISCRETE_WORK_BUDGET,
            _ => WORK_BUDGET,
        }),
        tuning: Tuning::PLAIN,
    }
}

pub(super) fn row(device: &wgpu::Device, adapter: &Adapter, subgroups: Subgroups, changes: &str) -> Result<Tuning> {
    let class = match adapter.kind {
        DeviceKind::Discrete => Class::Discrete,
        DeviceKind::Software => Class::Software,
        _ => Class::Integrated,
    };
    let features = Features {
        subgroup: subgroups.width(),
        f16: device.features().contains(wgpu::Features::SHADER_F16)
            && (adapter.api != Api::Vulkan || F16_VENDORS.contains(&adapter.model.0)),
    };
    let row = Tuning::of(class, features, changes)
        .map_err(|why| error!(Unsupported, "{} is {changes:?}, and {why}", tuning::VARIABLE))?;
    log::debug!("{} has {features:?}, and takes {row:?}", adapter.name);
    Ok(row)
}

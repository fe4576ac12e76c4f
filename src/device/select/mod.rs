//! Finding the ways to compute on this machine, and choosing among them.

mod builder;
mod cuda;
mod diagnosis;
mod environment;
mod escape_controls;
mod info;
mod opener;
mod picker;
mod selector;
mod survey;
#[cfg(test)]
mod tests;
mod verdict;

pub use self::builder::DeviceBuilder;
pub use self::diagnosis::{ApiDiagnosis, Diagnosis, diagnose};
use self::environment::Environment;
pub use self::escape_controls::{escape_controls, escape_controls_with};
pub use self::info::DeviceInfo;
use self::opener::Opener;
use self::survey::Survey;
use super::Device;
use crate::Result;
pub use crate::backend::adapter::{Api, DeviceKind};

/// Every way to compute here, best first and the CPU last.
///
/// A GPU that several APIs reach appears once for each, under one index.
///
/// ```
/// for info in wgtensor::devices() {
///     println!("{info}");
/// }
/// ```
pub fn devices() -> Vec<DeviceInfo> {
    let gpus = match Environment::read() {
        Ok(environment) => Survey::of_this_machine(&environment).entries,
        Err(fault) => {
            log::warn!("no GPU is listed, since none would open: {fault}");
            Vec::new()
        }
    };
    let gpus = gpus.into_iter().map(|entry| entry.info);
    gpus.chain([DeviceInfo::cpu(environment::cpu_isa_or_best())]).collect()
}

/// Shared handles on each GPU that works, or else on the CPU.
pub(super) fn every_gpu() -> Result<Vec<Device>> {
    Opener::shared()?.every_gpu()
}

/// These give shared handles: two on one adapter are equal, and their tensors mix.
impl Device {
    /// The first GPU that works, or else the CPU; or what `WGTENSOR_DEVICE` selects.
    ///
    /// It fails only if the environment asks for what cannot be had.
    pub fn auto() -> Result<Device> {
        Opener::shared()?.auto()
    }

    /// The CPU. This loads no driver library, and of the environment heeds only a valid `WGTENSOR_CPU_ISA`.
    pub fn cpu() -> Device {
        opener::shared_cpu().with_reason(picker::CPU_BY_NAME.into())
    }

    /// The GPU with this index, or the CPU on a machine that has no GPU at all.
    ///
    /// An index past the last GPU is an error that lists them.
    pub fn by_index(index: usize) -> Result<Device> {
        Opener::shared()?.first_of(&[selector::Selector::Index(index)])
    }

    /// The device that a selector names, or an error. Letter case and spaces do not matter.
    ///
    /// | Selector | Opens |
    /// |---|---|
    /// | `auto`, or empty | the first GPU that works, else the CPU |
    /// | `cpu` | the CPU |
    /// | `1` | as [`Device::by_index`] |
    /// | `gpu`, `gpu:1` | that GPU |
    /// | `cuda:1`, `vulkan`, `metal:0`, `dx12:1` | that API's n-th adapter, software ones included |
    /// | a [`DeviceInfo::id`] | that very card |
    /// | `gpu:1,gpu:0,cpu` | the first of the list that opens |
    ///
    /// ```
    /// let device = wgtensor::Device::open("gpu, cpu")?;
    /// println!("{device}: {}", device.reason());
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn open(selector: &str) -> Result<Device> {
        Opener::shared()?.open(selector)
    }

    /// Options for a device of its own, with its own stats, memory pool and limit.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }
}

//! Finds the devices on this machine, and chooses among them.
//!
//! `enumeration` merges the drivers' adapters into numbered GPUs. `picker` decides which of them a `selector` means,
//! and `opener` opens that one. `causes` explains why an API has no GPU, for error messages and for the `diagnosis`.

mod builder;
mod causes;
mod cuda;
mod diagnosis;
mod enumeration;
mod environment;
mod escape_controls;
mod info;
mod opener;
mod picker;
mod selector;
#[cfg(test)]
mod tests;

pub use self::builder::DeviceBuilder;
pub use self::diagnosis::{ApiDiagnosis, Diagnosis, diagnose};
use self::enumeration::Enumerator;
use self::environment::Environment;
pub use self::escape_controls::{escape_controls, escape_controls_with};
pub use self::info::DeviceInfo;
use self::opener::Opener;
use super::Device;
use crate::Result;
pub use crate::backend::adapter::{Api, DeviceKind};

/// Lists every device that can be opened here, best first and the CPU last.
///
/// A GPU that several APIs reach appears once for each, under one index.
///
/// ```
/// for info in wgtensor::devices() {
///     println!("{info}");
/// }
/// ```
pub fn devices() -> Vec<DeviceInfo> {
    match Environment::read() {
        Ok(environment) => Enumerator::new(&environment).all().devices(),
        Err(fault) => {
            log::warn!("no GPU is listed, since none would open: {fault}");
            vec![DeviceInfo::cpu(environment::cpu_isa_or_best())]
        }
    }
}

/// Shared handles on each GPU that works, or else on the CPU.
pub(super) fn every_gpu() -> Result<Vec<Device>> {
    Opener::shared()?.every_gpu()
}

/// These constructors give shared handles: two handles on one adapter are equal, and their tensors can be used
/// together.
impl Device {
    /// The first GPU that works, or else the CPU; or what `WGTENSOR_DEVICE` selects.
    ///
    /// It fails only if an environment variable is invalid, or asks for a device that is not available.
    pub fn auto() -> Result<Device> {
        Opener::shared()?.auto()
    }

    /// The CPU. This loads no driver library, and ignores every environment variable but a valid `WGTENSOR_CPU_ISA`.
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

//! The public description of a device.

use std::fmt;

use super::{Api, DeviceKind};
use crate::backend::adapter::processor_name;
use crate::backend::cpu::isa::Isa;

/// Describes a device: a GPU through one API, or the CPU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The GPU's index, which is the same through every API. The CPU, software adapters and an app's own device have none.
    pub index: Option<usize>,
    /// A short selector for the device, such as `vulkan:0`. It may change when cards are added or removed.
    pub selector: String,
    /// A selector that stays the same when other cards are added or removed. Save this one in settings.
    pub id: String,
    /// The hardware's name.
    pub name: String,
    /// The API that drives it.
    pub api: Api,
    /// What sort of hardware it is.
    pub kind: DeviceKind,
    /// The driver's name and version. For the CPU that is this library, with the instruction set that it uses.
    pub driver: String,
    /// The device's memory in bytes, if the API reports it.
    pub memory: Option<u64>,
}

impl DeviceInfo {
    pub(crate) fn cpu(isa: Isa) -> Self {
        Self {
            index: None,
            selector: "cpu".into(),
            id: "cpu".into(),
            name: processor_name(),
            api: Api::Cpu,
            kind: DeviceKind::Cpu,
            driver: format!("wgtensor {} ({})", env!("CARGO_PKG_VERSION"), isa.name()),
            memory: None,
        }
    }
}

/// One line, such as `vulkan:0: Radeon RX 6800 (GPU 0, discrete, 16.0 GiB)`.
impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.selector, self.name)?;
        if self.kind == DeviceKind::Cpu {
            return Ok(());
        }
        match self.index {
            Some(index) => write!(f, " (GPU {index}, {}", self.kind)?,
            None => write!(f, " ({}", self.kind)?,
        }
        if let Some(bytes) = self.memory {
            write!(f, ", {:.1} GiB", bytes as f64 / f64::from(1 << 30))?;
        }
        f.write_str(")")
    }
}

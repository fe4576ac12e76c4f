//! Opens the devices that `--device` names.

use wgtensor::{Device, DeviceBuilder, ErrorKind};

use crate::failure::{Failure, Result};
use crate::output;

/// The `--device` options of a subcommand that works on several devices.
#[derive(clap::Args)]
pub struct Devices {
    /// A device, such as cpu, 0 or vulkan:1; repeat it for several [default: WGTENSOR_DEVICE, or all devices]
    #[arg(long = "device", short = 'd', value_name = "SEL")]
    selectors: Vec<String>,
}

impl Devices {
    /// Whether neither `--device` nor `WGTENSOR_DEVICE` names a device. [`Self::open`] then opens them all, and skips
    /// any that fails.
    pub fn are_all(&self) -> bool {
        let variable = std::env::var_os("WGTENSOR_DEVICE").unwrap_or_default();
        self.selectors.is_empty() && variable.to_string_lossy().chars().all(|c| c.is_whitespace() || "\"',".contains(c))
    }

    /// Opens the chosen devices with `options`. The list is not empty, and has no duplicates.
    pub fn open(&self, options: &DeviceBuilder) -> Result<Vec<Device>> {
        if self.are_all() {
            return all(options);
        } else if self.selectors.is_empty() {
            return Ok(vec![one(options, None)?]);
        }
        let mut devices: Vec<Device> = Vec::new();
        for selector in &self.selectors {
            let device = one(options, Some(selector))?;
            if devices.iter().all(|other| other.info().id != device.info().id) {
                devices.push(device);
            }
        }
        Ok(devices)
    }
}

/// The device that `selector` names, or else the default one.
pub fn one(options: &DeviceBuilder, selector: Option<&str>) -> Result<Device> {
    let device = match selector {
        Some(selector) => options.clone().open(selector),
        None => options.clone().auto(),
    };
    device.map_err(|error| match error.kind() {
        ErrorKind::InvalidArgument => Failure::Misuse(error.to_string()),
        _ => Failure::Failed(format!("{error}\n`wgtensor doctor` tells more.")),
    })
}

fn all(options: &DeviceBuilder) -> Result<Vec<Device>> {
    // Opening the default device first makes `WGTENSOR_REQUIRE_GPU` fail the run when there is no GPU. Opening each
    // device by its id would not, since the CPU always opens by name.
    let default = one(options, None)?;
    let open = |info: wgtensor::DeviceInfo| match info.id == default.info().id {
        true => Some(default.clone()),
        false => options.clone().open(&info.id).map_err(|error| output::note(format_args!("skipped: {error}"))).ok(),
    };
    Ok(wgtensor::devices().into_iter().filter_map(open).collect())
}

//! `wgtensor devices`: lists the devices of this machine, with one row for each API that reaches a GPU.

use serde_json::{Value, json};
use wgtensor::{Device, DeviceInfo};

use crate::failure::Result;
use crate::output;
use crate::table::Table;

const EXAMPLES: &str = "\
A GPU that several APIs reach has one row for each, under one index. A * marks the default.

Examples:
  wgtensor devices
  wgtensor devices --json                      with each device's id, which outlasts changes to the machine
  WGTENSOR_ALLOW_SOFTWARE=1 wgtensor devices   counts software adapters as GPUs";

/// List every way to compute here, best first
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {}

pub fn run(json: bool) -> Result {
    let devices = wgtensor::devices();
    if json {
        return output::print_json(&json!({ "devices": devices.iter().map(to_json).collect::<Vec<_>>() }));
    }
    // The table is still printed if the environment rules out every default, as `WGTENSOR_REQUIRE_GPU` can.
    let default = Device::auto().map_err(|error| output::note(format_args!("there is no default device: {error}")));
    output::print(table(&devices, default.as_ref().ok().map(Device::info)))?;
    if default.is_ok() {
        output::note("\n* is the default. `wgtensor doctor` says why, and what keeps a GPU off this list.");
    }
    Ok(())
}

/// Describes a device in the form that every subcommand's JSON uses.
pub fn to_json(info: &DeviceInfo) -> Value {
    json!({
        "index": info.index,
        "selector": info.selector,
        "id": info.id,
        "name": info.name,
        "api": info.api.to_string().to_lowercase(),
        "kind": info.kind.to_string(),
        "driver": info.driver,
        "memory": info.memory,
    })
}

fn table(devices: &[DeviceInfo], default: Option<&DeviceInfo>) -> Table {
    let mut table = Table::new(["", "GPU", "SELECTOR", "NAME", "KIND", "MEMORY", "DRIVER"]).right_aligned([1, 5]);
    let mut previous_index = None;
    for info in devices {
        let mark = if default.is_some_and(|default| default.id == info.id) { "*" } else { "" };
        let index = match info.index {
            None => "-".into(),
            Some(_) if info.index == previous_index => String::new(),
            Some(index) => index.to_string(),
        };
        let memory = info.memory.map_or("-".into(), |bytes| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)));
        table.push([mark, &index, &info.selector, &info.name, &info.kind.to_string(), &memory, &info.driver]);
        previous_index = info.index;
    }
    table
}

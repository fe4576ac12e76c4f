//! The worker for burn and candle. `run.py` starts it.

mod burn_ops;
mod candle_ops;

use burn::tensor::{Device, DeviceKind};
use protocol::{Result, serve};

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("candle") => serve(version("candle-core"), "cpu", candle_ops::load),
        Some("burn") => serve(version("burn"), "cpu", |request| burn_ops::load(request, &Device::flex())),
        Some("burn-wgpu") => {
            let device = Device::wgpu(DeviceKind::DefaultDevice);
            let adapter = device.identity().ok_or("burn does not name its adapter")?.name;
            serve(version("burn"), &adapter, |request| burn_ops::load(request, &device))
        }
        _ => Err("usage: rivals candle | burn | burn-wgpu".into()),
    }
}

/// The version of a dependency, as this package's lock file records it.
fn version(package: &str) -> &'static str {
    let entry = include_str!("../Cargo.lock").split_once(&format!("name = \"{package}\""));
    entry.and_then(|(_, rest)| rest.split('"').nth(1)).unwrap_or_default()
}

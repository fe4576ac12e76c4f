//! The program that `abort.rs` builds. Its argument is `no-driver`, or `drill` before those of a drill.

#[path = "../drills/mod.rs"]
mod drills;

use wgtensor::{Api, Device, ErrorKind, Result, Tensor};

const _: () = assert!(cfg!(panic = "abort"));

fn total(device: &Device) -> Result<f32> {
    let x = Tensor::from_slice(&[1.0_f32, 2.0], [2], device)?;
    x.sum(..)?.to_scalar()
}

fn no_driver() -> Result<()> {
    let device = Device::auto()?;
    assert_eq!(device.info().api, Api::Cpu);
    assert!(device.reason().contains("Vulkan"), "{}", device.reason());
    assert_eq!(wgtensor::devices(), [device.info().clone()]);
    let refusal = Device::open("gpu").unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::DeviceUnavailable);
    assert!(wgtensor::diagnose().apis.iter().all(|api| !api.usable));
    assert_eq!(total(&device)?, 3.0);
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments[0].as_str() {
        "drill" => drills::run(&arguments[1..]),
        _ => no_driver(),
    }
}

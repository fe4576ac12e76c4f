//! The program that `abort.rs` builds. Its argument is `no-driver`, or the driver call to fail.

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

fn lose_at(call: &str) -> Result<()> {
    let device = Device::open("vulkan:0")?;
    assert_eq!(total(&device)?, 3.0);
    let panel = std::env::var("SHIM_DIR").unwrap();
    std::fs::write(format!("{panel}/{call}"), "").unwrap();
    for _ in 0..2 {
        assert_eq!(total(&device).unwrap_err().kind(), ErrorKind::DeviceLost);
    }
    Ok(())
}

fn main() -> Result<()> {
    match std::env::args().nth(1).unwrap().as_str() {
        "no-driver" => no_driver(),
        call => lose_at(call),
    }
}

//! Choosing a device when a driver is absent, unusable or fails.

use wgtensor::{Api, Device, Error, ErrorKind, Result, Tensor};

fn total(device: &Device) -> Result<f32> {
    let x = Tensor::from_slice(&[1.0_f32, 2.0], [2], device)?;
    x.sum(..)?.to_scalar()
}

fn assert_mentions(text: &str, phrases: &[String]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in {text:?}");
    }
}

fn assert_is(fault: Error, kind: ErrorKind, phrases: &[String]) {
    assert_eq!(fault.kind(), kind, "{fault}");
    assert_mentions(&fault.to_string(), phrases);
}

/// CUDA is unusable, for a reason that has these phrases, and the device `next` is chosen in its place.
pub fn passed_over_for(next: &str, phrases: &[String]) -> Result<()> {
    for device in [Device::auto()?, Device::open(&format!("cuda:0,{next}"))?] {
        assert_eq!(device.info().selector, next, "{}", device.reason());
        assert_mentions(device.reason(), phrases);
        assert_eq!(total(&device)?, 3.0);
    }
    let refusal = Device::open("cuda:0").unwrap_err();
    assert!(refusal.to_string().starts_with("cuda:0 is unavailable: "), "{refusal}");
    assert_is(refusal, ErrorKind::DeviceUnavailable, phrases);

    let diagnosis = wgtensor::diagnose();
    assert_eq!(diagnosis.selected.as_ref().unwrap().selector, next);
    let cuda = diagnosis.apis.iter().find(|api| api.api == Api::Cuda).unwrap();
    assert!(!cuda.usable, "{diagnosis}");
    assert_mentions(&format!("{}; {}", cuda.problem.as_ref().unwrap(), cuda.fix.as_ref().unwrap()), phrases);
    Ok(())
}

/// The mock driver fails while `cuda:0` is in use, with an error that has these phrases.
pub fn lost(phrases: &[String]) -> Result<()> {
    let device = Device::open("cuda:0")?;
    let earlier = Tensor::from_slice(&[7_u32], [1], &device)?;
    assert_eq!(total(&device)?, 3.0);
    std::fs::write(std::env::var("MOCK_FAIL_WHILE").unwrap(), "").unwrap();
    for fault in [
        total(&device).unwrap_err(),
        total(&device).unwrap_err(),
        earlier.to_vec::<u32>().unwrap_err(),
        device.synchronize().unwrap_err(),
    ] {
        assert_is(fault, ErrorKind::DeviceLost, phrases);
    }
    device.trim();
    passed_over_for("cpu", phrases)
}

/// The machine has no GPU driver at all.
pub fn no_driver() -> Result<()> {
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

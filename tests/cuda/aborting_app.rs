//! A program in which no panic can be caught. Its arguments are what to expect, and phrases of the error;
//! or `drill` before those of a drill.

#[path = "../drills/mod.rs"]
mod drills;

use wgtensor::{Api, Device, Error, ErrorKind, Result, Tensor};

const _: () = assert!(cfg!(panic = "abort"));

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

fn passed_over_for(next: &str, phrases: &[String]) -> Result<()> {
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

fn lost(phrases: &[String]) -> Result<()> {
    let device = Device::open("cuda:0")?;
    let earlier = Tensor::from_slice(&[7_u32], [1], &device)?;
    assert_eq!(total(&device)?, 3.0);
    std::fs::write(std::env::var("STANDIN_FAIL_WHILE").unwrap(), "").unwrap();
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

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.split_first().unwrap() {
        (what, rest) if what == "drill" => drills::run(rest),
        (what, phrases) if what == "lost" => lost(phrases),
        (next, phrases) => passed_over_for(next, phrases),
    }
}

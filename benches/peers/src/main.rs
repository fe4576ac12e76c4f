//! The worker for wgtensor and for the machine's limits. `run.py` starts it.

mod limits;
mod networks;
mod ops;
mod tensors;

use protocol::{Result, greet_and_serve, serve};
use serde_json::json;
use wgtensor::{Device, Fallback};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let (device, load): (_, fn(&_, &_) -> _) = match arguments[..] {
        ["limits"] => return serve(limits::instruction_set(), "cpu", limits::load),
        ["wgtensor"] => (Device::cpu(), ops::load),
        ["wgtensor", adapter] => (open(adapter)?, ops::load),
        ["wgtensor-onnx"] => (Device::cpu(), networks::onnx),
        ["wgtensor-gpu", selector] => return serve_gpu(selector),
        _ => return Err("usage: peers limits | wgtensor [ADAPTER] | wgtensor-onnx | wgtensor-gpu DEVICE".into()),
    };
    serve("", &device.info().name, |request| load(request, &device))
}

/// Opens a device with fallback denied, so that an op that ran on the CPU is never timed as the device's.
fn open(selector: &str) -> wgtensor::Result<Device> {
    Device::builder().fallback(Fallback::Deny).open(selector)
}

/// The worker of the `gpu` part, which runs a model from its ONNX file if it has one.
fn serve_gpu(selector: &str) -> Result<()> {
    let device = match open(selector) {
        Ok(device) => device,
        Err(error) => return greet_and_serve(&json!({ "error": error.to_string() }), |_| Ok(Vec::new())),
    };
    let info = device.info();
    let greeting = json!({
        "version": info.driver,
        "device": info.name,
        "api": info.api.to_string().to_lowercase(),
        "kind": info.kind.to_string(),
        "memory": info.memory,
    });
    greet_and_serve(&greeting, |request| {
        // The other workers share the card's memory, so release what the last job used.
        device.trim();
        let is_onnx_model = !request.text("checkpoint")?.is_empty() && request.text("onnx/0/file").is_ok();
        if is_onnx_model { networks::onnx(request, &device) } else { ops::load(request, &device) }
    })
}

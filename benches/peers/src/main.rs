//! The worker for wgtensor and for the machine's limits. `run.py` starts it.

mod limits;
mod networks;
mod ops;
mod serve;

#[allow(dead_code)] // The examples use the rest.
#[path = "../../../examples/models"]
mod models {
    pub mod checkpoint;
    pub mod llama;
    pub mod minilm;
    pub mod resnet;
}

use serve::{Result, Way, serve};
use wgtensor::{Device, Fallback, Tensor};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let (device, load): (_, fn(&_, &_) -> _) = match arguments[..] {
        ["limits"] => return serve(limits::instruction_set(), "cpu", limits::load),
        ["wgtensor"] => (Device::cpu(), ops::load),
        ["wgtensor", adapter] => (Device::builder().fallback(Fallback::Deny).open(adapter)?, ops::load),
        ["wgtensor-onnx"] => (Device::cpu(), networks::onnx),
        _ => return Err("usage: peers limits | wgtensor [ADAPTER] | wgtensor-onnx".into()),
    };
    serve("", &device.info().name, |request| load(request, &device))
}

/// The time runs until the result is evaluated and the device is idle.
fn way(name: &str, work: impl Fn() -> Result<Tensor> + 'static) -> Way {
    let finish = move || {
        let result = work()?.eval()?;
        result.device().synchronize()?;
        Ok(result)
    };
    Way::new(name, finish, |result| Ok(result.to_vec()?))
}

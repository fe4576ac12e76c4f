//! Loads an ONNX model, shows what it takes, and runs it. An input that is not given is made of zeros.
//!
//! ```sh
//! cargo run --release --features onnx --example onnx -- model.onnx
//! cargo run --release --features onnx --example onnx -- model.onnx pixel_values=image.npy
//! ```

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Instant;

use wgtensor::onnx::{Dim, Model};
use wgtensor::{Device, Result, Tensor, io};

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let files: Option<Vec<_>> = arguments.iter().skip(1).map(|input| input.split_once('=')).collect();
    let (Some(path), Some(files)) = (arguments.first(), files) else {
        eprintln!("usage: onnx MODEL.onnx [NAME=FILE.npy]...");
        return ExitCode::from(2);
    };
    if let Err(error) = run(path, &files) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(path: &str, files: &[(&str, &str)]) -> Result<()> {
    let device = Device::auto()?;
    let model = Model::load(path, &device)?;
    println!("Loaded on {device}: {}", device.reason());

    let mut tensors = BTreeMap::new();
    for input in model.inputs() {
        println!("input  {input}");
        let size = |dim: &Dim| if let Dim::Fixed(size) = dim { *size } else { 1 };
        let shape: Vec<usize> = input.shape.iter().flatten().map(size).collect();
        tensors.insert(input.name.as_str(), Tensor::zeros(shape, input.dtype, &device)?);
    }
    for &(name, file) in files {
        tensors.insert(name, io::load_npy(file, &device)?);
    }

    let inputs: Vec<(&str, &Tensor)> = tensors.iter().map(|(&name, tensor)| (name, tensor)).collect();
    let started = Instant::now();
    let outputs = model.run(&inputs)?;
    device.synchronize()?;
    println!("The first run took {:.1?}, compiling included", started.elapsed());
    for output in model.outputs() {
        println!("output {output}\n{}", outputs[&output.name]);
    }
    Ok(())
}

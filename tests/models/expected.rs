//! Reads the outputs of PyTorch that `make_expected.py` stored in `expected/`.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use test_support::{Outcome, repository};
use wgtensor::{Device, Tensor, io};

pub fn expected_tensor(model: &str, name: &str) -> Outcome<Tensor> {
    let path = expected_file(model, "safetensors");
    Ok(io::load_safetensors(path, &Device::cpu())?[name].clone())
}

pub fn expected_value<T: DeserializeOwned>(model: &str, key: &str) -> Outcome<T> {
    let text = std::fs::read(expected_file(model, "json"))?;
    let json: serde_json::Value = serde_json::from_slice(&text)?;
    Ok(T::deserialize(&json[key])?)
}

fn expected_file(model: &str, extension: &str) -> PathBuf {
    repository("tests/models/expected").join(model).with_extension(extension)
}

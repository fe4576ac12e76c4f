//! Finds a test's model, its device and its expected values.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use wgtensor::{Device, Fallback, Tensor, io};

use crate::models::{checkpoint, hub};
use crate::support::{Outcome, Target, fail, skip};

/// Turns an error of the examples' code into a test's failure.
pub trait OrFail<T> {
    fn or_fail(self) -> Outcome<T>;
}

impl<T> OrFail<T> for checkpoint::Result<T> {
    fn or_fail(self) -> Outcome<T> {
        self.or_else(|error| fail(error.to_string()))
    }
}

/// The target's device, on which a fallback is an error.
pub fn strict_device(target: Target) -> Outcome<Device> {
    target.open_with(|builder| builder.fallback(Fallback::Deny))
}

/// The folder that holds the model. If there is none and downloads are not allowed, the test is skipped.
pub fn model_folder(repository: &str, files: &[&str]) -> Outcome<PathBuf> {
    if std::env::var("WGTENSOR_TEST_DOWNLOAD").is_ok_and(|value| value == "1") {
        return hub::fetch(repository, files).or_fail();
    }
    match hub::folder(repository) {
        Ok(folder) if files.iter().all(|file| folder.join(file).exists()) => Ok(folder),
        _ => skip(format!("{repository} is absent; WGTENSOR_TEST_DOWNLOAD=1 downloads it")),
    }
}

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
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/models/expected");
    folder.join(model).with_extension(extension)
}

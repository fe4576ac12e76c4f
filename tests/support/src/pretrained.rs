//! Finds the files of a pretrained model, through the examples' downloader.

use std::path::PathBuf;

use example_models::checkpoint;
use example_models::hub::Hub;
use wgtensor::{Device, Fallback};

use crate::{Outcome, Target, fail, skip};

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
        return Hub::from_env().and_then(|hub| hub.fetch(repository, files)).or_fail();
    }
    match Hub::from_env().ok().and_then(|hub| hub.find(repository, files)) {
        Some(folder) => Ok(folder),
        None => skip(format!("{repository} is absent; WGTENSOR_TEST_DOWNLOAD=1 downloads it")),
    }
}

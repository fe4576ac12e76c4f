//! Runs the `wgtensor` binary, and captures its exit code and output for the tests' assertions.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use test_support::cuda_machine;
use test_support::machine::Machine;
use test_support::{Outcome, Stop, fail, mock_cuda};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_wgtensor");

/// The exit code and the output of one finished run.
#[derive(Debug)]
pub struct Printed {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// What the tests of the command do with a [`Machine`].
pub trait RunCommand: Sized {
    /// Adds the mocks of NVIDIA's driver and NVRTC.
    fn with_cuda(self) -> Outcome<Self>;

    /// Makes these the only folders in which NVIDIA's libraries can be found.
    fn with_cuda_libraries(self, folders: &[PathBuf]) -> Outcome<Self>;

    /// Runs `wgtensor` with these arguments.
    fn wgtensor(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Outcome<Printed>;

    /// Runs a command that the caller has set up, for example with a working folder.
    fn capture(&self, command: &mut Command) -> Outcome<Printed>;
}

impl RunCommand for Machine {
    fn with_cuda(self) -> Outcome<Self> {
        self.with_cuda_libraries(&[mock_cuda::driver()?, mock_cuda::nvrtc(12)?])
    }

    fn with_cuda_libraries(self, folders: &[PathBuf]) -> Outcome<Self> {
        if !cfg!(feature = "cuda") {
            return Err(Stop::NotBuilt("built without the `cuda` feature".into()));
        }
        cuda_machine::equip(self, folders)
    }

    fn wgtensor(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Outcome<Printed> {
        self.capture(Command::new(PROGRAM).args(arguments))
    }

    fn capture(&self, command: &mut Command) -> Outcome<Printed> {
        let _scratch = self.prepare(command.env_remove("RUST_LOG"))?;
        let output = command.output()?;
        let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8_lossy(&output.stderr).into());
        Ok(Printed { code: output.status.code(), stdout, stderr })
    }
}

impl Printed {
    /// Fails the test unless the run ended with this code.
    pub fn exits_with(self, code: i32) -> Outcome<Self> {
        if self.code == Some(code) {
            return Ok(self);
        }
        fail(format!("the exit code is {:?}, not {code}:\n{}\n{}", self.code, self.stdout, self.stderr))
    }

    /// Parses all of stdout, which must be exactly one JSON value.
    pub fn json(&self) -> Outcome<Value> {
        Ok(serde_json::from_str(&self.stdout)?)
    }
}

/// Panics unless `text` holds every one of `parts`.
#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

/// A JSON object's keys, sorted and joined with spaces.
pub fn keys(object: &Value) -> String {
    let mut keys: Vec<&str> = object.as_object().into_iter().flatten().map(|(key, _)| key.as_str()).collect();
    keys.sort_unstable();
    keys.join(" ")
}

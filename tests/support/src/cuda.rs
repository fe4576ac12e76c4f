//! Provides the `cuda:0` that the CUDA targets run on: the machine's own GPU if it has one, or else the mock driver.
//!
//! The loader reads its library path only when a process starts, so the binary runs itself again on the mock driver.

use std::env;
use std::process::{Command, ExitCode};
use std::sync::LazyLock;

use wgtensor::{Api, Device};

use super::{Outcome, Stop, fail, mock_cuda, named_device};

/// This variable is set in a process that runs on the mock driver.
const ON_MOCK: &str = "WGTENSOR_TEST_MOCK_CUDA";

/// Whether this process's `cuda:0` is the mock.
pub fn is_mock() -> bool {
    env::var_os(ON_MOCK).is_some()
}

/// Skips the test unless `cuda:0` is there.
pub fn require() -> Outcome {
    if !wgtensor::check::HAS_CUDA {
        return Err(Stop::NotBuilt("built without the `cuda` feature".into()));
    }
    if is_mock() {
        return Ok(());
    }
    if !has_real_device() {
        command_on_mock()?;
        return fail("a test on a CUDA target must be added by `Suite::test_on`");
    }
    Ok(())
}

/// Runs this binary on the mock driver, unless it already runs there or the machine has a real GPU.
pub fn rerun_on_mock() -> Option<ExitCode> {
    if !wgtensor::check::HAS_CUDA || is_mock() || has_real_device() {
        return None;
    }
    // If the mock libraries cannot be built, each CUDA trial says why.
    let mut child = command_on_mock().ok()?;
    eprintln!("there is no NVIDIA GPU, so the CUDA targets run on the mock driver");
    let status = child.args(env::args_os().skip(1)).status();
    let status = status.expect("this binary can be started");
    if status.code().is_none() {
        eprintln!("the tests ended with {status}");
    }
    Some(ExitCode::from(u8::from(!status.success())))
}

fn has_real_device() -> bool {
    // A listed device that does not open must fail its tests, not be replaced.
    static FOUND: LazyLock<bool> = LazyLock::new(|| {
        let is_named = named_device("cuda").is_some();
        let listed = || wgtensor::devices().iter().any(|d| d.api == Api::Cuda);
        is_named || Device::builder().open("cuda:0").is_ok() || listed()
    });
    *FOUND
}

/// A command that runs this binary with the mock libraries on its library path.
fn command_on_mock() -> Outcome<Command> {
    let folders = mock_cuda::library_path(&[mock_cuda::driver()?, mock_cuda::nvrtc(12)?, mock_cuda::cublas()?])?;
    let mut command = Command::new(env::current_exe()?);
    command.env(ON_MOCK, "1");
    command.env("LD_LIBRARY_PATH", &folders);
    command.env("WGTENSOR_CUDA_DIR", &folders);
    // The user's own cache must never get cubins that hold x86-64 code.
    command.env("WGTENSOR_CACHE_DIR", mock_cuda::cubin_cache()?);
    command.env_remove("CUDA_VISIBLE_DEVICES");
    Ok(command)
}

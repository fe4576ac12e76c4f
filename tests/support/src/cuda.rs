//! Puts a `cuda:0` under the CUDA targets: the machine's own if it has one, or else the mock libraries.
//!
//! The loader reads its library path only when a process starts, so the binary runs itself again on the mock driver.

use std::env;
use std::process::{Command, ExitCode};
use std::sync::LazyLock;

use wgtensor::{Api, Device};

use super::{Outcome, Stop, fail, mock_cuda, named_device};

/// It is set in a process that runs on the mock driver.
const GIVEN: &str = "WGTENSOR_TEST_MOCK_CUDA";

/// Whether this process's `cuda:0` is the mock.
pub fn is_mock() -> bool {
    env::var_os(GIVEN).is_some()
}

/// Whether cuBLAS could matter to the test of this name.
pub fn multiplies_matrices(name: &str) -> bool {
    let words = ["matmul", "linear", "einsum", "gemm", "product", "minilm", "smollm"];
    words.iter().any(|word| name.contains(word))
}

/// Whether `op` may run as one of `kernels/`, or in cuBLAS.
pub fn has_tuned_path(op: &str) -> bool {
    let reductions = ["sum", "mean", "max", "min", "prod"];
    let rows = ["softmax", "log_softmax", "layer_norm", "rms_norm"];
    multiplies_matrices(op) || op == "attention" || reductions.contains(&op) || rows.contains(&op)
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
        again()?;
        return fail("a test on a CUDA target must be added by `Suite::test_on`");
    }
    Ok(())
}

/// Runs this binary on the mock driver, unless it is already or has no need to.
pub fn rerun_on_mock() -> Option<ExitCode> {
    if !wgtensor::check::HAS_CUDA || is_mock() || has_real_device() {
        return None;
    }
    // If they cannot be built, each CUDA trial says why.
    let mut child = again().ok()?;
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

/// This binary, with the mock libraries on its library path.
fn again() -> Outcome<Command> {
    let folders = mock_cuda::library_path(&[mock_cuda::driver()?, mock_cuda::nvrtc(12)?, mock_cuda::cublas()?])?;
    let mut command = Command::new(env::current_exe()?);
    command.env(GIVEN, "1");
    command.env("LD_LIBRARY_PATH", &folders);
    command.env("WGTENSOR_CUDA_DIR", &folders);
    // The user's own cache must never get cubins that hold x86-64 code.
    command.env("WGTENSOR_CACHE_DIR", mock_cuda::cubin_cache()?);
    command.env_remove("CUDA_VISIBLE_DEVICES");
    Ok(command)
}

//! Puts a `cuda:0` under the CUDA targets: the machine's own if it has one, or else the stand-ins.
//!
//! The loader reads its library path only when a process starts, and the backend loads cuBLAS once.
//! So the binary runs itself again on the stand-ins, and once more for each trial without cuBLAS.

use std::env;
use std::process::{Command, ExitCode};
use std::sync::LazyLock;

use wgtensor::{Api, Device};

use super::{Outcome, Stop, Target, fail, skip, standin};

/// In a process that runs on the stand-ins, the target whose libraries it was given.
const GIVEN: &str = "WGTENSOR_TEST_STANDINS";

/// Whether this process's `cuda:0` is the stand-in.
pub fn is_standin() -> bool {
    env::var_os(GIVEN).is_some()
}

/// Whether cuBLAS could matter to the test of this name.
pub fn multiplies_matrices(name: &str) -> bool {
    let words = ["matmul", "linear", "einsum", "product", "minilm", "smollm"];
    words.iter().any(|word| name.contains(word))
}

/// Whether `op` may run as one of `kernels/`, or in cuBLAS.
pub fn has_tuned_path(op: &str) -> bool {
    let reductions = ["sum", "mean", "max", "min", "prod"];
    let rows = ["softmax", "log_softmax", "layer_norm", "rms_norm"];
    multiplies_matrices(op) || op == "attention" || reductions.contains(&op) || rows.contains(&op)
}

/// Skips the test unless `cuda:0` is there as `target` wants it.
pub fn require(target: Target) -> Outcome {
    if !cfg!(feature = "cuda") {
        return Err(Stop::NotBuilt("built without the `cuda` feature".into()));
    }
    if is_standin() {
        return Ok(());
    }
    if !has_real_device() {
        again(target)?;
        return fail("a test on a CUDA target must be added by `Suite::test_on`");
    }
    if target == Target::CudaNoCublas {
        return Err(Stop::NotBuilt("only the stand-ins can hide cuBLAS".into()));
    }
    Ok(())
}

/// Runs this binary on the stand-ins, unless it is already or has no need to.
pub fn rerun_on_standins() -> Option<ExitCode> {
    if !cfg!(feature = "cuda") || is_standin() || has_real_device() {
        return None;
    }
    // If they cannot be built, each CUDA trial says why.
    let mut child = again(Target::Cuda).ok()?;
    eprintln!("there is no NVIDIA GPU, so the CUDA targets run on the stand-ins");
    let status = child.args(env::args_os().skip(1)).status();
    let status = status.expect("this binary can be started");
    if status.code().is_none() {
        eprintln!("the tests ended with {status}");
    }
    Some(ExitCode::from(u8::from(!status.success())))
}

/// Runs `trial` in a process of its own if this one has a cuBLAS that `target` must not see.
pub fn run_apart(trial: &str, target: Target) -> Option<Outcome> {
    let has_cublas = env::var(GIVEN).is_ok_and(|given| given == Target::Cuda.to_string());
    (target == Target::CudaNoCublas && has_cublas).then(|| {
        let output = again(target)?.args(["--exact", trial]).output()?;
        let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
        match output.status.success() {
            true if printed.contains(" 1 passed") => Ok(()),
            true if printed.contains(" 1 ignored") => {
                let reason = printed.lines().find(|line| line.contains(trial));
                skip(reason.unwrap_or_default())
            }
            _ => fail(format!("{}:{printed}", output.status)),
        }
    })
}

fn has_real_device() -> bool {
    // A listed device that does not open must fail its tests, not be replaced.
    static FOUND: LazyLock<bool> = LazyLock::new(|| {
        let listed = || wgtensor::devices().iter().any(|d| d.api == Api::Cuda);
        Device::builder().open("cuda:0").is_ok() || listed()
    });
    *FOUND
}

/// This binary, with the libraries of `target`.
fn again(target: Target) -> Outcome<Command> {
    let mut folders = vec![standin::driver()?, standin::nvrtc(12)?];
    if target != Target::CudaNoCublas {
        folders.push(standin::cublas()?);
    }
    let folders = standin::library_path(&folders)?;
    let mut command = Command::new(env::current_exe()?);
    command.env(GIVEN, target.to_string());
    command.env("LD_LIBRARY_PATH", &folders);
    command.env("WGTENSOR_CUDA_DIR", &folders);
    // The user's own cache must never get cubins that hold x86-64 code.
    command.env("WGTENSOR_CACHE_DIR", standin::cubin_cache()?);
    command.env_remove("CUDA_VISIBLE_DEVICES");
    Ok(command)
}

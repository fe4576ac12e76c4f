//! Lets a unit test use `cuda:0`, by running it again in a process that has the mocks of NVIDIA's libraries.

use std::env;
use std::process::Command;

use test_support::{Outcome, Stop, mock_cuda};

const LOG: &str = "MOCK_LOG";

/// Runs the current test's body on the mock driver, with these environment variables.
pub(crate) fn with_mock(has_cublas: bool, variables: &[(&str, &str)], test: impl FnOnce() -> crate::Result<()>) {
    if env::var_os(LOG).is_some() {
        return test().unwrap();
    }
    match rerun(has_cublas, variables) {
        Ok(()) => {}
        Err(Stop::Failed(message)) => panic!("{message}"),
        Err(Stop::Skipped(reason) | Stop::NotBuilt(reason)) => crate::tests::skip(&reason),
    }
}

/// The launches and cuBLAS calls that `work` makes, as the mock libraries log them.
pub(super) fn calls_of<T>(work: impl FnOnce() -> crate::Result<T>) -> crate::Result<(T, Vec<String>)> {
    let read = || std::fs::read_to_string(env::var_os(LOG).unwrap()).unwrap();
    let before = read().len();
    let result = work()?;
    let is_upload = |line: &str| line.contains("kernel=store_words");
    let is_call =
        |line: &&str| line.starts_with("cuLaunchKernel") && !is_upload(line) || line.starts_with("cublasLtMatmul ");
    Ok((result, read()[before..].lines().filter(is_call).map(String::from).collect()))
}

fn rerun(has_cublas: bool, variables: &[(&str, &str)]) -> Outcome {
    let mut folders = vec![mock_cuda::driver()?, mock_cuda::nvrtc(12)?];
    if has_cublas {
        folders.push(mock_cuda::cublas()?);
    }
    let (folders, log) = (mock_cuda::library_path(&folders)?, tempfile::NamedTempFile::new()?);
    let mut command = Command::new(env::current_exe()?);
    command
        .envs(variables.iter().copied())
        .env(LOG, log.path())
        .env("LD_LIBRARY_PATH", &folders)
        .env("WGTENSOR_CUDA_DIR", &folders)
        .env("WGTENSOR_CACHE_DIR", mock_cuda::cubin_cache()?)
        .env_remove("CUDA_VISIBLE_DEVICES");
    Ok(crate::tests::rerun(&mut command)?)
}

//! Where tests find the repository's files, and where they may write.
//!
//! The hardware archive runs these programs far from where they were built, and names both places in variables.

use std::env;
use std::path::PathBuf;

/// A file or folder of the repository, by its path from the root.
pub fn repository(path: &str) -> PathBuf {
    env::var_os("WGTENSOR_TEST_ROOT").map_or(env!("CARGO_MANIFEST_DIR").into(), PathBuf::from).join(path)
}

/// A folder for temporary files, from which programs may run.
pub fn scratch() -> PathBuf {
    env::var_os("WGTENSOR_TEST_SCRATCH").map_or(env!("CARGO_TARGET_TMPDIR").into(), PathBuf::from)
}

//! Where tests find the repository's files, and where they may write.
//!
//! The hardware archive runs the tests on a machine that has no checkout, and names both places in variables.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// A file or folder of the repository, by its path from the root.
pub fn repository(path: &str) -> PathBuf {
    env::var_os("WGTENSOR_TEST_ROOT").map_or(checkout().into(), PathBuf::from).join(path)
}

/// A folder for temporary files, from which programs may be run.
pub fn scratch() -> PathBuf {
    env::var_os("WGTENSOR_TEST_SCRATCH").map_or_else(build_scratch, PathBuf::from)
}

/// The root of the checkout in which the tests were built.
pub(crate) fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this package is in tests/support")
}

/// `target/tmp` of that checkout. Cargo gives `CARGO_TARGET_TMPDIR` to test binaries only, and not to a library.
pub(crate) fn build_scratch() -> PathBuf {
    let folder = checkout().join(option_env!("CARGO_TARGET_DIR").unwrap_or("target")).join("tmp");
    fs::create_dir_all(&folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    folder
}

//! What the fuzz targets share.

mod allocator;
pub mod protobuf;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tempfile::TempDir;
use wgtensor::{Device, Result};

/// It is kept from one input to the next, for its compiled shaders.
pub static DEVICE: LazyLock<Device> =
    LazyLock::new(|| Device::builder().threads(1).memory_limit(4 << 20).open("cpu").unwrap());

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

/// Writes a file in this process's own folder.
pub fn file(name: &str, contents: &[u8]) -> PathBuf {
    let path = FOLDER.path().join(name);
    fs::write(&path, contents).unwrap();
    path
}

/// What loads from `path` must save as a file that loads, and saves as the same bytes again.
pub fn check_round_trip<T>(path: &Path, load: fn(&Path) -> Result<T>, save: fn(&Path, &T) -> Result<()>) {
    let Ok(loaded) = load(path) else { return };
    let copy = FOLDER.path().join("copy");
    let saved = |tensors: T| {
        save(&copy, &tensors).unwrap();
        fs::read(&copy).unwrap()
    };
    assert_eq!(saved(loaded), saved(load(&copy).unwrap()));
}

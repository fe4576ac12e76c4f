//! What the fuzz targets share.

mod allocator;
pub mod protobuf;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tempfile::TempDir;
use wgtensor::{Device, Result};

/// The device that the targets share. It lives across inputs, so that each shader is compiled only once.
pub static DEVICE: LazyLock<Device> =
    LazyLock::new(|| Device::builder().threads(1).memory_limit(4 << 20).open("cpu").unwrap());

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

/// Writes a file in this process's own folder.
pub fn file(name: &str, contents: &[u8]) -> PathBuf {
    let path = FOLDER.path().join(name);
    fs::write(&path, contents).unwrap();
    path
}

/// If `path` loads, checks that saving the result, loading that and saving again writes the same bytes twice.
pub fn check_round_trip<T>(path: &Path, load: fn(&Path) -> Result<T>, save: fn(&Path, &T) -> Result<()>) {
    let Ok(loaded) = load(path) else { return };
    let copy = FOLDER.path().join("copy");
    let saved = |tensors: T| {
        save(&copy, &tensors).unwrap();
        fs::read(&copy).unwrap()
    };
    assert_eq!(saved(loaded), saved(load(&copy).unwrap()));
}

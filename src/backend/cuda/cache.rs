//! The on-disk cache of cubins, which processes share. Any failure here is ignored, and costs only a compilation.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::disk;

/// The cache's subfolder. Raise its number when the format of the files changes.
const FOLDER: &str = "cubins-1";
/// The size past which the oldest files are removed. It is an estimate of room for ten thousand kernels.
const MAX_BYTES: u64 = 256 << 20;
/// Pruning lists the whole folder, so a process does it at its first write and then only this often.
const WRITES_PER_PRUNING: usize = 256;

/// The cached cubin, if there is an intact one. `key` holds everything that the cubin depends on.
pub(super) fn read(key: &str) -> Option<Vec<u8>> {
    disk::read(&disk::folder(FOLDER)?.join(disk::file_name(key, "cubin")), key).ok()
}

pub(super) fn write(key: &str, cubin: &[u8]) {
    static WRITES: AtomicUsize = AtomicUsize::new(0);
    let Some(folder) = disk::folder(FOLDER) else { return };
    if WRITES.fetch_add(1, Ordering::Relaxed).is_multiple_of(WRITES_PER_PRUNING) {
        prune(&folder);
    }
    if let Err(cause) = disk::write(&folder.join(disk::file_name(key, "cubin")), key, cubin) {
        log::debug!("a kernel was not cached in {}: {cause}", folder.display());
    }
}

/// Removes the oldest files, until the rest fit in [`MAX_BYTES`].
fn prune(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries
        .filter_map(|entry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), entry.path()))
        })
        .collect();
    files.sort_unstable();
    let mut total = 0u64;
    for (_, bytes, path) in files.into_iter().rev() {
        total = total.saturating_add(bytes);
        if total > MAX_BYTES {
            drop(fs::remove_file(path));
        }
    }
}

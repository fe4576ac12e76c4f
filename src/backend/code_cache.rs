//! The on-disk caches of compiled code, which processes share. Any failure here is ignored, and costs only a
//! compilation.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::disk;

/// The size past which a cache's oldest files are removed. It is an estimate of room for ten thousand kernels.
const MAX_BYTES: u64 = 256 << 20;
/// Pruning lists the whole folder, so a process does it at its first write and then only this often.
const WRITES_PER_PRUNING: usize = 256;

/// One subfolder of the cache folder.
pub(super) struct CodeCache {
    folder: &'static str,
    extension: &'static str,
    writes: AtomicUsize,
}

impl CodeCache {
    /// `folder` ends in a number. Raise that when the format of the files changes.
    pub const fn new(folder: &'static str, extension: &'static str) -> Self {
        Self { folder, extension, writes: AtomicUsize::new(0) }
    }

    /// The cached code, if it is there and intact. `key` holds everything that the code depends on.
    pub fn read(&self, key: &str) -> Option<Vec<u8>> {
        disk::read(&disk::folder(self.folder)?.join(disk::file_name(key, self.extension)), key).ok()
    }

    pub fn write(&self, key: &str, code: &[u8]) {
        let Some(folder) = disk::folder(self.folder) else { return };
        if self.writes.fetch_add(1, Ordering::Relaxed).is_multiple_of(WRITES_PER_PRUNING) {
            prune(&folder);
        }
        if let Err(cause) = disk::write(&folder.join(disk::file_name(key, self.extension)), key, code) {
            log::debug!("a kernel was not cached in {}: {cause}", folder.display());
        }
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

//! The on-disk cache of cubins, which processes share. Any failure here is ignored, and costs only a compilation.
//!
//! A file holds its whole key, a NUL, the cubin, and a CRC-32 of all three. It is written under a temporary name and
//! then renamed, so a reader never sees a partial file.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

/// The cache's subfolder. Raise its number when the format of the files changes.
const FOLDER: &str = "cubins-1";
/// The size past which the oldest files are removed. It is an estimate of room for ten thousand kernels.
const MAX_BYTES: u64 = 256 << 20;
/// Pruning lists the whole folder, so a process does it at its first write and then only this often.
const WRITES_PER_PRUNING: usize = 256;

/// The cached cubin, if there is an intact one. `key` holds everything that the cubin depends on.
pub(super) fn read(key: &str) -> Option<Vec<u8>> {
    let file = fs::read(folder()?.join(file_name(key))).ok()?;
    let (content, checksum) = file.split_last_chunk()?;
    let cubin = content.strip_prefix(key.as_bytes())?.strip_prefix(b"\0")?;
    (crc32fast::hash(content) == u32::from_le_bytes(*checksum)).then(|| cubin.to_vec())
}

pub(super) fn write(key: &str, cubin: &[u8]) {
    static WRITES: AtomicUsize = AtomicUsize::new(0);
    let Some(folder) = folder() else { return };
    if WRITES.fetch_add(1, Ordering::Relaxed).is_multiple_of(WRITES_PER_PRUNING) {
        prune(&folder);
    }
    let mut content = [key.as_bytes(), b"\0", cubin].concat();
    content.extend(crc32fast::hash(&content).to_le_bytes());
    let store = || -> io::Result<()> {
        fs::create_dir_all(&folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(&content)?;
        file.persist(folder.join(file_name(key)))?;
        Ok(())
    };
    if let Err(cause) = store() {
        log::debug!("a kernel was not cached in {}: {cause}", folder.display());
    }
}

fn file_name(key: &str) -> String {
    let mut hasher = DefaultHasher::new();
    hasher.write(key.as_bytes());
    format!("{:016x}.cubin", hasher.finish())
}

fn folder() -> Option<PathBuf> {
    let named = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let root = named("WGTENSOR_CACHE_DIR").or_else(|| {
        let users = match cfg!(windows) {
            true => named("LOCALAPPDATA"),
            false => named("XDG_CACHE_HOME")
                .filter(|folder| folder.is_absolute())
                .or_else(|| Some(named("HOME")?.join(".cache"))),
        };
        Some(users?.join("wgtensor"))
    });
    Some(root?.join(FOLDER))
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

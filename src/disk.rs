//! The files in the user's cache folder, which processes share.
//!
//! A file holds its whole key, a NUL, its content, and a CRC-32 of all three. It is written under a temporary name and
//! then renamed, so a reader never sees a partial file.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

/// The variable that names the cache folder.
pub(crate) const VARIABLE: &str = "WGTENSOR_CACHE_DIR";

/// A subfolder of the cache folder, which may not exist yet. It is `None` for a user who has no home.
pub(crate) fn folder(subfolder: &str) -> Option<PathBuf> {
    let named = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let root = named(VARIABLE).or_else(|| {
        let users = match cfg!(windows) {
            true => named("LOCALAPPDATA"),
            false => named("XDG_CACHE_HOME")
                .filter(|folder| folder.is_absolute())
                .or_else(|| Some(named("HOME")?.join(".cache"))),
        };
        Some(users?.join("wgtensor"))
    });
    Some(root?.join(subfolder))
}

/// A file name that stands for `text`.
pub(crate) fn file_name(text: &str, extension: &str) -> String {
    let mut hasher = DefaultHasher::new();
    hasher.write(text.as_bytes());
    format!("{:016x}.{extension}", hasher.finish())
}

/// Reads the content that was written under `key`. A damaged file, or one with another key, gives `InvalidData`.
pub(crate) fn read(path: &Path, key: &str) -> io::Result<Vec<u8>> {
    let file = fs::read(path)?;
    let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
    let intact = file.split_last_chunk().filter(|(text, sum)| crc32fast::hash(text) == u32::from_le_bytes(**sum));
    let (text, _) = intact.ok_or_else(|| invalid("it is damaged".into()))?;
    let content = text.strip_prefix(key.as_bytes()).and_then(|rest| rest.strip_prefix(b"\0"));
    content.map(<[u8]>::to_vec).ok_or_else(|| {
        let its_key = text.split(|&byte| byte == 0).next().unwrap_or_default();
        invalid(format!("it was made for {}", String::from_utf8_lossy(its_key)))
    })
}

/// Writes a file, and makes its folder if need be. `key` holds everything that the content depends on.
pub(crate) fn write(path: &Path, key: &str, content: &[u8]) -> io::Result<()> {
    let mut text = [key.as_bytes(), b"\0", content].concat();
    text.extend(crc32fast::hash(&text).to_le_bytes());
    let mut file = temporary_beside(path)?;
    file.write_all(&text)?;
    file.persist(path)?;
    Ok(())
}

/// Makes an empty file in the folder of `path`, which is removed when it is dropped.
pub(crate) fn temporary_beside(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    tempfile::NamedTempFile::new_in(folder)
}

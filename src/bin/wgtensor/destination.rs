//! Guards the files that the command writes against a mistyped path.
//!
//! An output may replace an earlier file of its own kind, which is recognised by its first bytes, and nothing else.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::failure::{Failure, Result};

/// How many bytes are read to recognise a file's kind. It leaves room for white space within the longest signature.
const HEAD_BYTES: u64 = 64;

/// A kind of file that the command writes.
#[derive(Clone, Copy)]
pub struct FileKind {
    /// The option that names such a file.
    option: &'static str,
    name: &'static str,
    /// How such a file starts, in lower case and without white space.
    signature: &'static [u8],
}

impl FileKind {
    pub const HTML: Self = Self { option: "--html", name: "an HTML page", signature: b"<!doctypehtml" };
    pub const TRACE: Self = Self { option: "--trace", name: "a Chrome trace", signature: b"{\"traceevents\"" };
    pub const NPY: Self = Self { option: "--output-dir", name: "an npy file", signature: b"\x93numpy" };
}

/// A path that is safe to write.
pub struct Destination {
    pub path: PathBuf,
    kind: FileKind,
}

impl Destination {
    /// Checks `path` without writing to it. It is misuse if the path holds another kind of file, or is one of `in_use`,
    /// the other files that this run reads or writes.
    pub fn new(path: &Path, kind: FileKind, in_use: &[PathBuf]) -> Result<Self> {
        let (destination, resolved) = (Self { path: path.into(), kind }, resolve(path));
        if in_use.iter().any(|other| resolve(other) == resolved) {
            return Err(destination.refuse("which this run also uses"));
        }
        destination.expect_own_kind().map(|()| destination)
    }

    /// Checks that the file can be written, so that a long run does not fail at its end. The check leaves no file
    /// behind.
    pub fn expect_writable(&self) -> Result {
        let path = &self.path;
        let opened = match fs::metadata(path) {
            Ok(found) if found.is_file() => OpenOptions::new().append(true).open(path).map(drop),
            // Opening and closing a pipe would end its reader's input.
            Ok(_) => Ok(()),
            Err(_) if path.to_string_lossy().ends_with(std::path::is_separator) => {
                Err(io::ErrorKind::IsADirectory.into())
            }
            Err(_) => tempfile::tempfile_in(Path::new(".").join(path).parent().unwrap_or(path)).map(drop),
        };
        opened.map_err(|error| Failure::of_file("write", path, error))
    }

    /// Writes a report. The path is checked again, since a file may have been put there during a long run.
    pub fn write(&self, text: &str) -> Result {
        self.expect_own_kind()?;
        fs::write(&self.path, text).map_err(|error| Failure::of_file("write", &self.path, error))
    }

    /// Refuses a folder, or a file of another kind. An empty file, a pipe and a device such as `/dev/stdout` are
    /// accepted, since they hold no data to lose.
    fn expect_own_kind(&self) -> Result {
        if self.path.is_dir() {
            return Err(self.refuse("which is a folder"));
        }
        if !self.path.is_file() {
            return Ok(());
        }
        let mut head = Vec::new();
        let read = File::open(&self.path).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head));
        let is_empty = read.map_err(|error| Failure::of_file("read", &self.path, error))? == 0;
        head.retain(|byte| !byte.is_ascii_whitespace());
        if is_empty || head.to_ascii_lowercase().starts_with(self.kind.signature) {
            return Ok(());
        }
        Err(self.refuse(&format!("which is not {}", self.kind.name)))
    }

    fn refuse(&self, why: &str) -> Failure {
        let (option, path) = (self.kind.option, self.path.display());
        Failure::Misuse(format!("{option} would overwrite {path}, {why}; give {option} another path"))
    }
}

/// Canonicalises a path that need not exist yet, by resolving the longest prefix of it that does.
fn resolve(path: &Path) -> PathBuf {
    let path = Path::new(".").join(path);
    let through = |start: &Path| Some(fs::canonicalize(start).ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(through).unwrap_or_else(|| path.clone())
}

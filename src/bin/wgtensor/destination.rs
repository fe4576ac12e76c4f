//! The files that the command writes. One may replace an earlier file of its own kind, and nothing else.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::failure::{Failure, Result};

/// How many of a file's first bytes tell its kind.
const HEAD_BYTES: u64 = 64;

/// What the command writes.
#[derive(Clone, Copy)]
pub enum Kind {
    Page,
    Trace,
    Array,
}

impl Kind {
    fn option(self) -> &'static str {
        match self {
            Self::Page => "--html",
            Self::Trace => "--trace",
            Self::Array => "--output-dir",
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Page => "an HTML page",
            Self::Trace => "a Chrome trace",
            Self::Array => "an npy file",
        }
    }

    /// How such a file starts, in lower case and without white space.
    fn signature(self) -> &'static [u8] {
        match self {
            Self::Page => b"<!doctypehtml",
            Self::Trace => b"{\"traceevents\"",
            Self::Array => b"\x93numpy",
        }
    }
}

/// A path that is safe to write.
pub struct Destination {
    pub path: PathBuf,
    kind: Kind,
}

impl Destination {
    /// Fails as misuse if the path is one of `in_use`, the other files that the run reads or writes, or if it holds
    /// another kind of file. Nothing is written.
    pub fn new(path: &Path, kind: Kind, in_use: &[PathBuf]) -> Result<Self> {
        let (destination, resolved) = (Self { path: path.into(), kind }, resolve(path));
        if in_use.iter().any(|other| resolve(other) == resolved) {
            return Err(destination.refuse("which this run also uses"));
        }
        destination.expect_own_kind().map(|()| destination)
    }

    /// Finds out before the work whether the file can be written, and leaves its folder as it was.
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
        opened.map_err(|fault| Failure::of_file("write", path, fault))
    }

    /// Writes a report. The path is checked again, since a file may have been put there during a long run.
    pub fn write(&self, text: &str) -> Result {
        self.expect_own_kind()?;
        fs::write(&self.path, text).map_err(|fault| Failure::of_file("write", &self.path, fault))
    }

    /// An empty file passes, and so do a pipe and a device such as `/dev/stdout`, since they have nothing to lose.
    fn expect_own_kind(&self) -> Result {
        if self.path.is_dir() {
            return Err(self.refuse("which is a folder"));
        }
        if !self.path.is_file() {
            return Ok(());
        }
        let mut head = Vec::new();
        let read = File::open(&self.path).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head));
        let is_empty = read.map_err(|fault| Failure::of_file("read", &self.path, fault))? == 0;
        head.retain(|byte| !byte.is_ascii_whitespace());
        if is_empty || head.to_ascii_lowercase().starts_with(self.kind.signature()) {
            return Ok(());
        }
        Err(self.refuse(&format!("which is not {}", self.kind.name())))
    }

    fn refuse(&self, why: &str) -> Failure {
        let (option, path) = (self.kind.option(), self.path.display());
        Failure::Misuse(format!("{option} would overwrite {path}, {why}; give {option} another path"))
    }
}

/// One spelling of a path that need not exist yet, with the links in its existing part followed.
fn resolve(path: &Path) -> PathBuf {
    let path = Path::new(".").join(path);
    let through = |start: &Path| Some(fs::canonicalize(start).ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(through).unwrap_or_else(|| path.clone())
}

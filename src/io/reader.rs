//! Reads a file piece by piece, never allocating for more than it really holds.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};

use super::subject::Subject;
use crate::{Error, ErrorKind, Result};

/// What failed downloads start with, in lower case, and what to tell their owner.
const FAILED_DOWNLOADS: [(&[u8], &str); 4] = [
    (b"version https://git-lfs", "it is a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (b"<!doctype", WEB_PAGE),
    (b"<html", WEB_PAGE),
    (b"<?xml", WEB_PAGE),
];
/// The same for other files that are mistaken for tensors.
const IMPOSTORS: [(&[u8], &str); 4] = [
    (b"pk\x03\x04", "it is a zip archive; unzip an .npz file, and convert a PyTorch checkpoint to safetensors"),
    (b"gguf", "it is a GGUF file, which wgtensor does not read"),
    (b"\x93numpy", "it is an npy file; use `io::load_npy`"),
    (b"{", "it is JSON text; the index of a sharded model needs a name that ends in .json"),
];
const WEB_PAGE: &str = "it is a web page (HTML or XML), as a failed download leaves; download the raw file again";

/// What a file with these first bytes is, if it is what a failed download leaves.
pub(crate) fn failed_download(head: &[u8]) -> Option<&'static str> {
    recognise(head, &FAILED_DOWNLOADS)
}

fn recognise(head: &[u8], kinds: &[(&[u8], &'static str)]) -> Option<&'static str> {
    let head = head.trim_ascii_start().to_ascii_lowercase();
    kinds.iter().find(|(start, _)| head.starts_with(start)).map(|&(_, why)| why)
}

/// An open file of known length.
pub(super) struct Reader<'a> {
    pub subject: Subject<'a>,
    pub len: u64,
    file: File,
}

impl<'a> Reader<'a> {
    pub fn open(subject: Subject<'a>) -> Result<Self> {
        let refused = |source| subject.refused("open it", source);
        // Asked first, because opening a pipe waits for its writer.
        if !fs::metadata(subject.path).map_err(refused)?.is_file() {
            let problem = "it is a folder or a special file; name a regular file";
            return Err(subject.error(ErrorKind::Io, problem));
        }
        let file = File::open(subject.path).map_err(refused)?;
        let len = file.metadata().map_err(refused)?.len();
        Ok(Self { subject, len, file })
    }

    /// Fails unless the file holds `count` bytes at `offset`, which are `what`.
    pub fn require(&self, offset: u64, count: u64, what: impl Display) -> Result<()> {
        let end = u128::from(offset) + u128::from(count);
        if end <= u128::from(self.len) {
            return Ok(());
        }
        Err(self.subject.malformed(format_args!(
            "the file is truncated: it has {} bytes, and needs {end} to hold {what}; download or copy it again",
            self.len
        )))
    }

    /// The `count` bytes at `offset`, which are `what`.
    pub fn read(&mut self, offset: u64, count: u64, what: impl Display) -> Result<Vec<u8>> {
        self.require(offset, count, &what)?;
        let mut bytes = Vec::new();
        if !usize::try_from(count).is_ok_and(|count| bytes.try_reserve_exact(count).is_ok()) {
            let problem = format_args!("no host memory for the {count} bytes of {what}");
            return Err(self.subject.error(ErrorKind::OutOfMemory, problem));
        }
        self.file
            .seek(SeekFrom::Start(offset))
            .and_then(|_| (&self.file).take(count).read_to_end(&mut bytes))
            .map_err(|source| self.subject.refused("read it", source))?;
        if (bytes.len() as u64) < count {
            let problem = format_args!("the file was cut short while {what} was being read");
            return Err(self.subject.error(ErrorKind::Io, problem));
        }
        Ok(bytes)
    }

    /// The little-endian unsigned number of `size` bytes at `offset`, which is `what`.
    pub fn read_number(&mut self, offset: u64, size: u64, what: &str) -> Result<u64> {
        let bytes = self.read(offset, size, what)?;
        let shift_in = |number, &byte| number << 8 | u64::from(byte);
        Ok(bytes.iter().rev().fold(0, shift_in))
    }

    /// The error for a file that is not in `format` at all. It says what the file is instead, where its first bytes
    /// tell, and otherwise gives `problem`.
    pub fn not_a(&mut self, format: &str, problem: impl Display) -> Error {
        let head = match self.read(0, self.len.min(64), "its first bytes") {
            Ok(head) => head,
            Err(error) => return error,
        };
        let impostor = failed_download(&head).or_else(|| recognise(&head, &IMPOSTORS));
        let why = impostor.map_or_else(|| problem.to_string(), str::to_owned);
        self.subject.malformed(format_args!("not {format}: {why}"))
    }
}

//! What every loader asks of a file: that it is a regular one, is long enough, and is not some other kind of thing.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use crate::error::{ensure, error};
use crate::{Error, Result};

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

/// How many of a file's first bytes tell what it is.
pub(crate) const HEAD_BYTES: u64 = 64;

/// The open file, and its length.
pub(crate) fn open(path: &Path) -> Result<(File, u64)> {
    let refused = |cause| refused("open it", cause);
    // Asked first, because opening a pipe waits for its writer.
    expect_regular(&fs::metadata(path).map_err(refused)?)?;
    let file = File::open(path).map_err(refused)?;
    let len = file.metadata().map_err(refused)?.len();
    Ok((file, len))
}

pub(super) fn expect_regular(metadata: &fs::Metadata) -> Result<()> {
    ensure!(metadata.is_file(), Io, "it is a folder or a special file; name a regular file");
    Ok(())
}

/// The operating system refused to do `action`.
pub(crate) fn refused(action: &str, cause: io::Error) -> Error {
    error!(Io, "cannot {action}: {cause}").caused_by(cause)
}

/// Fails unless a file of `len` bytes holds `count` at `offset`, which are `what`.
pub(crate) fn require(len: u64, offset: u64, count: u64, what: impl Display) -> Result<()> {
    let end = u128::from(offset) + u128::from(count);
    ensure!(
        end <= u128::from(len),
        Format,
        "the file is truncated: it has {len} bytes, and needs {end} to hold {what}; download or copy it again"
    );
    Ok(())
}

/// What a file with these first bytes is, if it is what a failed download leaves.
pub(crate) fn failed_download(head: &[u8]) -> Option<&'static str> {
    recognise(head, &FAILED_DOWNLOADS)
}

/// As [`failed_download`], or if it is something else that is taken for a file of tensors.
pub(super) fn impostor(head: &[u8]) -> Option<&'static str> {
    failed_download(head).or_else(|| recognise(head, &IMPOSTORS))
}

fn recognise(head: &[u8], kinds: &[(&[u8], &'static str)]) -> Option<&'static str> {
    let head = head.trim_ascii_start().to_ascii_lowercase();
    kinds.iter().find(|(start, _)| head.starts_with(start)).map(|&(_, why)| why)
}

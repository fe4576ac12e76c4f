//! The checks that every loader makes: that a file is a regular file, and that it is long enough.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use crate::error::{ensure, error};
use crate::{Error, Result};

/// Opens a regular file, and also returns its length.
pub(crate) fn open(path: &Path) -> Result<(File, u64)> {
    let refused = |cause| refused("open it", cause);
    // The file's type is checked before it is opened, because opening a pipe blocks until it has a writer.
    expect_regular(&fs::metadata(path).map_err(refused)?)?;
    let file = File::open(path).map_err(refused)?;
    let len = file.metadata().map_err(refused)?.len();
    Ok((file, len))
}

pub(super) fn expect_regular(metadata: &fs::Metadata) -> Result<()> {
    ensure!(metadata.is_file(), Io, "it is a folder or a special file; name a regular file");
    Ok(())
}

/// The `Io` error for an `action`, such as "open it", that the operating system refused.
pub(crate) fn refused(action: &str, cause: io::Error) -> Error {
    error!(Io, "cannot {action}: {cause}").caused_by(cause)
}

/// Fails unless a file of `len` bytes has `count` bytes at `offset`. `what` names those bytes in the message.
pub(crate) fn require(len: u64, offset: u64, count: u64, what: impl Display) -> Result<()> {
    let end = u128::from(offset) + u128::from(count);
    ensure!(
        end <= u128::from(len),
        Format,
        "the file is truncated: it has {len} bytes, and needs {end} to hold {what}; download or copy it again"
    );
    Ok(())
}

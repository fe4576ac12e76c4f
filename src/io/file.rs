//! What every loader asks of a file: that it is a regular one, and is long enough.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use crate::error::{ensure, error};
use crate::{Error, Result};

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

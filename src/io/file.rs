//! The checks and the errors that the loaders and the savers of every format share.

use std::path::Path;
use std::{fs, io};

use crate::error::{ensure, error};
use crate::{Error, Result};

/// Starts an error's message with the public function `op`, and the file that the error is about.
pub(super) fn about(op: &str, path: &Path) -> impl Fn(Error) -> Error + Copy {
    move |cause| cause.within(format_args!("{op}: {}", path.display()))
}

/// Makes the `Io` error for an `action`, such as "open it", that the operating system refused.
pub(crate) fn refused(action: &str) -> impl Fn(io::Error) -> Error + Copy {
    move |cause| error!(Io, "cannot {action}: {cause}").caused_by(cause)
}

pub(super) fn expect_regular(metadata: &fs::Metadata) -> Result<()> {
    ensure!(metadata.is_file(), Io, "it is a folder or a special file; name a regular file");
    Ok(())
}

/// The size of a dense array in bytes, unless it overflows.
pub(super) fn byte_count(shape: &[usize], element_size: usize) -> Option<usize> {
    shape.iter().try_fold(element_size, |bytes, &size| bytes.checked_mul(size))
}

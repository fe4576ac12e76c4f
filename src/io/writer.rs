//! Replaces a file atomically: the bytes go to a temporary file in the same folder, which is synced and then renamed.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use super::file::{expect_regular, refused};
use crate::error::ensure;
use crate::{Result, Tensor};

/// The prefix lets a user recognise a temporary file that a killed process has left behind.
const TEMPORARY_PREFIX: &str = ".wgtensor-";

/// Replaces the file at `path` by `header` and then the elements of each tensor, which comes with the words that name
/// it in an error. On any failure the temporary file is deleted.
pub(super) fn replace<'a>(
    path: &Path,
    header: &[u8],
    tensors: impl IntoIterator<Item = (String, &'a Tensor)>,
) -> Result<()> {
    // For a symbolic link, replace the file that it points to, as an ordinary write would.
    let destination = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let replaced = fs::metadata(&destination).ok();
    // An ordinary write would not replace a special or read-only file, but a rename would, so both are refused here.
    if let Some(replaced) = &replaced {
        expect_regular(replaced)?;
        ensure!(
            !replaced.permissions().readonly(),
            Io,
            "it is read-only; make it writable, or save under another name"
        );
    }
    let temporary = temporary_beside(&destination, replaced).map_err(refused("create a file in its folder"))?;
    let (mut writer, unwritten) = (BufWriter::new(temporary), refused("write it"));
    writer.write_all(header).map_err(unwritten)?;
    for (what, tensor) in tensors {
        writer.write_all(&tensor.to_bytes().map_err(|cause| cause.within(what))?).map_err(unwritten)?;
    }
    let temporary = writer.into_inner().map_err(|failure| unwritten(failure.into_error()))?;
    temporary.as_file().sync_all().map_err(unwritten)?;
    temporary.persist(&destination).map(drop).map_err(|failure| refused("replace it")(failure.error))
}

/// Creates the temporary file, with the permissions of the file that it will replace, or else those of any new file.
fn temporary_beside(path: &Path, replaced: Option<fs::Metadata>) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut builder = tempfile::Builder::new();
    builder.prefix(TEMPORARY_PREFIX);
    let Some(replaced) = replaced else {
        return builder.make_in(folder, |path| File::create_new(path));
    };
    let private = builder.tempfile_in(folder)?;
    // Some file systems have no permissions and refuse to set them, which should not fail the save.
    if let Err(error) = private.as_file().set_permissions(replaced.permissions()) {
        log::warn!("cannot keep the permissions of {}: {error}", path.display());
    }
    Ok(private)
}

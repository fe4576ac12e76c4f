//! Replaces a file atomically: the bytes go to a temporary file in the same folder, which is synced and then renamed.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::file;
use super::subject::Subject;
use crate::{ErrorKind, Result};

/// The prefix lets a user recognise a temporary file that a killed process has left behind.
const TEMPORARY_PREFIX: &str = ".wgtensor-";

/// A file that is being written. Dropping it before [`Writer::commit`] deletes the temporary file.
pub(super) struct Writer<'a> {
    subject: Subject<'a>,
    destination: PathBuf,
    temporary: BufWriter<NamedTempFile>,
}

impl<'a> Writer<'a> {
    pub fn create(subject: Subject<'a>) -> Result<Self> {
        // For a symbolic link, replace the file that it points to, as an ordinary write would.
        let destination = fs::canonicalize(subject.path).unwrap_or_else(|_| subject.path.into());
        let replaced = fs::metadata(&destination).ok();
        // An ordinary write would not replace a special or read-only file, but a rename would, so both are refused
        // here.
        if let Some(replaced) = &replaced {
            file::expect_regular(replaced).map_err(|cause| cause.within(subject))?;
            if replaced.permissions().readonly() {
                let problem = "it is read-only; make it writable, or save under another name";
                return Err(subject.error(ErrorKind::Io, problem));
            }
        }
        let temporary = temporary_beside(&destination, replaced)
            .map_err(|source| subject.refused("create a file in its folder", source))?;
        Ok(Self { subject, destination, temporary: BufWriter::new(temporary) })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.temporary.write_all(bytes).map_err(|source| self.subject.refused("write it", source))
    }

    /// Syncs the temporary file, and renames it over the destination.
    pub fn commit(self) -> Result<()> {
        let unwritten = |source| self.subject.refused("write it", source);
        let temporary = self.temporary.into_inner().map_err(|error| unwritten(error.into_error()))?;
        temporary.as_file().sync_all().map_err(unwritten)?;
        temporary
            .persist(&self.destination)
            .map(drop)
            .map_err(|failure| self.subject.refused("replace it", failure.error))
    }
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

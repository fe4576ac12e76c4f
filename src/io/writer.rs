//! Replaces a file whole or not at all: the bytes go to a temporary file beside it, which is synced and then renamed.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::file;
use super::subject::Subject;
use crate::{ErrorKind, Result};

/// It tells whose a file is that a killed process has left.
const TEMPORARY_PREFIX: &str = ".wgtensor-";

/// A file in the making. Dropping it before [`Writer::commit`] leaves no trace.
pub(super) struct Writer<'a> {
    subject: Subject<'a>,
    destination: PathBuf,
    temporary: BufWriter<NamedTempFile>,
}

impl<'a> Writer<'a> {
    pub fn create(subject: Subject<'a>) -> Result<Self> {
        // A link is written through, as by any other program.
        let destination = fs::canonicalize(subject.path).unwrap_or_else(|_| subject.path.into());
        let replaced = fs::metadata(&destination).ok();
        // A rename would get past both of these, where a plain write does not.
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

    /// Puts the finished file in its place.
    pub fn commit(self) -> Result<()> {
        let unwritten = |source| self.subject.refused("write it", source);
        let temporary = self.temporary.into_inner();
        let temporary = temporary.map_err(|error| unwritten(error.into_error()))?;
        temporary.as_file().sync_all().map_err(unwritten)?;
        match temporary.persist(&self.destination) {
            Ok(_) => Ok(()),
            Err(failure) => Err(self.subject.refused("replace it", failure.error)),
        }
    }
}

/// An empty file with the permissions of the one it will replace, or else those of any new file.
fn temporary_beside(path: &Path, replaced: Option<fs::Metadata>) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut builder = tempfile::Builder::new();
    builder.prefix(TEMPORARY_PREFIX);
    let Some(replaced) = replaced else {
        return builder.make_in(folder, |path| File::create_new(path));
    };
    let private = builder.tempfile_in(folder)?;
    // Some file systems keep no permissions and refuse to set them, which is no reason to lose a save.
    if let Err(error) = private.as_file().set_permissions(replaced.permissions()) {
        log::warn!("cannot keep the permissions of {}: {error}", path.display());
    }
    Ok(private)
}

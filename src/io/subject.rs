//! Builds this module's errors, each of which starts with the public function and the path that it was given.

use std::fmt::{self, Display};
use std::path::Path;

use super::file;
use crate::{Error, ErrorKind};

/// The public function and the file that an error is about.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    pub op: &'static str,
    pub path: &'a Path,
}

impl Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.op, self.path.display())
    }
}

impl Subject<'_> {
    pub fn error(self, kind: ErrorKind, problem: impl Display) -> Error {
        Error::new(kind, format!("{self}: {problem}"))
    }

    /// The error for contents that break the rules of the file's format.
    pub fn malformed(self, problem: impl Display) -> Error {
        self.error(ErrorKind::Format, problem)
    }

    /// The error for an `action` that the operating system refused.
    pub fn refused(self, action: &str, source: std::io::Error) -> Error {
        file::refused(action, source).within(self)
    }

    /// The error for a failure to move `what` to or from a device. It keeps the kind of `source`.
    pub fn failed_on(self, what: impl Display, source: Error) -> Error {
        self.error(source.kind(), format_args!("{what}: {source}")).caused_by(source)
    }
}

/// The size of a dense array in bytes, unless it overflows.
pub(super) fn byte_count(shape: &[usize], element_size: usize) -> Option<usize> {
    shape.iter().try_fold(element_size, |bytes, &size| bytes.checked_mul(size))
}

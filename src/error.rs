//! The crate's one error type.

use std::sync::Arc;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong, for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes or axes do not fit the op.
    Shape,
    /// The op does not take this dtype, dtypes differ, or a number does not fit one.
    DType,
    /// An index is out of range.
    Index,
    /// An option or argument has a value that makes no sense.
    InvalidArgument,
    /// The tensors of one op are on different devices.
    DeviceMismatch,
    /// The device that was asked for is absent or does not work.
    DeviceUnavailable,
    /// The driver has lost the device. Its tensors are gone; open it again.
    DeviceLost,
    /// The device, the host or `memory_limit` has no room.
    OutOfMemory,
    /// The request is valid, but this library or device cannot serve it.
    Unsupported,
    /// A shader does not compile, or checked mode found a fault in it.
    Kernel,
    /// A file is not what its format says it must be.
    Format,
    /// A file could not be read or written.
    Io,
    /// The caller cancelled the work.
    Cancelled,
    /// Two tensors that should agree do not.
    Mismatch,
    /// A wait for a [`Lease`](crate::Lease) cannot end, because the holders of the copies wait for the waiter.
    Deadlock,
}

/// A failure. Its text names the op, the values at fault and the way out.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// The length in bytes of the advice that [`Self::with_fix`] appended to `message`, or 0.
    fix_len: u16,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), fix_len: 0, source: None }
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        self.kind == ErrorKind::OutOfMemory
    }

    /// Appends advice to the message, and records its length so that [`Self::problem_and_fix`] can separate it again.
    pub(crate) fn with_fix(mut self, fix: &str) -> Self {
        self.message = format!("{}; {fix}", self.message);
        self.fix_len = fix.len().try_into().unwrap_or(0);
        self
    }

    pub(crate) fn problem_and_fix(&self) -> (&str, Option<&str>) {
        let parts = self.message.split_at_checked(self.message.len().saturating_sub(self.fix_len.into()));
        match parts.and_then(|(problem, fix)| Some((problem.strip_suffix("; ")?, fix))) {
            Some((problem, fix)) if !fix.is_empty() => (problem, Some(fix)),
            _ => (&self.message, None),
        }
    }

    pub(crate) fn caused_by(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.source = Some(Arc::new(source));
        self
    }

    /// The same error, with `place` in front of its message.
    #[cold]
    pub(crate) fn within(self, place: impl std::fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    /// The cause itself, so that it can be downcast. A derived `source` would give the `Arc` around it.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

/// One readable line, since this is what a `main` that returns the error prints.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

/// An [`Error`] of the named kind, with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] of the named kind unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($kind, $($message)+));
        }
    }};
}

pub(crate) use {ensure, error};

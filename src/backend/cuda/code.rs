//! The driver's result codes (`CUresult`), and what each means for us and for the user.
//!
//! The messages are our own, since the toolkit's link stub cannot even name its errors.

use std::fmt;
use std::path::Path;

use super::stub;
use crate::error::error;
use crate::{Error, Result};

/// A `CUresult`, kept as a number so that it can hold the codes of a newer driver.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(super) struct Code(u32);

impl Code {
    pub const SUCCESS: Self = Self(0);
    pub const INVALID_VALUE: Self = Self(1);
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const NO_DEVICE: Self = Self(100);
    pub const NOT_READY: Self = Self(600);
    pub const CAPTURE_INVALIDATED: Self = Self(901);

    pub fn ok(self) -> Result<(), Self> {
        if self == Self::SUCCESS { Ok(()) } else { Err(self) }
    }

    /// Whether the driver rejected one kernel or launch, and the context still works.
    pub fn is_refusal(self) -> bool {
        matches!(self.0, 1 | 200 | 209 | 218 | 221 | 222 | 300 | 500 | 701)
    }

    /// Whether the context is gone, or a kernel has crashed in it. Any call may return such a code.
    pub fn is_fatal(self) -> bool {
        matches!(self.0, 3 | 4 | 201 | 214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 999)
    }

    /// Whether the call is only forbidden while the app, which shares the context, captures a CUDA graph.
    pub fn is_capture(self) -> bool {
        matches!(self.0, 900..=908)
    }

    /// Turns a failure into the error of [`Self::explain_start`].
    pub fn check_start(self, file: &Path) -> Result<()> {
        if self == Self::SUCCESS { Ok(()) } else { Err(self.explain_start(file)) }
    }

    /// Why the driver in `file` or one of its GPUs did not start, and what to do about it.
    pub fn explain_start(self, file: &Path) -> Error {
        let fix = match self.0 {
            34 => return stub::explain(file),
            2 => "free some of the GPU's memory, or raise the process's limit on virtual memory",
            46 => "another process may hold it in exclusive mode; see `nvidia-smi`",
            100 => "see whether `nvidia-smi` lists one, and start a container with `--gpus all`",
            101 => "see that CUDA_VISIBLE_DEVICES names each GPU once",
            802 => "start NVIDIA's fabric manager",
            803 => "reboot if the driver was just updated, or reinstall it",
            804 => "take the `compat` folder out of LD_LIBRARY_PATH, or update the driver",
            _ => "see whether `nvidia-smi` works, and reboot or reinstall the driver if not",
        };
        error!(DeviceUnavailable, "{} says: {self}", file.display()).with_fix(fix)
    }

    fn meaning(self) -> &'static str {
        match self.0 {
            1 => "an argument is out of range",
            2 => "memory has run out",
            3 => "the driver could not start",
            4 => "the driver is shutting down",
            46 => "the GPU is busy or barred",
            100 => "there is no NVIDIA GPU",
            101 => "there is no such GPU",
            200 | 300 => "the compiled kernel is not valid",
            201 | 709 => "the GPU's context is gone",
            209 => "the kernel was compiled for another GPU",
            214 => "the GPU's memory has an error that ECC cannot correct",
            218 | 221 | 222 => "the kernel is too new for the driver",
            304 => "a call to the operating system failed",
            500 => "the kernel was not found in its module",
            700 => "a kernel used an illegal address",
            701 => "the kernel needs more registers or threads than the GPU has",
            702 => "a kernel ran so long that the watchdog ended it",
            710 | 714..=719 => "a kernel crashed",
            800 => "the operation is not permitted",
            801 => "the operation is not supported here",
            802 => "the system is not ready",
            803 => "the driver's library and its kernel module are of different versions",
            804 => "this GPU cannot use a forward-compatibility driver",
            900..=908 => "the capture of a CUDA graph forbids it",
            999 => "the driver failed, and does not know why",
            _ => "an unknown failure",
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (CUDA error {})", self.meaning(), self.0)
    }
}

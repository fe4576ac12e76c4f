//! Handles that run their ops under a tuning row of their own, by which [`Device::tune`] tries a candidate.
//!
//! Such a handle shares the device's memory and compiled kernels, and changes nothing for any other handle.

use std::sync::Arc;

use super::dry_run::Notes;
use super::{Buffer, Device};
use crate::Result;
use crate::op::Limits;
use crate::op::tuning::Tuning;

/// What a handle with a forced row is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// Makes a [dry run](super::dry_run), which launches nothing.
    Compile,
    /// Fills each new buffer with NaN. A kernel that writes too little would otherwise find an earlier candidate's
    /// right result in a recycled buffer.
    Check,
    Time,
    /// Runs only shaders, and no tuned path.
    Reference,
}

pub(super) struct Forced {
    pub limits: Limits,
    purpose: Purpose,
    pub notes: Notes,
}

impl Device {
    /// Another handle on this device, which runs ops under `tuning`.
    pub(crate) fn forcing(&self, tuning: Tuning, purpose: Purpose) -> Self {
        let forced = Forced { limits: Limits { tuning, ..*self.limits() }, purpose, notes: Notes::default() };
        Self { forced: Some(Arc::new(forced)), ..self.clone() }
    }

    #[inline]
    pub(super) fn is_for(&self, purpose: Purpose) -> bool {
        self.forced.as_ref().is_some_and(|forced| forced.purpose == purpose)
    }

    /// Sets every bit of a buffer, which makes each element a NaN in any float dtype.
    #[cold]
    pub(super) fn poison(&self, buffer: &Buffer) -> Result<()> {
        self.core.backend.write(&buffer.memory, &vec![0xff; buffer.bytes.max(1) as usize])
    }
}

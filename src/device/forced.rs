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
    Run,
}

pub(super) struct Forced {
    pub limits: Limits,
    purpose: Purpose,
    /// Whether it runs only shaders, and no tuned path.
    is_untuned: bool,
    pub notes: Notes,
}

impl Device {
    /// Another handle on this device, which runs ops under `tuning`.
    pub(crate) fn forcing(&self, tuning: Tuning, purpose: Purpose) -> Self {
        self.with_forced(tuning, purpose, self.is_untuned())
    }

    /// Another handle on this device, which runs only the plain shaders. Handles that are made from it take no tuned
    /// path either.
    pub(crate) fn plain(&self) -> Self {
        self.with_forced(Tuning::PLAIN, Purpose::Run, true)
    }

    fn with_forced(&self, tuning: Tuning, purpose: Purpose, is_untuned: bool) -> Self {
        let limits = Limits { tuning, ..*self.limits() };
        Self { forced: Some(Arc::new(Forced { limits, purpose, is_untuned, notes: Notes::default() })), ..self.clone() }
    }

    /// Whether ops skip the backend's tuned paths.
    #[inline]
    pub(super) fn is_untuned(&self) -> bool {
        !self.core.settings.tuned || self.forced.as_ref().is_some_and(|forced| forced.is_untuned)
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

//! Handles that run their ops under a tuning row of their own, by which [`Device::tune`] tries a candidate.
//!
//! Such a handle shares the device's memory and compiled kernels, and changes nothing for any other handle.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

use super::{Buffer, Device};
use crate::Result;
use crate::op::tuning::{CudaTuning, Tuning};
use crate::op::{Limits, Op, Plan};
use crate::sync::lock;

/// What a handle with a forced row is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// Compiles an op's shaders and records its [`Footprint`], but does not launch them, so the result is garbage.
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
    footprint: Mutex<Footprint>,
}

/// Identifies what some ops launched. Candidates with equal footprints do exactly the same work.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Footprint {
    /// A hash of each shader's variant, parameters and number of workgroups.
    shaders: u64,
    /// The cells that a tuned path may have read, if one ran.
    tuned_path: Option<CudaTuning>,
}

impl Device {
    /// Another handle on this device, which runs ops under `tuning`.
    pub(crate) fn forcing(&self, tuning: Tuning, purpose: Purpose) -> Self {
        let forced = Forced { limits: Limits { tuning, ..*self.limits() }, purpose, footprint: Mutex::default() };
        Self { forced: Some(Arc::new(forced)), ..self.clone() }
    }

    /// The footprint of the ops so far, on a handle for [`Purpose::Compile`].
    pub(crate) fn footprint(&self) -> Footprint {
        self.forced.as_ref().map(|forced| *lock(&forced.footprint)).unwrap_or_default()
    }

    #[inline]
    pub(super) fn is_for(&self, purpose: Purpose) -> bool {
        self.forced.as_ref().is_some_and(|forced| forced.purpose == purpose)
    }

    #[inline]
    pub(super) fn note_tuned_path(&self) {
        if let Some(forced) = &self.forced {
            lock(&forced.footprint).tuned_path = forced.limits.tuning.cuda;
        }
    }

    /// What a handle for [`Purpose::Compile`] does in place of running a plan.
    pub(super) fn compile_only(&self, op: &Op, plan: &Plan) -> Result<()> {
        let Some(forced) = &self.forced else { return Ok(()) };
        for launch in &plan.launches {
            self.program(op.name, &launch.variant)?;
            let (mut footprint, mut hasher) = (lock(&forced.footprint), DefaultHasher::new());
            let groups: u64 = launch.dispatches(u64::MAX).map(|slice| u64::from(slice.grid[0] * slice.grid[1])).sum();
            (footprint.shaders, &launch.variant, &launch.params[..], groups).hash(&mut hasher);
            footprint.shaders = hasher.finish();
        }
        Ok(())
    }

    /// Sets every bit of a buffer, which makes each element a NaN in any float dtype.
    #[cold]
    pub(super) fn poison(&self, buffer: &Buffer) -> Result<()> {
        self.core.backend.write(&buffer.memory, &vec![0xff; buffer.bytes.max(1) as usize])
    }
}

//! Reports indices that are out of range.
//!
//! A shader cannot return an error, so a launch that takes indices gets two status words of its own, in which it
//! records a bad one. Its outputs, and all that is computed from them, carry that [`Status`] as a pending check, which
//! a read resolves. So a bad index fails only the reads that depend on it.

use std::sync::{Arc, OnceLock};

use super::{Api, Buffer, Device};
use crate::backend::Readback;
use crate::error::error;
use crate::op::Op;
use crate::{Error, Result};

/// Two words: the magnitudes of the worst positive and the worst negative index, or zeros if all were in range.
const STATUS_BYTES: usize = 8;
/// When a buffer has more pending checks than this, they are resolved, so that a loop that never reads uses bounded
/// memory.
const MAX_PENDING: usize = 64;

pub(super) struct Status {
    buffer: Buffer,
    op: &'static str,
    /// The size of the axis that is indexed.
    size: usize,
    outcome: OnceLock<Result<()>>,
}

/// When a launch's status is read.
#[derive(PartialEq)]
enum Due {
    /// The indices are known to be in range.
    Never,
    /// During the call, because the device is the CPU, or because the host saw a bad index that the view may not
    /// include.
    Now,
    /// When a result is read.
    AtRead,
}

impl Status {
    fn passed(&self) -> bool {
        matches!(self.outcome.get(), Some(Ok(())))
    }

    /// Waits for a read of the status words, and records and returns the outcome of the check.
    pub fn resolve(&self, readback: Box<dyn Readback>) -> Result<()> {
        let mut words = [0_u32; 2];
        readback.finish(bytemuck::bytes_of_mut(&mut words))?;
        let decode = || match words {
            [0, 0] => Ok(()),
            [u32::MAX, _] | [0, u32::MAX] => {
                Err(out_of_range(self.op, "an index of magnitude 4294967295 or more", self.size))
            }
            [0, magnitude] => Err(out_of_range(self.op, &format!("the index -{magnitude}"), self.size)),
            [index, _] => Err(out_of_range(self.op, &format!("the index {index}"), self.size)),
        };
        self.outcome.get_or_init(decode).clone()
    }
}

fn out_of_range(op: &str, index: &str, size: usize) -> Error {
    error!(Index, "{op}: {index} is out of range for an axis of size {size}; use -{size} to {}", size.saturating_sub(1))
}

impl Device {
    /// Calls `run` with the op's status words, if it takes indices. Also returns the check, if it is left for a later
    /// read.
    pub(super) fn with_status<T>(
        &self,
        op: &Op,
        inputs: &[&Buffer],
        run: impl FnOnce(Option<&Buffer>) -> Result<T>,
    ) -> Result<(T, Option<Arc<Status>>)> {
        let Some(size) = op.indexed_size().filter(|_| self.dry_run().is_none()) else {
            return Ok((run(None)?, None));
        };
        let (status, due) = self.new_status(op, size, inputs)?;
        let outcome = run(Some(&status.buffer))?;
        if due == Due::Now {
            self.check_status(&status)?;
        }
        Ok((outcome, (due == Due::AtRead).then(|| Arc::new(status))))
    }

    /// Allocates the status of an op that takes indices. It fails at once if the op reads all of an uploaded buffer, in
    /// which the host has seen a bad index.
    fn new_status(&self, op: &Op, size: usize, inputs: &[&Buffer]) -> Result<(Status, Due)> {
        let (spec, buffer) = (&op.inputs[Op::INDICES], inputs[Op::INDICES]);
        let valid = -(size as i64)..size as i64;
        let bad = buffer
            .host_range
            .as_ref()
            .map(|range| [*range.end(), *range.start()].into_iter().find(|index| !valid.contains(index)));
        let distinct: usize = spec.layout.axes().map(|(size, stride)| if stride == 0 { 1 } else { size }).product();
        let due = match bad {
            Some(None) => Due::Never,
            Some(Some(index)) if (distinct * spec.dtype.size()) as u64 == buffer.bytes => {
                return Err(out_of_range(op.name, &format!("the index {index}"), size));
            }
            None if self.info().api != Api::Cpu => Due::AtRead,
            _ => Due::Now,
        };
        let buffer = self.alloc(op.name, STATUS_BYTES as u64)?;
        if due != Due::Never {
            self.with_room(op.name, || self.core.backend.write(&buffer.memory, &[0; STATUS_BYTES]))?;
        }
        Ok((Status { buffer, op: op.name, size, outcome: OnceLock::new() }, due))
    }

    /// Starts to read a status, unless its outcome is already known.
    pub(super) fn read_status(&self, status: &Status) -> Result<Option<Box<dyn Readback>>> {
        let read = || self.core.backend.read(&status.buffer.memory, 0..STATUS_BYTES as u64);
        match status.outcome.get() {
            Some(outcome) => outcome.clone().map(|()| None),
            None => self.with_room(status.op, read).map(Some),
        }
    }

    pub(super) fn check_status(&self, status: &Status) -> Result<()> {
        self.read_status(status)?.map_or(Ok(()), |readback| status.resolve(readback))
    }

    /// Resolves a buffer's pending checks if there are too many. A failed one is kept, for the next read to report.
    pub(super) fn limit_checks(&self, buffer: &mut Buffer) -> Result<()> {
        if buffer.checks.len() <= MAX_PENDING {
            return Ok(());
        }
        for status in &buffer.checks {
            match self.check_status(status) {
                Ok(()) => {}
                Err(_) if status.outcome.get().is_some() => {
                    buffer.checks = vec![status.clone()];
                    return Ok(());
                }
                // The op has already run, so it must not report this error. The checks stay pending.
                Err(error) if error.is_out_of_memory() => return Ok(()),
                Err(error) => return Err(error),
            }
        }
        buffer.checks.clear();
        Ok(())
    }
}

impl Buffer {
    /// Adds pending checks that each read of this buffer must pass, and drops those that have passed.
    pub(super) fn inherit<'a>(&mut self, checks: impl Iterator<Item = &'a Arc<Status>>) {
        self.checks.retain(|status| !status.passed());
        for status in checks {
            if !status.passed() && !self.checks.iter().any(|held| Arc::ptr_eq(held, status)) {
                self.checks.push(status.clone());
            }
        }
    }
}

//! Index errors. A launch that may meet a bad index gets its own status words, which its results inherit and reads check.

use std::sync::{Arc, OnceLock};

use super::{Api, Buffer, Device};
use crate::backend::Readback;
use crate::error::error;
use crate::op::{Indices, Op};
use crate::{Error, Result};

/// The magnitudes of the worst positive and the worst negative index, or zeros.
const STATUS_BYTES: usize = 8;
/// Past this many unread checks on one buffer they are read, so that a loop that never reads keeps memory flat.
const MAX_PENDING: usize = 64;

pub(super) struct Status {
    buffer: Buffer,
    op: &'static str,
    size: usize,
    verdict: OnceLock<Result<()>>,
}

/// When a launch's status is read.
#[derive(PartialEq)]
enum Due {
    /// The indices are known to be in range.
    Never,
    /// At the call: the device has finished by then, or the indices came from the host.
    Now,
    AtRead,
}

impl Status {
    fn passed(&self) -> bool {
        matches!(self.verdict.get(), Some(Ok(())))
    }

    /// Takes the status words from a read of them.
    pub fn judge(&self, readback: Box<dyn Readback>) -> Result<()> {
        let mut words = [0_u32; 2];
        readback.finish(bytemuck::bytes_of_mut(&mut words))?;
        let judge = || match words {
            [0, 0] => Ok(()),
            [u32::MAX, _] | [0, u32::MAX] => {
                Err(out_of_range(self.op, "an index of magnitude 4294967295 or more", self.size))
            }
            [0, magnitude] => Err(out_of_range(self.op, &format!("the index -{magnitude}"), self.size)),
            [index, _] => Err(out_of_range(self.op, &format!("the index {index}"), self.size)),
        };
        self.verdict.get_or_init(judge).clone()
    }
}

fn out_of_range(op: &str, index: &str, size: usize) -> Error {
    error!(Index, "{op}: {index} is out of range for an axis of size {size}; use -{size} to {}", size.saturating_sub(1))
}

impl Device {
    /// Calls `run` with the status words that the op needs, if any. Also gives the check that is left for a read to make.
    pub(super) fn with_status<T>(
        &self,
        op: &Op,
        inputs: &[&Buffer],
        run: impl FnOnce(Option<&Buffer>) -> Result<T>,
    ) -> Result<(T, Option<Arc<Status>>)> {
        let Some(indices) = op.indices() else {
            return Ok((run(None)?, None));
        };
        let (status, due) = self.new_status(op, indices, inputs)?;
        let outcome = run(Some(&status.buffer))?;
        if due == Due::Now {
            self.check_status(&status)?;
        }
        Ok((outcome, (due == Due::AtRead).then(|| Arc::new(status))))
    }

    /// The status for an op that takes indices. It fails at once for bad ones that the host has seen.
    fn new_status(&self, op: &Op, Indices { input, size }: Indices, inputs: &[&Buffer]) -> Result<(Status, Due)> {
        let (spec, buffer) = (&op.inputs[input], inputs[input]);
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
        Ok((Status { buffer, op: op.name, size, verdict: OnceLock::new() }, due))
    }

    /// Starts to read a status, unless it has passed.
    pub(super) fn read_status(&self, status: &Status) -> Result<Option<Box<dyn Readback>>> {
        let read = || self.core.backend.read(&status.buffer.memory, 0..STATUS_BYTES as u64);
        match status.verdict.get() {
            Some(verdict) => verdict.clone().map(|()| None),
            None => self.with_room(status.op, read).map(Some),
        }
    }

    pub(super) fn check_status(&self, status: &Status) -> Result<()> {
        self.read_status(status)?.map_or(Ok(()), |readback| status.judge(readback))
    }

    /// Keeps a buffer's checks few, by waiting for them when there are many.
    pub(super) fn limit_checks(&self, buffer: &mut Buffer) -> Result<()> {
        if buffer.checks.len() <= MAX_PENDING {
            return Ok(());
        }
        for status in &buffer.checks {
            match self.check_status(status) {
                Ok(()) => {}
                Err(_) if status.verdict.get().is_some() => {
                    buffer.checks = vec![status.clone()];
                    return Ok(());
                }
                // The op has run, so it must not seem to have failed. The checks stay pending.
                Err(error) if error.is_out_of_memory() => return Ok(()),
                Err(error) => return Err(error),
            }
        }
        buffer.checks.clear();
        Ok(())
    }
}

impl Buffer {
    /// Makes reads of this buffer depend on these checks too.
    pub(super) fn inherit<'a>(&mut self, checks: impl Iterator<Item = &'a Arc<Status>>) {
        self.checks.retain(|status| !status.passed());
        for status in checks {
            if !status.passed() && !self.checks.iter().any(|held| Arc::ptr_eq(held, status)) {
                self.checks.push(status.clone());
            }
        }
    }
}

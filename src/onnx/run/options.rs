//! The options of one run.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Result;
use crate::error::ensure;

/// Options for [`Model::run_with`](crate::onnx::Model::run_with).
#[derive(Default)]
#[must_use]
#[non_exhaustive]
pub struct Run<'a> {
    cancel: Option<&'a AtomicBool>,
    progress: Option<Box<dyn FnMut(usize, usize) + 'a>>,
}

impl<'a> Run<'a> {
    /// Once `flag` is true, the run ends before its next node, with a `Cancelled` error. The model stays usable.
    pub fn cancel(self, flag: &'a AtomicBool) -> Self {
        Self { cancel: Some(flag), ..self }
    }

    /// Calls `report(done, total)` on the running thread after each node has been launched.
    ///
    /// Both count the nodes of the main graph, so within an `If` or a `Loop` the same `done` is reported again.
    pub fn progress(self, report: impl FnMut(usize, usize) + 'a) -> Self {
        Self { progress: Some(Box::new(report)), ..self }
    }

    pub(super) fn check_cancelled(&self) -> Result<()> {
        ensure!(!self.cancel.is_some_and(|flag| flag.load(Ordering::Relaxed)), Cancelled, "the run was cancelled");
        Ok(())
    }

    pub(super) fn report(&mut self, (done, total): (usize, usize)) {
        if let Some(report) = &mut self.progress {
            report(done, total);
        }
    }
}

impl fmt::Debug for Run<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("cancel", &self.cancel).field("progress", &self.progress.is_some()).finish()
    }
}

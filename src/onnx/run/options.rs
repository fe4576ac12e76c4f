//! The options of one run.

use std::fmt;
use std::sync::atomic::AtomicBool;

use crate::onnx::ops::Cancel;

/// Options for [`Model::run_with`](crate::onnx::Model::run_with).
#[derive(Default)]
#[must_use]
#[non_exhaustive]
pub struct Run<'a> {
    pub(super) cancel: Cancel<'a>,
    progress: Option<Box<dyn FnMut(usize, usize) + 'a>>,
}

impl<'a> Run<'a> {
    /// Once `flag` is true, the run ends with a `Cancelled` error, before its next node or recurrent step. The model
    /// stays usable.
    pub fn cancel(self, flag: &'a AtomicBool) -> Self {
        Self { cancel: Cancel(Some(flag)), ..self }
    }

    /// Calls `report(done, total)` on the running thread after each node has been launched.
    ///
    /// Both count the nodes of the main graph, so within an `If` or a `Loop` the same `done` is reported again.
    pub fn progress(self, report: impl FnMut(usize, usize) + 'a) -> Self {
        Self { progress: Some(Box::new(report)), ..self }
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

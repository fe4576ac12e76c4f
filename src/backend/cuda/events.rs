//! The device's clock: a pair of events around each launch, while a trace is taken.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::Cuda;
use super::fence::Fence;
use crate::Result;
use crate::backend::clock::{Clock, Lap};
use crate::sync::lock;

/// The thread that made a launch, and the events that were recorded before and after it.
pub(super) type LaunchEvents = (ThreadId, [Arc<Fence>; 2]);

impl Cuda {
    /// Calls `launch`, which queues work on the stream, and times that work if a trace is being taken.
    pub(super) fn timed<T>(&self, launch: impl FnOnce() -> Result<T>) -> Result<T> {
        // The lock is held throughout, so that no other thread's launch comes between the events.
        let mut laps = lock(&self.laps);
        let Some(marks) = &mut *laps else {
            drop(laps);
            return launch();
        };
        let (start, end) = (Fence::timed(self.context)?, Fence::timed(self.context)?);
        let start = self.stream.record(start)?;
        let outcome = launch()?;
        match self.stream.record(end) {
            Ok(end) => marks.push((thread::current().id(), [start, end])),
            // The device retries a launch that reports `OutOfMemory`. This one is already queued, so it goes untimed.
            Err(fault) if fault.is_out_of_memory() => {}
            Err(fault) => return Err(fault),
        }
        Ok(outcome)
    }
}

impl Clock for Cuda {
    fn start(&self) -> Result<()> {
        *lock(&self.laps) = Some(Vec::new());
        Ok(())
    }

    fn stop(&self) {
        *lock(&self.laps) = None;
    }

    fn laps(&self) -> usize {
        lock(&self.laps).as_ref().map_or(0, Vec::len)
    }

    fn read(&self) -> Result<Vec<Lap>> {
        let marks = lock(&self.laps).clone().unwrap_or_default();
        let (Some((_, [origin, _])), Some((_, [_, last]))) = (marks.first(), marks.last()) else {
            return Ok(Vec::new());
        };
        last.wait()?;
        // The driver gives times as f32. A duration is therefore measured directly, since the difference of two large
        // offsets would lose precision.
        let lap = |(thread, [start, end]): &LaunchEvents| {
            let began = start.since(origin)?;
            Ok(Lap { thread: *thread, span: began..began + end.since(start)? })
        };
        marks.iter().map(lap).collect()
    }
}

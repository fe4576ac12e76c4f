//! Timing launches by the device's own clock.

use std::ops::Range;
use std::thread::ThreadId;
use std::time::Duration;

use crate::Result;

/// Between `start` and `stop`, it records a [`Lap`] for each launch, without making the host wait.
pub(crate) trait Clock {
    fn start(&self) -> Result<()>;

    /// Forgets the laps.
    fn stop(&self);

    /// The number of laps so far.
    fn laps(&self) -> usize;

    /// Waits for the laps so far, and gives them in the order of their launches.
    fn read(&self) -> Result<Vec<Lap>>;
}

/// When the device ran one launch.
#[cfg_attr(not(any(feature = "wgpu", feature = "cuda")), allow(dead_code))]
pub(crate) struct Lap {
    /// The thread that launched it.
    pub thread: ThreadId,
    /// From an origin that is the same for all laps.
    pub span: Range<Duration>,
}

//! The interface through which a trace times launches by the device's own clock.

use std::ops::Range;
use std::thread::ThreadId;
use std::time::Duration;

use crate::Result;

/// Between `start` and `stop`, a clock records a [`Lap`] for each launch, without making the host wait.
pub(crate) trait Clock {
    fn start(&self) -> Result<()>;

    /// Stops recording, and discards the laps.
    fn stop(&self);

    /// The number of laps so far.
    fn laps(&self) -> usize;

    /// Waits for the launches recorded so far, and returns their laps in launch order.
    fn read(&self) -> Result<Vec<Lap>>;
}

/// The time during which the device ran one launch.
#[cfg_attr(not(any(feature = "wgpu", feature = "cuda")), allow(dead_code))]
pub(crate) struct Lap {
    /// The host thread that made the launch.
    pub thread: ThreadId,
    /// The start and end, measured from an arbitrary origin that all laps share.
    pub span: Range<Duration>,
}

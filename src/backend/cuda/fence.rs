//! CUDA's events, by which the host waits for a point in a stream's work, or times it.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUevent_flags, CUevent_st, CUstream};

use super::code::Code;
use super::context::{Context, Raw};
use super::probe::Functions;
use crate::Result;

/// A wait polls for this long before it blocks. On an H200 a sleeping thread woke about 200 µs late, which is then one
/// percent of the wait.
const SPIN: Duration = Duration::from_millis(20);

/// A CUDA event, which marks a point in a stream's work.
pub(super) struct Fence {
    context: &'static Context,
    raw: Raw<CUevent_st>,
}

impl Fence {
    /// A fence that can be timed with [`Self::since`]. It is not recorded yet.
    pub fn timed(context: &'static Context) -> Result<Self> {
        Self::new(context, CUevent_flags::CU_EVENT_DEFAULT)
    }

    /// A fence that is not recorded yet.
    pub fn untimed(context: &'static Context) -> Result<Self> {
        Self::new(context, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn new(context: &'static Context, timing: CUevent_flags) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | timing as u32);
        // SAFETY: the context is current during the call, and `raw` is a valid place for the event's handle.
        context.acquire("making an event", |driver| unsafe { (driver.cuEventCreate)(&mut raw, flags) })?;
        Ok(Self { context, raw: Raw(raw) })
    }

    /// Records the fence after everything that the driver has queued on `stream`.
    ///
    /// # Safety
    /// `stream` must be alive, of the fence's context, and not capturing.
    pub unsafe fn record(self, stream: CUstream) -> Result<Arc<Self>> {
        // SAFETY: `self` owns the event, and the caller guarantees the stream.
        self.context.call("recording an event", |driver| unsafe { (driver.cuEventRecord)(self.raw.0, stream) })?;
        Ok(Arc::new(self))
    }

    pub fn is_complete(&self) -> Result<bool> {
        let context = self.context;
        // SAFETY: `self` owns the event, so it is alive for the query.
        match context.with_current(|driver| unsafe { (driver.cuEventQuery)(self.raw.0) })? {
            Code::NOT_READY => Ok(false),
            code => self.context.check("its work", code).map(|()| true),
        }
    }

    /// The GPU's time from an earlier fence to this one. Both must be timed fences that have completed.
    pub fn since(&self, earlier: &Fence) -> Result<Duration> {
        let mut milliseconds = 0.0;
        if let Some(elapsed_time) = self.context.driver.elapsed_time {
            // SAFETY: the two borrowed fences keep their events alive, and `milliseconds` is a valid place for the
            // result.
            let query = |_: &_| unsafe { elapsed_time(&mut milliseconds, earlier.raw.0, self.raw.0) };
            self.context.call("timing its work", query)?;
        }
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    /// Waits with the least delay, for a caller that has nothing else to do.
    pub fn wait(&self) -> Result<()> {
        let start = Instant::now();
        while !self.is_complete()? {
            if start.elapsed() > SPIN {
                return self.sleep();
            }
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Waits without using the CPU.
    pub fn sleep(&self) -> Result<()> {
        if self.is_complete()? {
            return Ok(());
        }
        // SAFETY: `self` owns the event, so it stays alive throughout the wait.
        self.context.call("its work", |driver| unsafe { (driver.cuEventSynchronize)(self.raw.0) })
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use, and CUDA allows an event to be destroyed while it is pending.
        let end = |driver: &Functions| unsafe { (driver.cuEventDestroy_v2)(self.raw.0) };
        drop(self.context.call_even_if_lost("ending an event", end));
    }
}

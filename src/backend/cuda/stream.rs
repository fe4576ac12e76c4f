//! One device's stream: how far its work has got, and the memory that waits for it to be freed.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUdeviceptr, CUevent_flags, CUevent_st, CUstream, CUstream_flags, CUstream_st};

use super::code::Code;
use super::context::{Context, Raw};
use crate::Result;
use crate::sync::lock;

/// Enough stretches of work that the GPU never waits for the host.
const MAX_IN_FLIGHT: usize = 3;
/// So that all of them fit in the driver's queue of about a thousand, past which a launch blocks.
const MAX_STRETCH_COMMANDS: u32 = 128;
/// A thread that sleeps wakes some tens of microseconds late, so short waits are spent asking.
const SPIN: Duration = Duration::from_micros(500);

pub(super) struct Stream {
    pub context: &'static Context,
    raw: Raw<CUstream_st>,
    work_budget: u64,
    progress: Mutex<Progress>,
    garbage: Mutex<Vec<Garbage>>,
}

/// Work is cut into stretches of about one budget, each ended by a fence.
#[derive(Default)]
struct Progress {
    work: u64,
    commands: u32,
    /// Oldest first.
    recent: VecDeque<Arc<Fence>>,
    /// What must be passed before more work is taken on.
    overdue: Option<Arc<Fence>>,
}

/// Memory that was dropped. Freeing it makes the driver wait for the GPU, which a drop must not do.
pub(super) enum Garbage {
    Device(CUdeviceptr),
    Host(Raw<c_void>),
}

impl Stream {
    pub fn new(context: &'static Context, work_budget: u64) -> Result<Arc<Self>> {
        let mut raw = null_mut();
        // It neither waits for the app's default stream nor holds it up.
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one handle.
        context.call("making a stream", |driver| unsafe { (driver.cuStreamCreate)(&mut raw, flags) })?;
        Ok(Arc::new(Self {
            context,
            raw: Raw(raw),
            work_budget,
            progress: Mutex::default(),
            garbage: Mutex::default(),
        }))
    }

    pub fn raw(&self) -> CUstream {
        self.raw.0
    }

    /// A mark behind everything queued so far.
    pub fn fence(&self) -> Result<Arc<Fence>> {
        self.event(CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// As [`Self::fence`], for [`Fence::since`].
    pub fn timed_fence(&self) -> Result<Arc<Fence>> {
        self.event(CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn event(&self, timing: CUevent_flags) -> Result<Arc<Fence>> {
        let (context, mut raw) = (self.context, null_mut());
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | timing as u32;
        // SAFETY: it writes one handle.
        context.call("making an event", |driver| unsafe { (driver.cuEventCreate)(&mut raw, flags) })?;
        let fence = Arc::new(Fence { context, raw: Raw(raw) });
        // SAFETY: the event and the stream are alive, and of this context.
        context.call("recording an event", |driver| unsafe { (driver.cuEventRecord)(raw, self.raw.0) })?;
        Ok(fence)
    }

    /// Counts one command that has been queued.
    pub fn count(&self, work: u64) -> Result<()> {
        let mut progress = lock(&self.progress);
        progress.work = progress.work.saturating_add(work);
        progress.commands += 1;
        if progress.work < self.work_budget && progress.commands < MAX_STRETCH_COMMANDS {
            return Ok(());
        }
        (progress.work, progress.commands) = (0, 0);
        let fence = self.fence()?;
        // Windows holds commands back to send many at once, under one watchdog. A query sends them.
        fence.is_passed()?;
        progress.recent.push_back(fence);
        if progress.recent.len() > MAX_IN_FLIGHT {
            progress.overdue = progress.recent.pop_front();
        }
        Ok(())
    }

    pub fn pace(&self) -> Result<()> {
        if !lock(&self.garbage).is_empty() {
            return self.synchronize();
        }
        let Some(overdue) = lock(&self.progress).overdue.clone() else {
            return Ok(());
        };
        overdue.wait()?;
        lock(&self.progress).overdue.take_if(|latest| Arc::ptr_eq(latest, &overdue));
        Ok(())
    }

    pub fn discard(&self, garbage: Garbage) {
        lock(&self.garbage).push(garbage);
    }

    /// Waits for everything queued so far, and frees what had been dropped by then.
    pub fn synchronize(&self) -> Result<()> {
        let garbage = std::mem::take(&mut *lock(&self.garbage));
        // SAFETY: the stream is alive.
        self.context.call("waiting for its work", |driver| unsafe { (driver.cuStreamSynchronize)(self.raw.0) })?;
        for memory in garbage {
            // SAFETY: only this stream used it, in work that was queued before it was dropped.
            self.context.call("freeing memory", |driver| unsafe {
                match memory {
                    Garbage::Device(address) => (driver.cuMemFree_v2)(address),
                    Garbage::Host(address) => (driver.cuMemFreeHost)(address.0),
                }
            })?;
        }
        Ok(())
    }
}

/// A lost context keeps its memory, since the driver would refuse to free it.
impl Drop for Stream {
    fn drop(&mut self) {
        drop(self.synchronize());
        // SAFETY: nothing else holds the stream.
        drop(self.context.call("ending a stream", |driver| unsafe { (driver.cuStreamDestroy_v2)(self.raw.0) }));
    }
}

pub(super) struct Fence {
    context: &'static Context,
    raw: Raw<CUevent_st>,
}

impl Fence {
    pub fn is_passed(&self) -> Result<bool> {
        let context = self.context;
        // SAFETY: the event is alive.
        match context.ask(|driver| unsafe { (driver.cuEventQuery)(self.raw.0) })? {
            Code::NOT_READY => Ok(false),
            code => self.context.check("its work", code).map(|()| true),
        }
    }

    /// The GPU's time from an earlier fence to this one. Both are timed, and have been passed.
    pub fn since(&self, earlier: &Fence) -> Result<Duration> {
        let mut milliseconds = 0.0;
        if let Some(elapsed_time) = self.context.driver.elapsed_time {
            // SAFETY: both events are alive, and it writes one float.
            let ask = |_: &_| unsafe { elapsed_time(&mut milliseconds, earlier.raw.0, self.raw.0) };
            self.context.call("timing its work", ask)?;
        }
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    pub fn wait(&self) -> Result<()> {
        let start = Instant::now();
        while !self.is_passed()? {
            if start.elapsed() > SPIN {
                // SAFETY: the event is alive.
                return self.context.call("its work", |driver| unsafe { (driver.cuEventSynchronize)(self.raw.0) });
            }
            std::thread::yield_now();
        }
        Ok(())
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the event, and one that is still pending may be destroyed.
        drop(self.context.call("ending an event", |driver| unsafe { (driver.cuEventDestroy_v2)(self.raw.0) }));
    }
}

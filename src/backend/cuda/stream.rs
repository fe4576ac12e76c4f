//! One device's stream: how far its work has got, and the memory that waits for it to be freed.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUdeviceptr, CUevent_flags, CUevent_st, CUstream, CUstream_flags, CUstream_st};

use super::code::Code;
use super::context::{Context, Raw};
use super::kernel::Module;
use super::probe::Functions;
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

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
    /// Oldest first.
    garbage: Mutex<VecDeque<Garbage>>,
    /// Held while garbage is freed, so that no thread takes the GPU for full while another is making room.
    draining: Mutex<()>,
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
    Pinned(Raw<c_void>),
    Pageable(#[expect(dead_code, reason = "it is only held")] Vec<u8>),
    /// It is unloaded when its last holder drops it.
    Module(#[expect(dead_code, reason = "it is only held")] Arc<Module>),
}

impl Stream {
    pub fn new(context: &'static Context, work_budget: u64) -> Result<Arc<Self>> {
        let mut raw = null_mut();
        // It neither waits for the app's default stream nor holds it up.
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one handle.
        context.acquire("making a stream", |driver| unsafe { (driver.cuStreamCreate)(&mut raw, flags) })?;
        Ok(Arc::new(Self {
            context,
            raw: Raw(raw),
            work_budget,
            progress: Mutex::default(),
            garbage: Mutex::default(),
            draining: Mutex::default(),
        }))
    }

    pub fn raw(&self) -> CUstream {
        self.raw.0
    }

    /// A mark behind everything queued so far.
    pub fn fence(&self) -> Result<Arc<Fence>> {
        self.record(Fence::new(self.context, CUevent_flags::CU_EVENT_DISABLE_TIMING)?)
    }

    /// Puts a new fence behind everything queued so far.
    pub fn record(&self, fence: Fence) -> Result<Arc<Fence>> {
        // SAFETY: the event and the stream are alive, and of this context.
        self.context.call("recording an event", |driver| unsafe { (driver.cuEventRecord)(fence.raw.0, self.raw.0) })?;
        Ok(Arc::new(fence))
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
        // The command is queued, and would be queued again if it seemed to lack a resource.
        let unless_short = |fault: Error| match fault.kind() {
            ErrorKind::OutOfMemory | ErrorKind::DeviceUnavailable => Ok(()),
            _ => Err(fault),
        };
        self.end_stretch(&mut progress)
            .or_else(|fault| unless_short(fault).and_then(|()| self.synchronize()))
            .or_else(unless_short)
    }

    fn end_stretch(&self, progress: &mut Progress) -> Result<()> {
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
        lock(&self.garbage).push_back(garbage);
    }

    /// Waits for everything queued so far, and frees what had been dropped by then.
    pub fn synchronize(&self) -> Result<()> {
        self.context.check_alive()?;
        self.drain()?;
        self.context.check_alive()
    }

    fn drain(&self) -> Result<()> {
        let (context, _turn) = (self.context, lock(&self.draining));
        let due = lock(&self.garbage).len();
        // SAFETY: the stream is alive.
        let wait = |driver: &Functions| unsafe { (driver.cuStreamSynchronize)(self.raw.0) };
        context.call_even_if_lost("waiting for its work", wait)?;
        for memory in std::iter::from_fn(|| lock(&self.garbage).pop_front()).take(due) {
            // SAFETY: only this stream used it, in work that was queued before it was dropped.
            let freed = context.call_even_if_lost("freeing memory", |driver| unsafe {
                match &memory {
                    Garbage::Device(address) => (driver.cuMemFree_v2)(*address),
                    Garbage::Pinned(address) => (driver.cuMemFreeHost)(address.0),
                    Garbage::Pageable(_) | Garbage::Module(_) => Code::SUCCESS,
                }
            });
            if freed.is_err() && context.check_alive().is_ok() {
                // The call was only put off.
                lock(&self.garbage).push_front(memory);
            }
            freed?;
        }
        Ok(())
    }
}

/// After a kernel's crash the memory stays, since the driver refuses to free it.
impl Drop for Stream {
    fn drop(&mut self) {
        drop(self.drain());
        // SAFETY: nothing else holds the stream.
        let end = |driver: &Functions| unsafe { (driver.cuStreamDestroy_v2)(self.raw.0) };
        drop(self.context.call_even_if_lost("ending a stream", end));
    }
}

pub(super) struct Fence {
    context: &'static Context,
    raw: Raw<CUevent_st>,
}

impl Fence {
    /// One for [`Self::since`], which is yet to be recorded.
    pub fn timed(context: &'static Context) -> Result<Self> {
        Self::new(context, CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn new(context: &'static Context, timing: CUevent_flags) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | timing as u32);
        // SAFETY: it writes one handle.
        context.acquire("making an event", |driver| unsafe { (driver.cuEventCreate)(&mut raw, flags) })?;
        Ok(Self { context, raw: Raw(raw) })
    }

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
        let end = |driver: &Functions| unsafe { (driver.cuEventDestroy_v2)(self.raw.0) };
        drop(self.context.call_even_if_lost("ending an event", end));
    }
}

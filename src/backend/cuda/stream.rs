//! One device's CUDA stream: it bounds the work in flight, and frees dropped memory once the GPU is done with it.
//!
//! Queued commands are counted in batches of about one work budget, each of which ends with a fence. Between ops,
//! [`Stream::pace`] waits if too many batches are in flight.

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

/// Enough batches in flight that the GPU never waits for the host. Chosen by reasoning, as are the next two constants.
const MAX_IN_FLIGHT: usize = 3;
/// The batches in flight must fit in the driver's queue of about a thousand commands, past which a launch blocks.
const MAX_BATCH_COMMANDS: u32 = 128;
/// A wait polls for this long before it blocks, since a sleeping thread wakes some tens of microseconds late.
const SPIN: Duration = Duration::from_micros(500);

pub(super) struct Stream {
    pub context: &'static Context,
    raw: Raw<CUstream_st>,
    work_budget: u64,
    progress: Mutex<Progress>,
    /// Dropped resources that wait to be freed, oldest first.
    garbage: Mutex<VecDeque<Garbage>>,
    /// Held while garbage is freed, so that no thread concludes that the GPU is full while another is making room.
    draining: Mutex<()>,
}

/// The work and commands in the current batch, and the fences of the earlier ones.
#[derive(Default)]
struct Progress {
    work: u64,
    commands: u32,
    /// The fences of the latest batches, oldest first.
    recent: VecDeque<Arc<Fence>>,
    /// The fence to wait for before more work is queued.
    overdue: Option<Arc<Fence>>,
}

/// A resource that was dropped. Freeing it makes the driver wait for the GPU, which a drop must not do.
pub(super) enum Garbage {
    Device(CUdeviceptr),
    Pinned(Raw<c_void>),
    Pageable(#[expect(dead_code, reason = "it is only held")] Vec<u8>),
    /// The module is unloaded when its last reference is dropped.
    Module(#[expect(dead_code, reason = "it is only held")] Arc<Module>),
}

impl Stream {
    pub fn new(context: &'static Context, work_budget: u64) -> Result<Arc<Self>> {
        let mut raw = null_mut();
        // A non-blocking stream neither waits for the app's default stream nor delays it.
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current during the call, and `raw` is a valid place for the stream's handle.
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

    /// A new fence, which completes when everything queued so far has run.
    pub fn fence(&self) -> Result<Arc<Fence>> {
        self.record(Fence::new(self.context, CUevent_flags::CU_EVENT_DISABLE_TIMING)?)
    }

    /// Records `fence` after everything queued so far.
    pub fn record(&self, fence: Fence) -> Result<Arc<Fence>> {
        // SAFETY: the event and the stream are alive, and of this context.
        self.context.call("recording an event", |driver| unsafe { (driver.cuEventRecord)(fence.raw.0, self.raw.0) })?;
        Ok(Arc::new(fence))
    }

    /// Counts one queued command and its work, and ends the batch if it is full.
    pub fn count(&self, work: u64) -> Result<()> {
        let mut progress = lock(&self.progress);
        progress.work = progress.work.saturating_add(work);
        progress.commands += 1;
        if progress.work < self.work_budget && progress.commands < MAX_BATCH_COMMANDS {
            return Ok(());
        }
        (progress.work, progress.commands) = (0, 0);
        // The command is already queued, and an error about a missing resource would make the device queue it again. So
        // if no fence can be made, we wait for the whole stream, and report only other errors.
        let unless_short = |fault: Error| match fault.kind() {
            ErrorKind::OutOfMemory | ErrorKind::DeviceUnavailable => Ok(()),
            _ => Err(fault),
        };
        self.end_batch(&mut progress)
            .or_else(|fault| unless_short(fault).and_then(|()| self.synchronize()))
            .or_else(unless_short)
    }

    fn end_batch(&self, progress: &mut Progress) -> Result<()> {
        let fence = self.fence()?;
        // Windows holds commands back and submits many at once, under one watchdog timeout. A query submits them now.
        fence.is_complete()?;
        progress.recent.push_back(fence);
        if progress.recent.len() > MAX_IN_FLIGHT {
            progress.overdue = progress.recent.pop_front();
        }
        Ok(())
    }

    /// Waits until the work in flight is within bounds. If there is garbage, it waits for all work and frees that.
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
        // SAFETY: the stream is destroyed only at the end of `drop`, after the last call of `drain`.
        let wait = |driver: &Functions| unsafe { (driver.cuStreamSynchronize)(self.raw.0) };
        context.call_even_if_lost("waiting for its work", wait)?;
        for memory in std::iter::from_fn(|| lock(&self.garbage).pop_front()).take(due) {
            // SAFETY: the memory is freed once, by the call that matches its allocation. Only this stream used it, in
            // work that was queued before the drop, and the wait above has finished that work.
            let freed = context.call_even_if_lost("freeing memory", |driver| unsafe {
                match &memory {
                    Garbage::Device(address) => (driver.cuMemFree_v2)(*address),
                    Garbage::Pinned(address) => (driver.cuMemFreeHost)(address.0),
                    Garbage::Pageable(_) | Garbage::Module(_) => Code::SUCCESS,
                }
            });
            if freed.is_err() && context.check_alive().is_ok() {
                // The device still works, as when a graph capture forbids the call, so the next wait tries again.
                lock(&self.garbage).push_front(memory);
            }
            freed?;
        }
        Ok(())
    }
}

/// After a kernel's crash the garbage is leaked, since the driver refuses to free it.
impl Drop for Stream {
    fn drop(&mut self) {
        drop(self.drain());
        // SAFETY: this is the handle's last use, since every allocation, kernel and download holds an `Arc` of the
        // stream.
        let end = |driver: &Functions| unsafe { (driver.cuStreamDestroy_v2)(self.raw.0) };
        drop(self.context.call_even_if_lost("ending a stream", end));
    }
}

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

    fn new(context: &'static Context, timing: CUevent_flags) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | timing as u32);
        // SAFETY: the context is current during the call, and `raw` is a valid place for the event's handle.
        context.acquire("making an event", |driver| unsafe { (driver.cuEventCreate)(&mut raw, flags) })?;
        Ok(Self { context, raw: Raw(raw) })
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

    pub fn wait(&self) -> Result<()> {
        let start = Instant::now();
        while !self.is_complete()? {
            if start.elapsed() > SPIN {
                // SAFETY: `self` owns the event, so it stays alive throughout the wait.
                return self.context.call("its work", |driver| unsafe { (driver.cuEventSynchronize)(self.raw.0) });
            }
            std::thread::yield_now();
        }
        Ok(())
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use, and CUDA allows an event to be destroyed while it is pending.
        let end = |driver: &Functions| unsafe { (driver.cuEventDestroy_v2)(self.raw.0) };
        drop(self.context.call_even_if_lost("ending an event", end));
    }
}

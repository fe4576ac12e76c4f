//! One device's CUDA stream: it orders the device's work, and frees dropped memory once the GPU is done with it.
//!
//! Kernels and cuBLAS calls go through the stream's [`Queue`], which may hold them back for a graph. Every other use of
//! the stream first flushes that queue, so all work takes effect in the order of its calls.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{CUdeviceptr, CUstream, CUstream_flags, CUstream_st};

use super::code::Code;
use super::command::Command;
use super::context::{Context, Raw};
use super::fence::Fence;
use super::kernel::Module;
use super::overlap;
use super::probe::Functions;
use super::queue::Queue;
use super::runs::Policy;
use crate::Result;
use crate::sync::lock;

pub(super) struct Stream {
    pub context: &'static Context,
    raw: Raw<CUstream_st>,
    /// Whether its kernels use programmatic dependent launch.
    pub overlaps_kernels: bool,
    queue: Mutex<Queue>,
    /// Dropped resources that wait to be freed, oldest first.
    garbage: Mutex<VecDeque<Garbage>>,
    /// Held while a thread waits for the stream and frees garbage, so that no thread concludes that the GPU is full
    /// while another is making room. A capture takes it too, since a stream that is capturing cannot be waited for.
    draining: Mutex<()>,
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
    pub fn new(context: &'static Context, work_budget: u64, policy: Policy) -> Result<Arc<Self>> {
        let mut raw = null_mut();
        // A non-blocking stream neither waits for the app's default stream nor delays it.
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current during the call, and `raw` is a valid place for the stream's handle.
        context.acquire("making a stream", |driver| unsafe { (driver.cuStreamCreate)(&mut raw, flags) })?;
        Ok(Arc::new(Self {
            context,
            raw: Raw(raw),
            overlaps_kernels: policy.graphs > 0 && context.architecture >= overlap::OLDEST_ARCHITECTURE,
            queue: Mutex::new(Queue::new(context, Raw(raw), work_budget, policy)),
            garbage: Mutex::default(),
            draining: Mutex::default(),
        }))
    }

    /// Queues a command, or holds it back for a graph. If the driver or cuBLAS does not take it, the code says why.
    /// After that, or an error, the command has not run.
    ///
    /// # Safety
    /// A kernel's arguments must match its parameters, and the command must access only live allocations of this stream.
    pub unsafe fn submit(&self, command: Command) -> Result<Code> {
        // SAFETY: the caller guarantees the command. Its memory and its module are freed only by `drain`, which flushes
        // the queue first.
        unsafe { lock(&self.queue).submit(command, &self.draining) }
    }

    /// Whether a [copy](Self::copy) now would cut a run of commands in two.
    pub fn is_within_a_run(&self) -> bool {
        lock(&self.queue).runs.is_under_way()
    }

    /// Queues a copy that costs `work`, after everything that was submitted so far. `doing` names it in an error.
    pub fn copy(&self, doing: &str, work: u64, copy: impl FnOnce(&Functions, CUstream) -> Code) -> Result<()> {
        let mut queue = lock(&self.queue);
        queue.end_run()?;
        self.context.call(doing, |driver| copy(driver, self.raw.0))?;
        queue.count(1, work)
    }

    /// A new fence, which completes when everything queued so far has run.
    pub fn fence(&self) -> Result<Arc<Fence>> {
        self.record(Fence::untimed(self.context)?)
    }

    /// Records `fence` after everything queued so far.
    pub fn record(&self, fence: Fence) -> Result<Arc<Fence>> {
        let mut queue = lock(&self.queue);
        queue.end_run()?;
        // SAFETY: the stream is alive, and captures only while its queue is locked.
        unsafe { fence.record(self.raw.0) }
    }

    /// Waits until the work in flight is within bounds. If there is garbage, it waits for all work and frees that.
    pub fn pace(&self) -> Result<()> {
        if !lock(&self.garbage).is_empty() {
            return self.synchronize();
        }
        let Some(overdue) = lock(&self.queue).overdue.clone() else {
            return Ok(());
        };
        // The GPU has more batches to run meanwhile, so it costs nothing to wake late.
        overdue.sleep()?;
        lock(&self.queue).overdue.take_if(|latest| Arc::ptr_eq(latest, &overdue));
        Ok(())
    }

    /// Destroys the stream's graphs, and so releases their memory and their modules.
    pub fn forget_graphs(&self) {
        lock(&self.queue).runs.clear();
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
        // A lost device runs nothing more, and its garbage is still freed.
        if context.check_alive().is_ok() {
            lock(&self.queue).end_run()?;
        }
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
        // Nothing is left that could read the results of the held commands.
        lock(&self.queue).discard();
        drop(self.drain());
        // SAFETY: this is the handle's last use, since every allocation, kernel and download holds an `Arc` of the
        // stream.
        let end = |driver: &Functions| unsafe { (driver.cuStreamDestroy_v2)(self.raw.0) };
        drop(self.context.call_even_if_lost("ending a stream", end));
    }
}

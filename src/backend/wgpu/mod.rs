//! The backend for Vulkan, Metal and DX12: it records work in batches, and submits them through wgpu.

mod arguments;
mod batch;
mod binder;
mod builtins;
mod catch;
mod checks;
mod driver;
#[cfg(target_os = "linux")]
mod exit;
mod instance;
mod ledger;
mod limits;
mod pipeline;
mod readback;
#[cfg(feature = "wgpu-31")]
mod shared;
mod staging;
mod subgroups;
#[cfg(test)]
mod tests;
mod timestamps;
mod uniforms;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use wgpu::{BufferUsages, MapMode};

use self::batch::{Batch, Copy, copy_work};
use self::binder::Binder;
use self::driver::{Driver, Submission};
pub(crate) use self::instance::{adapters, apis};
use self::ledger::{Ledger, Receipt};
pub(crate) use self::limits::Options;
use self::pipeline::Pipeline;
use self::readback::{Download, Piece, Pools};
use self::staging::StagingPool;
use self::subgroups::Subgroups;
use self::timestamps::Timestamps;
use super::adapter::Adapter;
use super::clock::Clock;
use super::{Backend, Dispatch, Memory, Program, Readback, portable};
use crate::error::ensure;
use crate::kernel::Shader;
use crate::op::Limits;
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// Enough submissions that the device never waits for the host.
const MAX_IN_FLIGHT: usize = 3;
/// The longest that dropping a device waits for its work. Drivers reset a GPU that takes longer for one submission.
const DROP_PATIENCE: Duration = Duration::from_secs(2);

/// One device's queue of work, on a driver device that it shares with others.
pub(crate) struct Wgpu {
    driver: Arc<Driver>,
    limits: Limits,
    portable: bool,
    uniforms: wgpu::Buffer,
    binder: Arc<Binder>,
    uploads: StagingPool,
    /// Where the driver puts those staging buffers, if it tells.
    upload_memory: Option<&'static str>,
    downloads: Arc<Pools>,
    /// Never held while waiting for the device or compiling.
    queue: Mutex<Queue>,
    /// The submission that must finish before more work is taken on.
    overdue: AtomicU64,
    /// The latest submission that `synchronize` has found to be whole.
    verified: AtomicU64,
    /// Set when a batch was dropped: from then on any buffer may lack what was written to it.
    failure: OnceLock<Error>,
}

struct Queue {
    batch: Batch,
    /// The latest submissions, oldest first.
    recent: VecDeque<Submission>,
    /// While the clock runs.
    timestamps: Option<Timestamps>,
}

impl Wgpu {
    pub fn open(adapter: &Adapter, options: Options) -> Result<Self> {
        let mut gpu = Self::on(instance::driver(adapter)?, adapter, options)?;
        gpu.upload_memory = instance::upload_memory(adapter);
        Ok(gpu)
    }

    fn on(driver: Arc<Driver>, adapter: &Adapter, options: Options) -> Result<Self> {
        let limits = limits::of(&driver, adapter, options);
        let uniforms = driver.buffer(uniforms::BUFFER_BYTES, BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
        let binder = Binder::new(uniforms.clone(), limits.max_binding_bytes);
        let batch = Batch::new(Ledger::new(&driver, &binder)?);
        let mut gpu = Self {
            binder,
            driver,
            limits,
            portable: options.portable,
            uniforms,
            uploads: StagingPool::new(MapMode::Write, staging::MIN_BYTES),
            upload_memory: None,
            downloads: Arc::new(Pools {
                data: StagingPool::new(MapMode::Read, staging::MIN_BYTES),
                receipts: StagingPool::new(MapMode::Read, ledger::BYTES),
            }),
            queue: Mutex::new(Queue { batch, recent: VecDeque::new(), timestamps: None }),
            overdue: AtomicU64::new(0),
            verified: AtomicU64::new(0),
            failure: OnceLock::new(),
        };
        if !options.portable {
            let subgroups = Subgroups::of(&gpu, adapter.api)?;
            gpu.limits.tuning = limits::row(&gpu.driver.device, adapter, subgroups, options.tuning)?;
        }
        Ok(gpu)
    }

    /// Checked under the lock, so that nothing is recorded behind a batch that was dropped.
    fn queue(&self) -> Result<MutexGuard<'_, Queue>> {
        let queue = lock(&self.queue);
        self.check_alive()?;
        Ok(queue)
    }

    /// Submits what is recorded, and returns the latest submission.
    fn flush(&self, queue: &mut Queue) -> Result<Submission> {
        if queue.batch.is_empty() {
            return Ok(queue.recent.back().copied().unwrap_or_default());
        }
        self.submit_batch(queue, None)
    }

    fn submit_batch(&self, queue: &mut Queue, receipt: Option<&mut Receipt>) -> Result<Submission> {
        let submitted = queue.batch.submit(&self.driver, &self.uploads, &self.uniforms, receipt);
        let submission = submitted.map_err(|cause| self.fail(cause))?;
        queue.recent.push_back(submission);
        if queue.recent.len() > MAX_IN_FLIGHT {
            let oldest = queue.recent.pop_front().unwrap_or_default();
            self.overdue.store(oldest, Ordering::Relaxed);
        }
        Ok(submission)
    }

    /// Submits what is recorded, unless one more command of this size fits with it.
    fn make_room(&self, queue: &mut Queue, uniform_bytes: u64, work: u64) -> Result<()> {
        if !queue.batch.has_room(uniform_bytes, work, self.limits.work_budget) {
            self.flush(queue)?;
        }
        Ok(())
    }

    fn flush_if_full(&self, queue: &mut Queue) -> Result<()> {
        let is_idle = queue.recent.back().is_none_or(|&latest| self.driver.known_finished(latest));
        if queue.batch.is_full(self.limits.work_budget, is_idle) {
            self.flush(queue)?;
        }
        Ok(())
    }

    fn download(&self, source: &wgpu::Buffer, bytes: Range<u64>) -> Result<Box<dyn Readback>> {
        let starts = (bytes.start / 4 * 4..bytes.end).step_by(staging::MAX_BYTES as usize);
        let mut pieces = Vec::new();
        for start in starts.clone() {
            let length = (bytes.end - start).min(staging::MAX_BYTES);
            pieces.push(Piece {
                staging: self.downloads.data.take(&self.driver, length)?,
                wanted: bytes.start.saturating_sub(start) as usize..length as usize,
            });
        }
        let receipt = Receipt::new(&self.driver, &self.downloads.receipts)?;
        let mut queue = self.queue()?;
        for (piece, start) in pieces.iter().zip(starts) {
            self.make_room(&mut queue, 0, copy_work(piece.copied_bytes()))?;
            queue.batch.copy(Copy {
                from: (source.clone(), start),
                to: (piece.staging.raw.clone(), 0),
                bytes: piece.copied_bytes(),
            });
        }
        Ok(self.fetch(queue, pieces, receipt)?.1)
    }

    /// Submits what is recorded, which fills `pieces`, and starts to bring them and the receipt to the host.
    fn fetch(
        &self,
        mut queue: MutexGuard<Queue>,
        pieces: Vec<Piece>,
        mut receipt: Receipt,
    ) -> Result<(Submission, Box<dyn Readback>)> {
        let submission = self.submit_batch(&mut queue, Some(&mut receipt))?;
        drop(queue);
        let (driver, pools) = (Arc::clone(&self.driver), Arc::clone(&self.downloads));
        Ok((submission, Box::new(Download::start(driver, pools, pieces, receipt, submission)?)))
    }

    /// Waits for everything launched so far. It needs no memory, and does not find work that the driver dropped.
    fn finish_work(&self) -> Result<()> {
        let latest = self.flush(&mut *self.queue()?)?;
        self.driver.wait(latest)
    }

    fn fail(&self, cause: Error) -> Error {
        let failure = self.failure.get_or_init(|| match cause.kind() {
            ErrorKind::DeviceLost => cause,
            _ => self.driver.lost(&cause.to_string()).caused_by(cause),
        });
        failure.clone()
    }

    /// Tries once more after running out of memory, with the staging buffers that the work in flight had. So an op
    /// that has made one launch can make the rest.
    fn reusing_staging(&self, mut attempt: impl FnMut() -> Result<()>) -> Result<()> {
        match attempt() {
            Err(fault) if fault.is_out_of_memory() => self.finish_work().and_then(|()| attempt()),
            outcome => outcome,
        }
    }
}

impl Drop for Wgpu {
    fn drop(&mut self) {
        if self.driver.is_the_apps {
            // The last handle on the app's device must not be our waiting thread's: a driver that is destroyed there
            // crashes if the process exits meanwhile.
            self.driver.alarms.settle();
        } else if self.driver.release_new_buffers().is_ok() {
            // wgpu frees a buffer only once a poll has seen its work done, and nobody else may poll again.
            self.driver.drain(DROP_PATIENCE);
        }
    }
}

impl Backend for Wgpu {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn alloc(&self, bytes: u64) -> Result<Memory> {
        self.check_alive()?;
        // VERTEX is for an app that draws from a tensor.
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST | BufferUsages::VERTEX;
        Ok(self.binder.adopt(self.driver.buffer(bytes, usage)?))
    }

    fn write(&self, memory: &Memory, data: &[u8]) -> Result<()> {
        let target = &self.binder.storage(memory, data.len() as u64)?.raw;
        let step = staging::MAX_BYTES as usize;
        for (piece, offset) in data.chunks(step).zip((0..).step_by(step)) {
            // Or a large upload would need staging buffers for the whole of it.
            if offset > 0 {
                self.pace()?;
            }
            self.reusing_staging(|| {
                let mut queue = self.queue()?;
                self.make_room(&mut queue, 0, copy_work(piece.len() as u64))?;
                let to = (target.clone(), offset);
                queue.batch.upload(&self.driver, &self.uploads, piece, to)?;
                self.flush_if_full(&mut queue)
            })?;
        }
        Ok(())
    }

    fn read(&self, memory: &Memory, bytes: Range<u64>) -> Result<Box<dyn Readback>> {
        self.download(&self.binder.storage(memory, bytes.end)?.raw, bytes)
    }

    fn compile(&self, shader: &Arc<Shader>) -> Result<Program> {
        self.check_alive()?;
        if self.portable {
            portable::check(shader)?;
        }
        let pipeline = self.driver.pipelines.get(&self.driver, shader)?;
        // Wrapped once more, so that a batch can share it.
        Ok(Program::new(Arc::new(pipeline)))
    }

    fn launch(&self, dispatch: &Dispatch) -> Result<()> {
        let pipeline: &Arc<Pipeline> = dispatch.program.get()?;
        let (grid, most) = (dispatch.grid, wgpu::Limits::defaults().max_compute_workgroups_per_dimension);
        ensure!(
            grid.iter().all(|&groups| groups <= most),
            Unsupported,
            "{}: the grid {grid:?} has more than {most} workgroups along an axis",
            pipeline.name
        );
        self.reusing_staging(|| {
            let group = self.binder.bind(&self.driver, pipeline, dispatch.bindings)?;
            let mut queue = self.queue()?;
            self.make_room(&mut queue, pipeline.uniform_bytes, dispatch.work)?;
            let stamp = queue.timestamps.as_mut().map(|timestamps| timestamps.next(&self.driver)).transpose()?;
            queue.batch.launch(&self.driver, &self.uploads, pipeline, group, dispatch, stamp)?;
            queue.timestamps.iter_mut().for_each(Timestamps::commit);
            self.flush_if_full(&mut queue)
        })
    }

    fn pace(&self) -> Result<()> {
        let overdue = self.overdue.load(Ordering::Relaxed);
        if self.driver.known_finished(overdue) {
            return Ok(());
        }
        self.driver.wait(overdue)
    }

    fn synchronize(&self) -> Result<()> {
        let queue = self.queue()?;
        let latest = queue.recent.back().copied().unwrap_or_default();
        if queue.batch.is_empty() && latest <= self.verified.load(Ordering::Relaxed) {
            return Ok(());
        }
        let receipt = match Receipt::new(&self.driver, &self.downloads.receipts) {
            // No receipt is idle, and none can be made. The work can still be waited for, and the next read verifies it.
            Err(fault) if fault.is_out_of_memory() => {
                drop(queue);
                return self.finish_work();
            }
            receipt => receipt?,
        };
        let (submission, download) = self.fetch(queue, Vec::new(), receipt)?;
        download.finish(&mut [])?;
        self.verified.fetch_max(submission, Ordering::Relaxed);
        Ok(())
    }

    fn check_alive(&self) -> Result<()> {
        match self.failure.get() {
            Some(failure) => Err(failure.clone()),
            None => self.driver.check_alive(),
        }
    }

    fn clock(&self) -> Option<&dyn Clock> {
        let has_one = !self.portable && self.driver.device.features().contains(wgpu::Features::TIMESTAMP_QUERY);
        has_one.then_some(self)
    }

    fn forget_programs(&self) {
        self.driver.pipelines.clear();
    }

    fn trim(&self) {
        // Work in flight holds on to buffers. A loss that this meets is kept for the next call.
        drop(self.finish_work().and_then(|()| self.driver.wait(self.driver.release_new_buffers()?)));
        self.binder.trim();
        self.uploads.trim(0);
        self.downloads.data.trim(0);
        // One is kept, so that `synchronize` needs no memory.
        self.downloads.receipts.trim(1);
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let subgroups = self.driver.subgroups.get().copied().unwrap_or(Subgroups::Absent);
        let uploads = self.upload_memory.map(|memory| ("uploads", memory.into()));
        [("subgroups", subgroups.to_string())].into_iter().chain(uploads).collect()
    }
}

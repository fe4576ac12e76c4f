//! The backend for Vulkan, Metal and DX12, through wgpu.
//!
//! Launches and copies are recorded in a [`Batch`], which is submitted when it is full or when a result is read. Bytes
//! travel through staging buffers, and the [`Ledger`] checks at each read that the driver ran all that it was given.

mod arguments;
mod batch;
mod binder;
mod builtins;
mod catch;
mod checks;
mod driver;
mod dx12;
mod exit;
mod group_cache;
mod halves;
mod instance;
mod ledger;
mod limits;
mod matrices;
mod pipeline;
mod readback;
#[cfg(feature = "wgpu-31")]
mod shared;
mod speed;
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
use std::time::{Duration, Instant};

use wgpu::{BufferUsages, MapMode};

use self::batch::{Batch, BufferCopy, copy_work};
use self::binder::Binder;
use self::driver::{Driver, Submission};
use self::exit::DriverCall;
pub(crate) use self::instance::{adapters, apis};
use self::ledger::{Ledger, Receipt};
use self::matrices::MatrixSupport;
use self::pipeline::Pipeline;
use self::readback::{Chunk, ReadPools, WgpuReadback};
use self::staging::StagingPool;
use self::subgroups::Subgroups;
use self::timestamps::Timestamps;
use super::adapter::{Adapter, DeviceKind, GpuOptions};
use super::clock::Clock;
use super::{Backend, Dispatch, Executable, Memory, Readback, portable};
use crate::error::ensure;
use crate::kernel::Shader;
use crate::op::{Conv, Limits, Op};
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// With more submissions than this in flight, the next op waits for the oldest. Chosen by reasoning: one runs while
/// others are queued, so the device does not wait for the host.
const MAX_IN_FLIGHT: usize = 3;
/// How long a blocking read polls a discrete GPU. A thread that sleeps in the driver wakes tens of microseconds late,
/// which after this long no longer matters. Any other adapter shares the CPU's cores or power, so polling would slow it.
const SPIN: Duration = Duration::from_millis(2);
/// The longest that dropping a device waits for its work. Drivers reset a GPU whose submission takes longer.
const DROP_TIMEOUT: Duration = Duration::from_secs(2);

/// The backend of one `Device`. All the backends on one adapter share a [`Driver`].
pub(crate) struct Wgpu {
    driver: Arc<Driver>,
    limits: Limits,
    portable: bool,
    /// Whether the user has set the work budget, which then holds however fast the adapter is.
    has_fixed_budget: bool,
    /// How long a blocking read polls the device before its thread sleeps.
    spin: Duration,
    uniforms: wgpu::Buffer,
    binder: Arc<Binder>,
    uploads: StagingPool,
    /// For the diagnosis: which memory holds the staging buffers of uploads, if the driver says.
    upload_memory: Option<&'static str>,
    downloads: Arc<ReadPools>,
    /// This lock is never held while waiting for the device or compiling a shader.
    queue: Mutex<Queue>,
    /// The submission that `pace` waits for, so that at most [`MAX_IN_FLIGHT`] are in flight.
    overdue: AtomicU64,
    /// The latest submission up to which `synchronize` has verified that no work was dropped.
    verified: AtomicU64,
    /// Set when a batch could not be submitted. Any buffer may then be missing a write, so the device counts as lost.
    failure: OnceLock<Error>,
    /// This is set when the backend is dropped. As the last field, it lasts while the others free what they hold.
    dropping: Option<DriverCall>,
}

struct Queue {
    batch: Batch,
    /// The latest submissions, oldest first.
    recent: VecDeque<Submission>,
    /// Present while a trace times the launches.
    timestamps: Option<Timestamps>,
}

impl Queue {
    /// The latest submission, or 0, which counts as finished, if there has been none.
    fn latest(&self) -> Submission {
        self.recent.back().copied().unwrap_or_default()
    }
}

impl Wgpu {
    pub fn open(adapter: &Adapter, options: GpuOptions) -> Result<Self> {
        let driver = instance::driver(adapter)?;
        let mut gpu = match Self::on(Arc::clone(&driver), adapter, options) {
            // The trial of cooperative matrices may have lost the device. The next one goes without them.
            Err(_) if driver.check_alive().is_err() && driver.matrices.get().is_some_and(MatrixSupport::is_faulty) => {
                Self::on(instance::driver(adapter)?, adapter, options)?
            }
            opened => opened?,
        };
        gpu.upload_memory = instance::upload_memory(adapter);
        Ok(gpu)
    }

    fn on(driver: Arc<Driver>, adapter: &Adapter, options: GpuOptions) -> Result<Self> {
        let limits = limits::of(&driver, adapter, options);
        let uniforms = driver.buffer(uniforms::BUFFER_BYTES, BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
        let binder = Binder::new(uniforms.clone(), limits.max_binding_bytes);
        let batch = Batch::new(Ledger::new(&driver, &binder)?);
        let mut gpu = Self {
            binder,
            driver,
            limits,
            portable: options.portable,
            has_fixed_budget: options.work_budget.is_some(),
            spin: if adapter.kind == DeviceKind::Discrete { SPIN } else { Duration::ZERO },
            uniforms,
            uploads: StagingPool::new(MapMode::Write, staging::MIN_BYTES),
            upload_memory: None,
            downloads: Arc::new(ReadPools {
                data: StagingPool::new(MapMode::Read, staging::MIN_BYTES),
                receipts: StagingPool::new(MapMode::Read, ledger::BYTES),
            }),
            queue: Mutex::new(Queue { batch, recent: VecDeque::new(), timestamps: None }),
            overdue: AtomicU64::new(0),
            verified: AtomicU64::new(0),
            failure: OnceLock::new(),
            dropping: None,
        };
        if !options.portable {
            gpu.limits = limits::with_proven_features(&gpu, adapter, options.tuning)?;
        }
        Ok(gpu)
    }

    /// Locks the queue. The check for a loss is made under the lock, so that nothing is recorded after a failed batch.
    fn queue(&self) -> Result<MutexGuard<'_, Queue>> {
        let queue = lock(&self.queue);
        self.check_alive()?;
        Ok(queue)
    }

    /// Submits what is recorded, and returns the latest submission.
    fn flush(&self, queue: &mut Queue) -> Result<Submission> {
        if queue.batch.is_empty() {
            return Ok(queue.latest());
        }
        self.submit_batch(queue, None)
    }

    fn submit_batch(&self, queue: &mut Queue, receipt: Option<&mut Receipt>) -> Result<Submission> {
        let (started, workload) = (Instant::now(), queue.batch.take_workload());
        let submitted = queue.batch.submit(&self.driver, &self.uploads, &self.uniforms, receipt);
        let submission = submitted.map_err(|cause| self.fail(cause))?;
        // Less work than this could not raise a budget.
        if workload.total() > self.limits.work_budget / speed::MAX_GROWTH {
            self.driver.speeds.start(submission, started, workload);
        }
        queue.recent.push_back(submission);
        if queue.recent.len() > MAX_IN_FLIGHT {
            let oldest = queue.recent.pop_front().unwrap_or_default();
            self.overdue.store(oldest, Ordering::Relaxed);
        }
        Ok(submission)
    }

    /// The most work of this pipeline for one submission.
    fn budget_of(&self, pipeline: &Pipeline) -> u64 {
        let measured = pipeline.budget.as_ref().filter(|_| !self.has_fixed_budget).map_or(0, |budget| budget.get());
        measured.max(self.limits.work_budget)
    }

    /// Submits the batch if it has no room for one more command with this many uniform bytes and this much work.
    fn make_room(&self, queue: &mut Queue, uniform_bytes: u64, work: u64) -> Result<()> {
        if !queue.batch.has_room(uniform_bytes, work, self.limits.work_budget) {
            self.flush(queue)?;
        }
        Ok(())
    }

    fn flush_if_full(&self, queue: &mut Queue) -> Result<()> {
        let in_flight = queue.recent.iter().filter(|&&submission| !self.driver.known_finished(submission)).count();
        if queue.batch.is_full(self.limits.work_budget, in_flight) {
            self.flush(queue)?;
        }
        Ok(())
    }

    /// Starts to read `bytes` of `source`, in chunks that each fit one staging buffer.
    fn download(&self, source: &wgpu::Buffer, bytes: Range<u64>) -> Result<Box<dyn Readback>> {
        let starts = (bytes.start / 4 * 4..bytes.end).step_by(staging::MAX_BYTES as usize);
        let mut chunks = Vec::new();
        for start in starts.clone() {
            let length = (bytes.end - start).min(staging::MAX_BYTES);
            chunks.push(Chunk {
                staging: self.downloads.data.take(&self.driver, length)?,
                wanted: bytes.start.saturating_sub(start) as usize..length as usize,
            });
        }
        let receipt = Receipt::new(&self.driver, &self.downloads.receipts)?;
        let mut queue = self.queue()?;
        for (chunk, start) in chunks.iter().zip(starts) {
            self.make_room(&mut queue, 0, copy_work(chunk.copied_bytes()))?;
            queue.batch.copy(BufferCopy {
                from: (source.clone(), start),
                to: (chunk.staging.raw.clone(), 0),
                bytes: chunk.copied_bytes(),
            });
        }
        Ok(self.fetch(queue, chunks, receipt)?.1)
    }

    /// Submits the batch, which holds the copies into `chunks`, and starts to map them and the receipt.
    fn fetch(
        &self,
        mut queue: MutexGuard<Queue>,
        chunks: Vec<Chunk>,
        mut receipt: Receipt,
    ) -> Result<(Submission, Box<dyn Readback>)> {
        let submission = self.submit_batch(&mut queue, Some(&mut receipt))?;
        drop(queue);
        Ok((submission, Box::new(WgpuReadback::start(self, chunks, receipt, submission)?)))
    }

    /// Waits for everything launched so far. Unlike `synchronize`, it allocates nothing and does not detect dropped
    /// work.
    fn finish_work(&self) -> Result<()> {
        let latest = self.flush(&mut *self.queue()?)?;
        self.driver.wait(latest)
    }

    /// Marks this backend as lost because of `cause`, and returns the error that every later call gives.
    fn fail(&self, cause: Error) -> Error {
        let failure = self.failure.get_or_init(|| match cause.kind() {
            ErrorKind::DeviceLost => cause,
            _ => self.driver.lost(&cause.to_string()).caused_by(cause),
        });
        failure.clone()
    }

    /// Calls `attempt`. If that runs out of memory, waits for the work in flight, which frees its staging buffers, and
    /// calls it again. So an op that has made its first launch can also make the rest.
    fn retry_with_freed_staging(&self, mut attempt: impl FnMut() -> Result<()>) -> Result<()> {
        match attempt() {
            Err(fault) if fault.is_out_of_memory() => self.finish_work().and_then(|()| attempt()),
            outcome => outcome,
        }
    }
}

impl Drop for Wgpu {
    fn drop(&mut self) {
        self.dropping = Some(DriverCall::new());
        if self.driver.is_app_owned {
            // Our waiting thread must not be left with the last handle on the app's device. The driver would be
            // destroyed on that thread, and would crash if the process exited meanwhile.
            self.driver.alarms.settle();
        } else if self.driver.release_new_buffers().is_ok() {
            // wgpu frees a buffer only once a poll has seen its work done, and nobody else may poll again.
            self.driver.drain(DROP_TIMEOUT);
        }
    }
}

impl Backend for Wgpu {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn keeps_memory_order(&self) -> bool {
        true
    }

    fn prefers_channels_last(&self, convolution: &Op) -> bool {
        Conv::suits_channels_last(convolution)
    }

    fn alloc(&self, bytes: u64) -> Result<Memory> {
        self.check_alive()?;
        // VERTEX lets an app draw from a tensor's buffer.
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST | BufferUsages::VERTEX;
        Ok(self.binder.adopt(self.driver.buffer(bytes, usage)?))
    }

    fn write(&self, memory: &Memory, data: &[u8]) -> Result<()> {
        let target = &self.binder.storage(memory, data.len() as u64)?.raw;
        let chunk_bytes = staging::MAX_BYTES as usize;
        for (chunk, offset) in data.chunks(chunk_bytes).zip((0..).step_by(chunk_bytes)) {
            // Without this wait, a large upload would hold staging buffers for all of its bytes at once.
            if offset > 0 {
                self.pace()?;
            }
            self.retry_with_freed_staging(|| {
                let mut queue = self.queue()?;
                self.make_room(&mut queue, 0, copy_work(chunk.len() as u64))?;
                let to = (target.clone(), offset);
                queue.batch.upload(&self.driver, &self.uploads, chunk, to)?;
                self.flush_if_full(&mut queue)
            })?;
        }
        Ok(())
    }

    fn read(&self, memory: &Memory, bytes: Range<u64>) -> Result<Box<dyn Readback>> {
        self.download(&self.binder.storage(memory, bytes.end)?.raw, bytes)
    }

    fn compile(&self, shader: &Arc<Shader>) -> Result<Executable> {
        self.check_alive()?;
        if self.portable {
            portable::check(shader)?;
        }
        let pipeline = self.driver.pipelines.get(&self.driver, shader)?;
        // The handle holds an `Arc<Pipeline>`, which `launch` clones into the batch.
        Ok(Executable::new(Arc::new(pipeline)))
    }

    fn work_budget(&self, program: &Executable) -> u64 {
        program.get::<Arc<Pipeline>>().map_or(self.limits.work_budget, |pipeline| self.budget_of(pipeline))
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
        // A launch uses up the same share of the batch's budget as of its pipeline's.
        let work = (dispatch.work as f64 * (self.limits.work_budget as f64 / self.budget_of(pipeline) as f64)) as u64;
        self.retry_with_freed_staging(|| {
            let group = self.binder.bind(&self.driver, pipeline, dispatch.bindings)?;
            let mut queue = self.queue()?;
            self.make_room(&mut queue, pipeline.uniform_bytes, work)?;
            let stamp = queue.timestamps.as_mut().map(|timestamps| timestamps.next(&self.driver)).transpose()?;
            queue.batch.launch(&self.driver, &self.uploads, pipeline, group, dispatch, stamp)?;
            queue.batch.charge(work);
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
        if queue.batch.is_empty() && queue.latest() <= self.verified.load(Ordering::Relaxed) {
            return Ok(());
        }
        let receipt = match Receipt::new(&self.driver, &self.downloads.receipts) {
            // There is no memory for a receipt. Wait without one; the next read verifies this work too.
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
        // Work in flight keeps its buffers alive. If the wait finds the device lost, the next call reports that.
        drop(self.finish_work().and_then(|()| self.driver.wait(self.driver.release_new_buffers()?)));
        self.binder.trim();
        self.uploads.trim(0);
        self.downloads.data.trim(0);
        // One receipt buffer is kept, so that `synchronize` needs no new memory.
        self.downloads.receipts.trim(1);
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let subgroups = self.driver.subgroups.get().copied().unwrap_or(Subgroups::Absent);
        let uploads = self.upload_memory.map(|memory| ("uploads", memory.into()));
        let matrices = self.driver.matrices.get().unwrap_or(&MatrixSupport::Absent);
        let trials = [
            ("subgroups", subgroups.to_string()),
            ("matrices", matrices.to_string()),
            ("F16", halves::describe(self).into()),
        ];
        let device = &self.driver.device;
        let compiler = dx12::compiler(&device.adapter_info(), device.features()).map(|it| ("compiler", it.into()));
        trials.into_iter().chain(compiler).chain(uploads).collect()
    }
}

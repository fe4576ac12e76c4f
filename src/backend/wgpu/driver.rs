//! A wgpu device and its queue, behind calls that return our errors where wgpu's would panic.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use wgpu::wgc;
use wgpu::wgc::device::WaitIdleError;
use wgpu::wgt::PollType;

use super::catch;
use super::exit::DriverCall;
use super::matrices::{self, MatrixSupport};
use super::pipeline::Pipelines;
use super::speed::SpeedMeter;
use super::subgroups::Subgroups;
use crate::backend::alarm::Alarms;
use crate::error::{ensure, error};
use crate::{Error, ErrorKind, Result};

/// The index of a submission. Indices start at 1, and submissions finish in order.
pub(super) type Submission = u64;

/// A wait is cut into slices of this length, so that the thread notices when another one has found the device lost.
const WAIT_SLICE: Duration = Duration::from_millis(250);
/// The slice on an app's device. wgpu holds a lock while it waits, and the app needs that lock to present a frame.
const SHARED_WAIT_SLICE: Duration = Duration::from_millis(1);

pub(super) struct Driver {
    pub device: wgpu::Device,
    pub limits: wgpu::Limits,
    pub pipelines: Pipelines,
    pub alarms: Alarms,
    pub speeds: SpeedMeter,
    /// Whether the app made the device and shares it through `open_wgpu`.
    pub is_app_owned: bool,
    /// Measured when the first backend is opened on this driver.
    pub subgroups: OnceLock<Subgroups>,
    pub matrices: OnceLock<MatrixSupport>,
    pub exact_halves: OnceLock<bool>,
    /// The same device and queue in wgpu-core, whose calls return an error for a lost device where wgpu's panic.
    core: Arc<wgc::device::Device>,
    queue: Arc<wgc::device::queue::Queue>,
    name: String,

    /// Why the device is lost, if wgpu reported that or the ledger found it.
    loss: Arc<OnceLock<String>>,
    /// The latest submission that a wait has seen finished.
    finished: AtomicU64,
}

impl Driver {
    /// Opens a device with the adapter's full limits, and with each optional feature that our shaders can use.
    pub fn open(adapter: &wgpu::Adapter) -> Result<Self> {
        use wgpu::Features;
        let _call = DriverCall::new();
        let subgroups = Features::SUBGROUP | Features::SUBGROUP_BARRIER;
        let types = Features::SHADER_F64 | Features::SHADER_F16 | matrices::feature_to_request(adapter);
        let optional = types | subgroups | Features::TIMESTAMP_QUERY | Features::PIPELINE_CACHE;
        let request = adapter.request_device(&wgpu::DeviceDescriptor {
            label: Some("wgtensor"),
            required_features: adapter.features() & optional,
            // SAFETY: the one experimental feature is cooperative matrices, whose loads and stores wgpu does not check
            // against bounds. The library's shaders are tested for that in checked mode, and users' kernels get checks of ours.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            required_limits: adapter.limits(),
            // The library pools tensors' buffers itself, so large blocks in wgpu's allocator would only hold memory
            // back.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        });
        let (device, queue) = pollster::block_on(request)
            .map_err(|cause| error!(DeviceUnavailable, "the driver made no device: {cause}").caused_by(cause))?;
        let driver = Self::on(device, &queue, false)?;
        let (on_loss, on_error) = (Arc::clone(&driver.loss), Arc::clone(&driver.loss));
        driver.device.set_device_lost_callback(move |_, text| drop(on_loss.set(text)));
        let key = driver.key();
        driver.device.on_uncaptured_error(Arc::new(move |fault| {
            // An error outside `guard` may have left any work undone, so it loses the device.
            if let Some(uncaught) = catch::offer(key, fault) {
                drop(on_error.set(explain(&uncaught)));
            }
        }));
        Ok(driver)
    }

    /// Identifies this device to [`catch`].
    fn key(&self) -> usize {
        Arc::as_ptr(&self.core).addr()
    }

    /// Wraps an existing device. It sets no error handler or lost callback, since those would replace the app's.
    pub fn on(device: wgpu::Device, queue: &wgpu::Queue, is_app_owned: bool) -> Result<Self> {
        let (Some(core), Some(queue)) = (device.as_core(), queue.as_core()) else {
            return Err(error!(DeviceUnavailable, "it is not a native wgpu device"));
        };
        ensure!(
            core.get_queue().is_some_and(|own| Arc::ptr_eq(&own, &queue)),
            InvalidArgument,
            "the queue is another device's; give the two that `request_device` returned together"
        );
        Ok(Self {
            limits: device.limits(),
            name: device.adapter_info().name,
            device,
            pipelines: Pipelines::default(),
            alarms: Alarms::default(),
            speeds: SpeedMeter::new(is_app_owned),
            core,
            queue,
            is_app_owned,
            subgroups: OnceLock::new(),
            matrices: OnceLock::new(),
            exact_halves: OnceLock::new(),
            loss: Arc::default(),
            finished: AtomicU64::new(0),
        })
    }

    pub fn check_alive(&self) -> Result<()> {
        match self.loss.get() {
            Some(cause) => Err(self.lost(cause)),
            None if self.core.is_valid() => Ok(()),
            None => Err(self.lost("the driver gave it up")),
        }
    }

    /// Treats the device as lost from now on, although wgpu still considers it valid.
    pub fn mark_lost(&self, cause: &str) {
        self.loss.get_or_init(|| cause.into());
    }

    pub fn lost(&self, cause: &str) -> Error {
        error!(DeviceLost, "the device {} is lost ({cause}); its tensors are gone, so open it again", self.name)
    }

    /// Runs wgpu calls, and returns the first error that they raise. `what` opens that error's message.
    pub fn guard<T>(&self, what: std::fmt::Arguments, calls: impl FnOnce() -> T) -> Result<T> {
        let _call = DriverCall::new();
        let (value, first) = match self.is_app_owned {
            true => catch::by_scopes(&self.device, calls),
            false => catch::by_handler(self.key(), calls),
        };
        // wgpu raises no error for a call on a lost device, so a loss needs its own check.
        self.check_alive()?;
        let Some(fault) = first else {
            return Ok(value);
        };
        let kind = match fault {
            wgpu::Error::OutOfMemory { .. } => ErrorKind::OutOfMemory,
            _ => ErrorKind::Kernel,
        };
        let message = format!("{what} on {}: {}", self.name, explain(&fault));
        Err(Error::new(kind, message).caused_by(fault))
    }

    /// Creates a buffer. One for uploads starts out mapped.
    pub fn buffer(&self, bytes: u64, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        self.guard(format_args!("cannot allocate {bytes} bytes"), || {
            self.device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: bytes,
                usage,
                mapped_at_creation: usage.contains(wgpu::BufferUsages::MAP_WRITE),
            })
        })
    }

    pub fn submit(&self, encode: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<Submission> {
        let submission = self.guard(format_args!("cannot submit work"), || {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encode(&mut encoder);
            self.queue.submit(&[encoder.finish().as_core()?])
        })?;
        submission.ok_or_else(|| self.lost("it took no submission"))
    }

    /// Makes an empty submission. wgpu keeps each new buffer alive, even an unused one, until a later submission
    /// finishes.
    pub fn release_new_buffers(&self) -> Result<Submission> {
        self.check_alive()?;
        self.submit(|_| {})
    }

    /// Leaks the queue of a lost device, so that the rest can be dropped. Dropping a queue waits for it, and wgpu
    /// aborts the process if a broken driver fails that wait.
    pub fn abandon(&self) {
        std::mem::forget(Arc::clone(&self.queue));
        // The poll frees the buffers of finished work, if the driver can still report which work has finished.
        drop(self.poll());
    }

    /// Runs the callbacks of finished work, without waiting.
    pub fn poll(&self) -> Result<()> {
        let _call = DriverCall::new();
        let outcome = self.core.poll(PollType::Poll);
        self.check_alive()?;
        outcome.map(drop).map_err(|cause| self.lost(&cause.to_string()))
    }

    /// Waits for a submission. On return, its mapping callbacks have run or are running on another thread.
    pub fn wait(&self, submission: Submission) -> Result<()> {
        let slice = if self.is_app_owned { SHARED_WAIT_SLICE } else { WAIT_SLICE };
        let started = Instant::now();
        loop {
            let _call = DriverCall::new();
            let outcome = self.core.poll(PollType::Wait { submission_index: Some(submission), timeout: Some(slice) });
            self.check_alive()?;
            match outcome {
                Ok(_) => break,
                Err(WaitIdleError::Timeout) => {}
                Err(cause) => return Err(self.lost(&cause.to_string())),
            }
        }
        self.note_finished(submission, started.elapsed());
        #[cfg(target_os = "linux")]
        super::exit::register_handler();
        Ok(())
    }

    /// Records that a submission has finished. `waited` is how long the host was blocked on it.
    pub fn note_finished(&self, submission: Submission, waited: Duration) {
        if self.finished.fetch_max(submission, Ordering::Relaxed) < submission {
            self.speeds.finish(submission, Instant::now(), waited);
        }
    }

    /// Waits up to `timeout` for all submitted work. It ignores errors, since it is called only on drop and at exit.
    pub fn drain(&self, timeout: Duration) {
        if self.check_alive().is_ok() {
            drop(self.core.poll(PollType::Wait { submission_index: None, timeout: Some(timeout) }));
        }
    }

    /// The sizes and types of cooperative matrices that the driver lists.
    pub fn matrix_shapes(&self) -> Vec<wgpu::CooperativeMatrixProperties> {
        self.core.adapter().cooperative_matrix_properties()
    }

    /// The length of one timestamp tick, in nanoseconds.
    pub fn timestamp_period(&self) -> f32 {
        self.queue.get_timestamp_period()
    }

    pub fn known_finished(&self, submission: Submission) -> bool {
        submission <= self.finished.load(Ordering::Relaxed)
    }
}

/// Joins an error's causes on one line. The error's own text is skipped, since it says "Validation Error" for anything.
fn explain(fault: &wgpu::Error) -> String {
    let causes = std::iter::successors(std::error::Error::source(fault), |cause| cause.source());
    let texts: Vec<String> = causes.map(ToString::to_string).collect();
    texts.join(": ")
}

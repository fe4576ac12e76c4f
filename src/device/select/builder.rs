//! The builder of a device that has its own options, and is not shared with the rest of the process.

use std::sync::Arc;

use super::opener::Opener;
use crate::Result;
use crate::backend::cpu::threads::Threads;
use crate::device::{Device, DevicePool, Fallback, Settings};
use crate::error::ensure;

/// Options for a [`Device`] that shares no stats, memory pool or limit with any other.
///
/// ```
/// let device = wgtensor::Device::builder().threads(2).memory_limit(1 << 30).auto()?;
/// # Ok::<(), wgtensor::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a builder does nothing until `auto`, `open` or `open_all` is called"]
pub struct DeviceBuilder {
    workers: Option<Workers>,
    memory_limit: Option<u64>,
    fallback: Option<Fallback>,
    tuned: Option<bool>,
    loose: bool,
    pub(super) allow_software: Option<bool>,
    pub(super) portable: bool,
    pub(super) tf32: bool,
    pub(super) bf16: bool,
    pub(super) cublas: Option<bool>,
    pub(super) replays_all: bool,
    pub(super) checked: bool,
}

#[derive(Clone, Debug)]
enum Workers {
    Count(usize),
    Pool(Arc<rayon::ThreadPool>),
}

impl DeviceBuilder {
    /// Computes on a pool of this many threads. With 1, all work stays on the calling thread.
    ///
    /// On a GPU they serve the ops that fall back. The default is the caller's current rayon pool. Rayon's global one
    /// follows `RAYON_NUM_THREADS`, or else the process's CPU affinity and cgroup quota.
    pub fn threads(mut self, count: usize) -> Self {
        self.workers = Some(Workers::Count(count));
        self
    }

    /// As [`Self::threads`], on a pool that the app already has.
    pub fn thread_pool(mut self, pool: Arc<rayon::ThreadPool>) -> Self {
        self.workers = Some(Workers::Pool(pool));
        self
    }

    /// The most bytes that its tensors and idle pooled buffers may take together.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Whether an op that the device cannot do runs on the CPU, which is the default, or fails.
    ///
    /// Under `WGTENSOR_REQUIRE_GPU=1` it always fails.
    pub fn fallback(mut self, policy: Fallback) -> Self {
        self.fallback = Some(policy);
        self
    }

    /// Whether software adapters count as GPUs. This overrides `WGTENSOR_ALLOW_SOFTWARE`.
    pub fn allow_software(mut self, allow: bool) -> Self {
        self.allow_software = Some(allow);
        self
    }

    /// With `false`, only the ops' WGSL definitions run.
    pub fn tuned(mut self, on: bool) -> Self {
        self.tuned = Some(on);
        self
    }

    /// With `true`, a GPU has only WebGPU's default limits, and no optional feature.
    pub fn portable(mut self, on: bool) -> Self {
        self.portable = on;
        self
    }

    /// With `true`, an F32 matmul, convolution or attention may round its inputs to TF32's 10 bits, to use tensor cores.
    ///
    /// It needs CUDA and a GPU from Ampere on. Other devices ignore it.
    pub fn tf32(mut self, on: bool) -> Self {
        self.tf32 = on;
        self
    }

    /// With `true`, an F32 matmul, convolution or attention may round its inputs to BF16's 7 bits, or to TF32's 10,
    /// whichever is faster. Sums and results stay F32.
    ///
    /// It needs CUDA and a GPU from Ampere on. Other devices ignore it.
    pub fn bf16(mut self, on: bool) -> Self {
        self.bf16 = on;
        self
    }

    /// With `false`, CUDA multiplies with this library's own kernels, and never loads cuBLAS.
    ///
    /// This overrides `WGTENSOR_CUBLAS`. Other devices ignore it.
    pub fn cublas(mut self, on: bool) -> Self {
        self.cublas = Some(on);
        self
    }

    /// With `true`, the CPU reports a shader's races and bad accesses. A GPU ignores it.
    pub fn checked(mut self, on: bool) -> Self {
        self.checked = on;
        self
    }

    /// For this crate's tests, and not supported: with `true`, the CPU runs a GPU's shaders with arithmetic as loose
    /// as WGSL allows.
    #[doc(hidden)]
    pub fn loose_for_tests(mut self, on: bool) -> Self {
        self.loose = on;
        self
    }

    /// Has CUDA launch even a single kernel as a graph from its second launch on, so that each op's tests cover graphs.
    #[doc(hidden)]
    pub fn replay_all_for_tests(mut self, on: bool) -> Self {
        self.replays_all = on;
        self
    }

    /// Chooses as [`Device::auto`] does.
    pub fn auto(self) -> Result<Device> {
        Opener::own(self)?.auto()
    }

    /// Chooses as [`Device::open`] does.
    pub fn open(self, selector: &str) -> Result<Device> {
        Opener::own(self)?.open(selector)
    }

    /// Chooses as [`DevicePool::all`] does. Each device gets these options, and they share any threads.
    pub fn open_all(self) -> Result<DevicePool> {
        DevicePool::new(Opener::own(self)?.every_gpu()?)
    }

    /// Computes on the app's own wgpu device, so that [`Tensor::to_wgpu_buffer`](crate::Tensor::to_wgpu_buffer) can be drawn from.
    ///
    /// It keeps within the device's limits and features, which must be `Limits::downlevel_defaults()` or better, and
    /// leaves its error handler and lost callback alone.
    #[cfg(feature = "wgpu-31")]
    pub fn open_wgpu(self, device: wgpu::Device, queue: wgpu::Queue) -> Result<Device> {
        Opener::own(self)?.share(device, &queue).map_err(|fault| fault.within("open_wgpu"))
    }

    /// Converts the options to settings, which starts the threads that [`Self::threads`] asked for.
    pub(super) fn settings(&self) -> Result<Settings> {
        let defaults = Settings::default();
        let threads = match &self.workers {
            None => Threads::Current,
            Some(Workers::Pool(pool)) => Threads::Pool(Arc::clone(pool)),
            Some(Workers::Count(count)) => {
                ensure!(
                    *count > 0,
                    InvalidArgument,
                    "threads: 0 threads cannot compute; give 1 or more, or leave it out to use every core"
                );
                Threads::with_count(*count)?
            }
        };
        Ok(Settings {
            memory_limit: self.memory_limit,
            fallback: self.fallback.unwrap_or(defaults.fallback),
            tuned: self.tuned.unwrap_or(defaults.tuned),
            loose: self.loose,
            threads,
            ..defaults
        })
    }
}

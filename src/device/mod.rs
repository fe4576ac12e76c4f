//! A [`Device`] is a backend with its own options, memory pool and counters. This module adds what all backends share:
//! selection, allocation, transfers, index checks, the CPU fallback and tracing.

mod dry_run;
mod fallback;
mod forced;
#[cfg(feature = "wgpu-31")]
mod interop;
mod launch;
mod memory;
mod pool;
mod programs;
mod row;
mod run;
mod select;
mod stats;
mod status;
mod trace;
mod transfer;
mod trial;
mod weights;
mod workspace;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, OnceLock};

pub use fallback::Fallback;
pub(crate) use forced::Purpose;
pub(crate) use launch::Argument;
pub(crate) use memory::Buffer;
pub use pool::{DevicePool, Lease, Replicas};
pub(crate) use run::Waiting;
pub use select::{Api, ApiDiagnosis, DeviceBuilder, DeviceInfo, DeviceKind, Diagnosis, devices, diagnose};
pub use select::{escape_controls, escape_controls_with};
pub use stats::Stats;
pub use trace::{DeclinedFusion, Event, Trace};
pub(crate) use transfer::Download;

use crate::Result;
use crate::backend::Backend;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::threads::Threads;
use crate::backend::cpu::{Cpu, Mode};
use crate::op::Variant;

/// Somewhere to compute: a GPU through one API, or the CPU. Clones are cheap, and are the same device.
///
/// ```
/// let device = wgtensor::Device::auto()?;
/// println!("{device}: {}", device.reason());
/// # Ok::<(), wgtensor::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    core: Arc<Core>,
    reason: Arc<str>,
    /// Set only on the handles that try a candidate of the tuning table, or make a dry run.
    forced: Option<Arc<forced::Forced>>,
}

/// The state that all clones of a device share.
struct Core {
    info: DeviceInfo,
    backend: Box<dyn Backend>,
    settings: Settings,
    pool: Arc<memory::Pool>,
    packed_copies: workspace::PackedCopies,
    programs: programs::Programs,
    rows: row::Rows,
    counters: stats::Counters,
    recorders: trace::Recorders,
    /// The CPU device that runs the ops that this device cannot. It is made on the first fallback.
    fallback_cpu: OnceLock<Device>,
    /// The ops whose fallback has been logged, each with its cause, so that each is logged once.
    logged_fallbacks: Mutex<HashSet<(&'static str, fallback::Obstacle)>>,
}

/// The builder's options that apply to any backend. Those for one backend alone go straight to it.
#[derive(Clone)]
pub(crate) struct Settings {
    pub memory_limit: Option<u64>,
    pub fallback: Fallback,
    pub tuned: bool,
    /// Where the CPU backend computes. On a GPU device, these threads run the fallbacks.
    pub threads: Threads,
    pub isa: Isa,
    pub loose: bool,
    pub row: row::RowOptions,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            memory_limit: None,
            fallback: Fallback::Allow,
            tuned: true,
            threads: Threads::Current,
            isa: Isa::best(),
            loose: false,
            row: row::RowOptions::default(),
        }
    }
}

impl Settings {
    fn cpu_mode(&self, checked: bool) -> Mode {
        match (checked, self.tuned) {
            (true, _) => Mode::Checked,
            (false, _) if self.loose => Mode::Loose,
            (false, true) => Mode::Tuned,
            (false, false) => Mode::Untuned,
        }
    }
}

impl Device {
    fn new(info: DeviceInfo, backend: Box<dyn Backend>, settings: Settings) -> Self {
        let core = Core {
            pool: Arc::new(memory::Pool::new(settings.memory_limit, info.api == Api::Cpu)),
            info,
            backend,
            settings,
            packed_copies: workspace::PackedCopies::default(),
            programs: programs::Programs::new(),
            rows: row::Rows::default(),
            counters: stats::Counters::default(),
            recorders: trace::Recorders::default(),
            fallback_cpu: OnceLock::new(),
            logged_fallbacks: Mutex::default(),
        };
        Self { core: Arc::new(core), reason: "".into(), forced: None }
    }

    fn new_cpu(settings: Settings, checked: bool) -> Self {
        let backend = Cpu::new(settings.threads.clone(), settings.cpu_mode(checked)).with_isa(settings.isa);
        Self::new(DeviceInfo::cpu(settings.isa), Box::new(backend), settings)
    }

    #[cfg(test)]
    pub(crate) fn with_backend(backend: Box<dyn Backend>) -> Self {
        Self::new(DeviceInfo::cpu(Isa::best()), backend, Settings::default())
    }

    /// Another handle on the same device, with a different [`Self::reason`].
    fn with_reason(&self, reason: String) -> Self {
        Self { core: self.core.clone(), reason: reason.into(), forced: None }
    }

    /// What the device is.
    pub fn info(&self) -> &DeviceInfo {
        &self.core.info
    }

    /// Why this device was chosen and no other, in words for a log or a bug report.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Waits for all launched work. Deferred elementwise ops are not launched yet: see
    /// [`Tensor::eval`](crate::Tensor::eval).
    pub fn synchronize(&self) -> Result<()> {
        self.core.backend.synchronize()
    }

    /// Gives back the memory that is kept for reuse, the packed copies of weights, and the compiled shaders.
    ///
    /// Each op then compiles its shader again at its next run. Between the steps of a loop, use [`Self::trim_memory`].
    pub fn trim(&self) {
        Variant::forget_shaders();
        for device in std::iter::once(self).chain(self.core.fallback_cpu.get()) {
            device.core.programs.clear();
            device.core.backend.forget_programs();
        }
        self.trim_memory();
    }

    /// As [`Self::trim`], but it keeps the compiled shaders, of which there is a bounded number.
    pub fn trim_memory(&self) {
        self.core.packed_copies.drop_all();
        self.core.pool.trim();
        self.core.backend.trim();
        if let Some(cpu) = self.core.fallback_cpu.get() {
            cpu.trim_memory();
        }
    }

    /// Runs `work`, while another thread loads what the backend's first matmul would otherwise wait for.
    pub(crate) fn while_preparing_for_matmul<T>(&self, work: impl FnOnce() -> T) -> T {
        std::thread::scope(|scope| {
            if let Some(load) = self.core.backend.matmul_loader().filter(|_| self.core.settings.tuned) {
                // If the thread does not start, the first matmul does the loading.
                drop(std::thread::Builder::new().spawn_scoped(scope, load));
            }
            work()
        })
    }

    /// The most buffers that one launch can have.
    pub(crate) fn max_bindings(&self) -> usize {
        self.core.backend.limits().max_bindings
    }

    /// The most bytes that a shader sees of one buffer.
    pub(crate) fn max_binding_bytes(&self) -> u64 {
        self.core.backend.limits().max_binding_bytes
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        self.core.backend.check_alive()
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.core, &other.core)
    }
}

impl Eq for Device {}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{} ({})", self.info().selector, self.info().name))
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Device({self})")
    }
}

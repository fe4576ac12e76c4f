//! One GPU's primary context, which all our devices on that GPU share with the app's other CUDA code.
//!
//! Every driver call goes through [`Context`], which makes the context current for the call and decides whether a
//! failure loses the device. The context is retained once and never released, since drivers crash when that happens at
//! exit.

use std::ffi::c_int;
use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys::CUctx_st;

use super::code::Code;
use super::exit::{self, ExitGuard};
use super::gpus::{self, Gpu};
use super::kernel::Module;
use super::memo::Memo;
use super::nvrtc::{self, Nvrtc};
use super::probe::{self, Driver, Functions};
use super::tuned::trial::Trials;
use crate::backend::alarm::Alarms;
use crate::error::error;
use crate::sync::lock;
use crate::{Error, Result};

/// A pointer from the driver, whose objects any thread may use.
pub(super) struct Raw<T>(pub *mut T);

// SAFETY: the pointer is a handle, or pinned memory, that CUDA does not tie to the thread that made it. Whichever
// thread uses it first makes the context current.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: sharing a `Raw` only lets threads copy the pointer. The driver's API is thread-safe, and the one handle that
// needs exclusive use, cuBLAS's, is kept in a mutex.
unsafe impl<T> Sync for Raw<T> {}

/// The state of one GPU that lasts for the whole process.
pub(super) struct Primary {
    pub driver: &'static Driver,
    pub gpu: &'static Gpu,
    pub nvrtc: Arc<Nvrtc>,
    /// The architecture that kernels are compiled for, such as 75 for sm_75.
    pub architecture: c_int,
    /// The loaded modules, keyed by their source.
    pub modules: Memo<String, Arc<Module>>,
    pub alarms: Alarms,
    pub trials: Trials,
    raw: Raw<CUctx_st>,
}

/// One generation of a primary context, which lasts until the next fatal failure. That failure loses every device that
/// was opened on this generation.
pub(super) struct Context {
    primary: &'static Primary,
    failure: OnceLock<Error>,
}

impl Deref for Context {
    type Target = Primary;

    fn deref(&self) -> &Primary {
        self.primary
    }
}

/// Keeps the context current on this thread. Dropping it restores the context that the caller had.
pub(super) struct ContextGuard {
    functions: &'static Functions,
    _exit_guard: ExitGuard,
    _this_thread: PhantomData<*const ()>,
}

impl Primary {
    fn retain(ordinal: usize) -> Result<Self> {
        let _exit_guard = ExitGuard::new()?;
        let driver = probe::driver()?;
        let gpu = gpus::gpus()?
            .get(ordinal)
            .ok_or_else(|| error!(DeviceUnavailable, "CUDA does not list a GPU {ordinal}"))?;
        // NVRTC is chosen first, since a context that we could not use would still take hundreds of megabytes.
        let (nvrtc, architecture) = nvrtc::choose(gpu.capability, driver.version)?;
        log::debug!("{} gets sm_{architecture} kernels from {nvrtc}", gpu.adapter.name);
        let mut raw = null_mut();
        // SAFETY: `gpu.raw` came from this driver's `cuDeviceGet`, and `raw` is a valid place for the handle.
        unsafe { (driver.functions.cuDevicePrimaryCtxRetain)(&mut raw, gpu.raw) }.check_start(driver.path)?;
        exit::register_handler();
        let (modules, alarms) = (Memo::new(), Alarms::default());
        Ok(Self { driver, gpu, nvrtc, architecture, modules, alarms, trials: Trials::new(), raw: Raw(raw) })
    }
}

impl Context {
    /// The context of the GPU with this ordinal. After a failure, it starts a new generation if the driver works again.
    pub fn of(ordinal: usize) -> Result<&'static Self> {
        static LATEST: Memo<usize, Arc<Mutex<&'static Context>>> = Memo::new();
        let latest = LATEST.get_or_make(&ordinal, || {
            let primary = Box::leak(Box::new(Primary::retain(ordinal)?));
            Ok(Arc::new(Mutex::new(&*Box::leak(Box::new(Self::on(primary))))))
        })?;
        let mut latest = lock(&latest);
        if let Err(failure) = latest.check_alive() {
            let fresh = Self::on(latest.primary);
            fresh.probe().map_err(|_| failure)?;
            *latest = Box::leak(Box::new(fresh));
        }
        Ok(*latest)
    }

    fn on(primary: &'static Primary) -> Self {
        Self { primary, failure: OnceLock::new() }
    }

    /// Fails if a kernel has crashed, since the driver then fails every call on the context.
    fn probe(&self) -> Result<()> {
        let mut event = null_mut();
        // SAFETY: `event` is a valid place for the handle, which is destroyed only if it was created, and never used
        // again.
        self.call("making an event", |driver| unsafe {
            match (driver.cuEventCreate)(&mut event, 0) {
                Code::SUCCESS => (driver.cuEventDestroy_v2)(event),
                failure => failure,
            }
        })
    }

    /// Makes the context current on this thread, unless the device is lost.
    pub fn bind(&self) -> Result<ContextGuard> {
        self.check_alive()?;
        self.bind_even_if_lost()
    }

    /// As [`Self::bind`], for freeing resources. A context that we gave up after one failed call may still free them.
    pub fn bind_even_if_lost(&self) -> Result<ContextGuard> {
        let (_exit_guard, functions) = (ExitGuard::new()?, &self.primary.driver.functions);
        // SAFETY: `raw` is a retained primary context that is never released, so it is still valid.
        self.check("making its context current", unsafe { (functions.cuCtxPushCurrent_v2)(self.raw.0) })?;
        Ok(ContextGuard { functions, _exit_guard, _this_thread: PhantomData })
    }

    /// Makes one driver call with the context current, and [checks](Self::check) its code. `doing` names the call in an
    /// error.
    pub fn call(&self, doing: impl Display, call: impl FnOnce(&Functions) -> Code) -> Result<()> {
        self.check(doing, self.with_current(call)?)
    }

    /// As [`Self::call`], for a call that only creates a resource. [`Self::check_acquired`] judges its code.
    pub fn acquire(&self, doing: impl Display, call: impl FnOnce(&Functions) -> Code) -> Result<()> {
        self.check_acquired(doing, self.with_current(call)?)
    }

    /// A failure to create a resource leaves queued work and tensors intact, so only a fatal code loses the device
    /// here. A fatal code that we do not know of is returned again by the next launch or wait.
    pub fn check_acquired(&self, doing: impl Display, code: Code) -> Result<()> {
        if matches!(code, Code::SUCCESS | Code::OUT_OF_MEMORY) || code.is_capture() || code.is_fatal() {
            return self.check(doing, code);
        }
        Err(error!(DeviceUnavailable, "{} failed in {doing}: {code}", self.gpu.adapter.name)
            .with_fix("its tensors are whole, so try again, and see whether a sandbox or a limit forbids the call"))
    }

    pub fn call_even_if_lost(&self, doing: &str, call: impl FnOnce(&Functions) -> Code) -> Result<()> {
        let guard = self.bind_even_if_lost()?;
        self.check(doing, call(guard.functions))
    }

    /// Runs `call` with the context current, and leaves its result for the caller to check.
    pub fn with_current<T>(&self, call: impl FnOnce(&Functions) -> T) -> Result<T> {
        let guard = self.bind()?;
        Ok(call(guard.functions))
    }

    /// Turns a code into an error. Any failure loses the device, except for lack of memory or a graph capture.
    ///
    /// Any call may report an earlier kernel's crash, after which the driver fails every call on this context. If a
    /// launch, a copy or a wait fails for another reason, we cannot tell which work was done.
    pub fn check(&self, doing: impl Display, code: Code) -> Result<()> {
        let name = &self.gpu.adapter.name;
        match code {
            Code::SUCCESS => Ok(()),
            Code::OUT_OF_MEMORY => Err(error!(OutOfMemory, "{name} failed in {doing}: {code}")),
            _ if code.is_capture() => Err(error!(
                Unsupported,
                "{name} failed in {doing}: {code}; try again once the program has captured its CUDA graph"
            )),
            _ => {
                let lost = || {
                    error!(
                        DeviceLost,
                        "{name} was lost in {doing}: {code}; open it again with `Device::auto()`, which takes the next \
                         choice if CUDA cannot use it until the program is restarted"
                    )
                };
                Err(self.failure.get_or_init(lost).clone())
            }
        }
    }

    pub fn check_alive(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        let mut popped = null_mut();
        // SAFETY: the guard is not `Send`, so this thread pushed the context that it now pops, and `popped` is a valid
        // place for the handle. A failure is ignored here, since the next call reports it too.
        let _ = unsafe { (self.functions.cuCtxPopCurrent_v2)(&mut popped) };
    }
}

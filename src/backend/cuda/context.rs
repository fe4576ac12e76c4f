//! One GPU's primary context, which every device on it shares with the app's other CUDA code.
//!
//! It is retained once and never released: drivers crash when that happens at exit.

use std::ffi::c_int;
use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys::CUctx_st;

use super::code::Code;
use super::exit::{self, Pass};
use super::gpus::{self, Gpu};
use super::kernel::Module;
use super::memo::Memo;
use super::nvrtc::{self, Nvrtc};
use super::probe::{self, Driver, Functions};
use crate::backend::alarm::Alarms;
use crate::error::error;
use crate::sync::lock;
use crate::{Error, Result};

/// A pointer from the driver, whose objects any thread may use.
pub(super) struct Raw<T>(pub *mut T);

// SAFETY: the driver is thread-safe, and ties none of these to a thread.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<T> {}

pub(super) struct Primary {
    pub driver: &'static Driver,
    pub gpu: &'static Gpu,
    pub nvrtc: Arc<Nvrtc>,
    pub architecture: c_int,
    /// By source.
    pub modules: Memo<String, Arc<Module>>,
    pub alarms: Alarms,
    raw: Raw<CUctx_st>,
}

/// A primary context up to its next failure, which loses every device that was opened before it.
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

/// The context is current on this thread while it lives, and then the caller's own is again.
pub(super) struct Guard {
    functions: &'static Functions,
    _pass: Pass,
    _this_thread: PhantomData<*const ()>,
}

impl Primary {
    fn retain(ordinal: usize) -> Result<Self> {
        let _pass = Pass::new()?;
        let driver = probe::driver()?;
        let gpu = gpus::gpus()?
            .get(ordinal)
            .ok_or_else(|| error!(DeviceUnavailable, "CUDA does not list a GPU {ordinal}"))?;
        // First, since a context that cannot be used would still take hundreds of megabytes.
        let (nvrtc, architecture) = nvrtc::choose(gpu.capability, driver.version)?;
        log::debug!("{} gets sm_{architecture} kernels from {nvrtc}", gpu.adapter.name);
        let mut raw = null_mut();
        // SAFETY: the device is the driver's own, and it writes one handle.
        gpus::check(driver, unsafe { (driver.functions.cuDevicePrimaryCtxRetain)(&mut raw, gpu.raw) })?;
        exit::go_first();
        let (modules, alarms) = (Memo::new(), Alarms::default());
        Ok(Self { driver, gpu, nvrtc, architecture, modules, alarms, raw: Raw(raw) })
    }
}

impl Context {
    /// The context of the driver's GPU with this ordinal. After a failure it is a new one, if the driver works again.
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
        // SAFETY: it writes one handle, which nothing else gets.
        self.call("making an event", |driver| unsafe {
            match (driver.cuEventCreate)(&mut event, 0) {
                Code::SUCCESS => (driver.cuEventDestroy_v2)(event),
                failure => failure,
            }
        })
    }

    pub fn bind(&self) -> Result<Guard> {
        self.check_alive()?;
        self.bind_even_if_lost()
    }

    /// For giving things back: a context that was lost by one failed call may still take them.
    pub fn bind_even_if_lost(&self) -> Result<Guard> {
        let (pass, functions) = (Pass::new()?, &self.primary.driver.functions);
        // SAFETY: the context is never released.
        self.check("making its context current", unsafe { (functions.cuCtxPushCurrent_v2)(self.raw.0) })?;
        Ok(Guard { functions, _pass: pass, _this_thread: PhantomData })
    }

    /// Makes one call with the context current. `doing` names it in an error.
    pub fn call(&self, doing: impl Display, call: impl FnOnce(&Functions) -> Code) -> Result<()> {
        self.check(doing, self.ask(call)?)
    }

    /// As [`Self::call`], for a call that only asks for a new resource: see [`Self::check_acquired`].
    pub fn acquire(&self, doing: impl Display, call: impl FnOnce(&Functions) -> Code) -> Result<()> {
        self.check_acquired(doing, self.ask(call)?)
    }

    /// A refused resource leaves the queued work and the tensors whole, so only a fatal code loses the device here.
    /// One that is fatal and new to us comes again at the next launch or wait.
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

    /// As [`Self::call`], for the caller to judge the result.
    pub fn ask<T>(&self, call: impl FnOnce(&Functions) -> T) -> Result<T> {
        let guard = self.bind()?;
        Ok(call(guard.functions))
    }

    /// Any call may report an earlier kernel's crash, after which the driver fails every call on this context. And if a
    /// launch, a copy or a wait fails for another reason, nobody knows which work was done.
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

impl Drop for Guard {
    fn drop(&mut self) {
        let mut popped = null_mut();
        // SAFETY: this thread pushed the context. A failure shows in the next call too.
        let _ = unsafe { (self.functions.cuCtxPopCurrent_v2)(&mut popped) };
    }
}

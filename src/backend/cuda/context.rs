//! One GPU's primary context, which every device on it shares with the app's other CUDA code.
//!
//! It is retained once and never released: drivers crash when that happens at exit.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUctx_st;

use super::code::Code;
use super::exit::{self, Pass};
use super::gpus::{self, Gpu};
use super::kernel::Kernel;
use super::memo::Memo;
use super::nvrtc::{self, Nvrtc};
use super::probe::{self, Driver, Functions};
use crate::backend::alarm::Alarms;
use crate::error::error;
use crate::{Error, Result};

/// A pointer from the driver, whose objects any thread may use.
pub(super) struct Raw<T>(pub *mut T);

// SAFETY: the driver is thread-safe, and ties none of these to a thread.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<T> {}

pub(super) struct Context {
    pub driver: &'static Driver,
    pub gpu: &'static Gpu,
    pub nvrtc: Arc<Nvrtc>,
    pub architecture: c_int,
    /// By source.
    pub kernels: Memo<String, Arc<Kernel>>,
    pub alarms: Alarms,
    raw: Raw<CUctx_st>,
    failure: OnceLock<Error>,
}

/// The context is current on this thread while it lives, and then the caller's own is again.
pub(super) struct Guard {
    functions: &'static Functions,
    _pass: Pass,
    _this_thread: PhantomData<*const ()>,
}

impl Context {
    /// The context of the driver's GPU with this ordinal.
    pub fn of(ordinal: usize) -> Result<&'static Self> {
        static CONTEXTS: Memo<usize, &'static Context> = Memo::new();
        CONTEXTS.get_or_make(&ordinal, || Ok(Box::leak(Box::new(Self::retain(ordinal)?))))
    }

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
        Ok(Self {
            driver,
            gpu,
            nvrtc,
            architecture,
            kernels: Memo::new(),
            alarms: Alarms::default(),
            raw: Raw(raw),
            failure: OnceLock::new(),
        })
    }

    pub fn bind(&self) -> Result<Guard> {
        self.check_alive()?;
        let (pass, functions) = (Pass::new()?, &self.driver.functions);
        // SAFETY: the context is never released.
        self.check("making its context current", unsafe { (functions.cuCtxPushCurrent_v2)(self.raw.0) })?;
        Ok(Guard { functions, _pass: pass, _this_thread: PhantomData })
    }

    /// Makes one call with the context current. `doing` names it in an error.
    pub fn call(&self, doing: &str, call: impl FnOnce(&Functions) -> Code) -> Result<()> {
        self.check(doing, self.ask(call)?)
    }

    /// As [`Self::call`], for the caller to judge the result.
    pub fn ask<T>(&self, call: impl FnOnce(&Functions) -> T) -> Result<T> {
        let guard = self.bind()?;
        Ok(call(guard.functions))
    }

    /// Any call may report an earlier kernel's crash, after which the driver fails every call on this context.
    pub fn check(&self, doing: &str, code: Code) -> Result<()> {
        let name = &self.gpu.adapter.name;
        match code {
            Code::SUCCESS => Ok(()),
            Code::OUT_OF_MEMORY => {
                Err(error!(OutOfMemory, "{name} failed in {doing}: {code}; drop some tensors, or use a smaller batch"))
            }
            _ if code.is_capture() => Err(error!(
                Unsupported,
                "{name} failed in {doing}: {code}; try again once the program has captured its CUDA graph"
            )),
            _ => {
                let lost = || {
                    error!(
                        DeviceLost,
                        "{name} was lost in {doing}: {code}; CUDA cannot use it again until the program \
                         is restarted, so go on with `Device::auto()`"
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

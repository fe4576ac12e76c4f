//! From CUDA C to a function on one GPU, compiling only what neither cache has.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunc_st, CUfunction, CUmod_st};

use super::cache;
use super::code::Code;
use super::context::{Context, Raw};
use super::emit::OPTIONS;
use super::memo::Memo;
use super::probe::Functions;
use super::stream::{Garbage, Stream};
use crate::Result;
use crate::error::error;

/// By all that they depend on. GPUs of one kind share these.
static CUBINS: Memo<String, Arc<[u8]>> = Memo::new();

/// A loaded cubin with one function. Dropping it unloads it, so a stream launches it only through a [`Kernel`].
pub(super) struct Module {
    context: &'static Context,
    raw: Raw<CUmod_st>,
    function: Raw<CUfunc_st>,
}

/// One stream's hold on a module, which lasts until that stream has finished its launches.
pub(super) struct Kernel {
    /// For messages.
    pub name: String,
    module: Arc<Module>,
    stream: Arc<Stream>,
}

impl Kernel {
    /// The function `entry` of `source`, which has no other.
    pub fn new(stream: &Arc<Stream>, name: &str, entry: &str, source: &str) -> Result<Self> {
        Ok(Self { name: name.into(), module: stream.context.module(name, entry, source)?, stream: Arc::clone(stream) })
    }

    pub fn function(&self) -> CUfunction {
        self.module.function.0
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        self.stream.discard(Garbage::Module(Arc::clone(&self.module)));
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: each stream that launched its function has waited for that work before letting go of it.
        let unload = |driver: &Functions| unsafe { (driver.cuModuleUnload)(self.raw.0) };
        drop(self.context.call_even_if_lost("unloading a kernel", unload));
    }
}

impl Context {
    /// Empties the caches in memory. A module is unloaded once no stream holds it either.
    pub fn forget_modules(&self) {
        self.modules.clear();
        CUBINS.clear();
    }

    fn module(&'static self, name: &str, entry: &str, source: &str) -> Result<Arc<Module>> {
        self.modules.get_or_make(source, || {
            crate::kernel::dump(name, "cu", source);
            let key = self.key(source);
            let mut loaded = None;
            let cubin = CUBINS.get_or_make(key.as_str(), || {
                if let Some(cubin) = cache::read(&key)
                    && let Ok(module) = self.load(name, entry, &cubin)
                {
                    loaded = Some(module);
                    return Ok(cubin.into());
                }
                let cubin = self.nvrtc.compile(name, source, self.architecture)?;
                cache::write(&key, &cubin);
                Ok(cubin.into())
            })?;
            loaded.map_or_else(|| self.load(name, entry, &cubin), Ok)
        })
    }

    /// NVRTC does not tell its patch level, so its file's size stands for that.
    fn key(&self, source: &str) -> String {
        let nvrtc = &self.nvrtc;
        let size = nvrtc.path.metadata().map_or(0, |file| file.len());
        format!("NVRTC {} of {size} bytes, sm_{}, {OPTIONS:?}\n{source}", nvrtc.version, self.architecture)
    }

    fn load(&'static self, name: &str, entry: &str, cubin: &[u8]) -> Result<Arc<Module>> {
        let entry = CString::new(entry).map_err(|_| error!(Kernel, "{name}: its name has a NUL in it"))?;
        // The driver reads the ELF's fields in place.
        let mut image = vec![0u64; cubin.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut image)[..cubin.len()].copy_from_slice(cubin);
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the image is a whole cubin from NVRTC, and the driver copies it.
        let code = self.ask(|driver| unsafe {
            match (driver.cuModuleLoadData)(&mut module, image.as_ptr().cast()) {
                Code::SUCCESS => (driver.cuModuleGetFunction)(&mut function, module, entry.as_ptr()),
                failure => failure,
            }
        })?;
        if code.is_refusal() {
            let (driver, architecture, nvrtc) = (self.driver.version, self.architecture, &self.nvrtc);
            return Err(error!(
                Kernel,
                "{name}: the driver, which is for CUDA {driver}, refuses an sm_{architecture} kernel from {nvrtc}: {code}"
            )
            .with_fix("update the driver, or install the NVRTC of its version"));
        }
        self.check_acquired("loading a kernel", code)?;
        Ok(Arc::new(Module { context: self, raw: Raw(module), function: Raw(function) }))
    }
}

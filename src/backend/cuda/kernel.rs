//! Turns CUDA C into a function that is loaded on one GPU.
//!
//! A source is looked up among the GPU's loaded modules, then the process's cubins, then the cubins on disk. NVRTC
//! compiles it only if all three miss.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{CUfunc_st, CUfunction, CUfunction_attribute, CUmod_st};

use super::code::Code;
use super::context::{Context, Raw};
use super::emit::OPTIONS;
use super::memo::Memo;
use super::overlap;
use super::probe::Functions;
use super::stream::{Garbage, Stream};
use crate::Result;
use crate::backend::code_cache::CodeCache;
use crate::error::error;

/// Compiled cubins, keyed by [`Context::key`]. GPUs of the same architecture share them.
static CUBINS: Memo<String, Arc<[u8]>> = Memo::new();
static CUBIN_FILES: CodeCache = CodeCache::new("cubins-1", "cubin");

/// A loaded cubin with one function. Dropping it unloads it, so a stream launches it only through a [`LoadedKernel`].
pub(super) struct Module {
    context: &'static Context,
    raw: Raw<CUmod_st>,
    function: Raw<CUfunc_st>,
    /// No other module of this process has had, or will have, the same.
    pub id: u64,
    /// Whether the kernel begins with [`overlap`]'s wait.
    pub may_start_early: bool,
}

/// A stream's reference to a module. It keeps the module loaded until the stream has finished its launches.
pub(super) struct LoadedKernel {
    /// The name that error messages use.
    pub name: String,
    /// The dynamic shared memory that each launch gives a block.
    pub shared_bytes: u32,
    pub module: Arc<Module>,
    stream: Arc<Stream>,
}

impl LoadedKernel {
    /// Compiles and loads `source`, whose only kernel is named `entry`.
    pub fn new(stream: &Arc<Stream>, name: &str, entry: &str, source: &str) -> Result<Self> {
        let with_wait = stream.overlaps_kernels.then(|| overlap::with_wait(source)).flatten();
        let module = stream.context.module(name, entry, with_wait.as_deref().unwrap_or(source), with_wait.is_some())?;
        Ok(Self { name: name.into(), shared_bytes: 0, module, stream: Arc::clone(stream) })
    }

    /// Gives each block `bytes` of dynamic shared memory. Devices share a module, so a source must always get the same.
    pub fn with_shared_memory(mut self, bytes: u32) -> Result<Self> {
        if bytes > 0 {
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: `self` keeps the function's module loaded.
            let allow = |driver: &Functions| unsafe {
                (driver.cuFuncSetAttribute)(self.module.function(), attribute, bytes as i32)
            };
            self.stream.context.acquire("giving a kernel its shared memory", allow)?;
        }
        self.shared_bytes = bytes;
        Ok(self)
    }
}

impl Module {
    pub fn function(&self) -> CUfunction {
        self.function.0
    }
}

impl Drop for LoadedKernel {
    fn drop(&mut self) {
        self.stream.discard(Garbage::Module(Arc::clone(&self.module)));
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is loaded, and none of its launches is pending: a stream releases its reference only after
        // it has waited for its work.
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

    fn module(&'static self, name: &str, entry: &str, source: &str, may_start_early: bool) -> Result<Arc<Module>> {
        self.modules.get_or_make(source, || {
            crate::kernel::dump(name, "cu", source);
            let key = self.key(source);
            let mut loaded = None;
            let cubin = CUBINS.get_or_make(key.as_str(), || {
                if let Some(cubin) = CUBIN_FILES.read(&key)
                    && let Ok(module) = self.load(name, entry, &cubin, may_start_early)
                {
                    loaded = Some(module);
                    return Ok(cubin.into());
                }
                let cubin = self.nvrtc.compile(name, source, self.architecture)?;
                CUBIN_FILES.write(&key, &cubin);
                Ok(cubin.into())
            })?;
            loaded.map_or_else(|| self.load(name, entry, &cubin, may_start_early), Ok)
        })
    }

    /// Everything that a cubin depends on. NVRTC does not report its patch level, so its file's size is used for that.
    fn key(&self, source: &str) -> String {
        let nvrtc = &self.nvrtc;
        let size = nvrtc.path.metadata().map_or(0, |file| file.len());
        format!("NVRTC {} of {size} bytes, sm_{}, {OPTIONS:?}\n{source}", nvrtc.version, self.architecture)
    }

    fn load(&'static self, name: &str, entry: &str, cubin: &[u8], may_start_early: bool) -> Result<Arc<Module>> {
        let entry = CString::new(entry).map_err(|_| error!(Kernel, "{name}: its name has a NUL in it"))?;
        // The driver reads the ELF's fields in place, so the image must be aligned to 8 bytes.
        let mut image = vec![0u64; cubin.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut image)[..cubin.len()].copy_from_slice(cubin);
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the image is a complete cubin, from NVRTC or from a cache file whose checksum matched, and the driver
        // copies it. `entry` ends in a NUL, and the module is used only if it was loaded.
        let code = self.with_current(|driver| unsafe {
            let mut code = (driver.cuModuleLoadData)(&mut module, image.as_ptr().cast());
            if code == Code::SUCCESS {
                code = (driver.cuModuleGetFunction)(&mut function, module, entry.as_ptr());
                if code != Code::SUCCESS {
                    let _ = (driver.cuModuleUnload)(module);
                }
            }
            code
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
        static LOADED: AtomicU64 = AtomicU64::new(0);
        let id = LOADED.fetch_add(1, Ordering::Relaxed);
        Ok(Arc::new(Module { context: self, raw: Raw(module), function: Raw(function), id, may_start_early }))
    }
}

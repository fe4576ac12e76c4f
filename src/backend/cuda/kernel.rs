//! From CUDA C to a function on one GPU, compiling only what neither cache has.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUfunc_st;

use super::cache;
use super::code::Code;
use super::context::{Context, Raw};
use super::emit::OPTIONS;
use super::memo::Memo;
use crate::Result;
use crate::error::error;

/// Its module is never unloaded, so no launch can outlive it.
pub(super) struct Kernel {
    /// For messages.
    pub name: String,
    pub function: Raw<CUfunc_st>,
}

impl Context {
    /// The function `entry` of `source`, which has no other.
    pub fn kernel(&self, name: &str, entry: &str, source: &str) -> Result<Arc<Kernel>> {
        /// GPUs of one kind share these.
        static CUBINS: Memo<String, Arc<[u8]>> = Memo::new();
        self.kernels.get_or_make(source, || {
            crate::kernel::dump(name, "cu", source);
            let key = self.key(source);
            let mut loaded = None;
            let cubin = CUBINS.get_or_make(key.as_str(), || {
                if let Some(cubin) = cache::read(&key)
                    && let Ok(kernel) = self.load(name, entry, &cubin)
                {
                    loaded = Some(kernel);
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

    fn load(&self, name: &str, entry: &str, cubin: &[u8]) -> Result<Arc<Kernel>> {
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
        Ok(Arc::new(Kernel { name: name.into(), function: Raw(function) }))
    }
}

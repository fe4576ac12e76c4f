//! Loading cuBLAS, and making a handle on a device's stream.

use std::ffi::{c_int, c_longlong, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::{Mutex, Once, OnceLock};

use crate::backend::cuda::context::{Context, Raw};
use crate::backend::cuda::libraries::{self, FOLDER_VARIABLE, Library};
use crate::backend::cuda::{Cuda, exit};
use crate::error::error;
use crate::sync::lock;
use crate::{ErrorKind, Result};

// The values of cublas_api.h.
pub(super) const SUCCESS: c_int = 0;
/// With the default mode, which never uses TF32, it keeps the parts of a split sum in the compute type.
const MATH_DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;

/// The most products between two attempts at a handle, each of which may take milliseconds.
const LONGEST_PAUSE: u64 = 1024;

type Handle = *mut c_void;
#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int,
    *const c_void, u64, c_int, c_int, c_longlong, u64, c_int, c_int, c_longlong,
    *const c_void, u64, c_int, c_int, c_longlong, c_int, c_int, c_int,
) -> c_int;

/// A device's handle, which is made at its first matmul, since loading the library can take a second.
pub(in crate::backend::cuda) struct LazyCublas {
    handle: OnceLock<Cublas>,
    /// How many products have asked for it in vain. `None` if it is turned off or not installed, which is final.
    misses: Mutex<Option<u64>>,
}

impl LazyCublas {
    pub fn new(is_wanted: bool) -> Self {
        Self { handle: OnceLock::new(), misses: Mutex::new(is_wanted.then_some(0)) }
    }

    /// `cublasCreate` fails while the GPU's memory is full, so it is tried again, after ever more products.
    pub(super) fn get(&self, cuda: &Cuda) -> Option<&Cublas> {
        if let Some(cublas) = self.handle.get() {
            return Some(cublas);
        }
        let mut misses = lock(&self.misses);
        let count = (*misses)?;
        *misses = Some(count + 1);
        let is_due = count.is_power_of_two() || count.is_multiple_of(LONGEST_PAUSE);
        if !is_due || self.handle.get().is_some() {
            return self.handle.get();
        }
        match Cublas::find(cuda) {
            Ok(cublas) => return Some(self.handle.get_or_init(|| cublas)),
            Err(fault) => {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| log::warn!("matmul runs without cuBLAS, which {fault}"));
                misses.take_if(|_| fault.kind() == ErrorKind::Unsupported);
            }
        }
        None
    }

    /// The library's file, or why products go without it. For a device that has not multiplied yet.
    pub fn describe(&self, cuda: &Cuda) -> String {
        if lock(&self.misses).is_none() {
            return "turned off".into();
        }
        Cublas::find(cuda).map_or_else(|fault| fault.to_string(), |cublas| cublas.file.display().to_string())
    }
}

/// A handle on one device's stream.
pub(super) struct Cublas {
    pub context: &'static Context,
    pub handle: Mutex<Raw<c_void>>,
    pub gemm: Gemm,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
    file: PathBuf,
}

impl Cublas {
    /// The error is `Unsupported` if no later attempt can do better.
    fn find(cuda: &Cuda) -> Result<Self> {
        let (mut unusable, mut refusal) = (None, None);
        for file in libraries::candidates("cublas") {
            match Calls::load(&file) {
                // A bare name is only a guess.
                Err(fault) if file.is_relative() => log::debug!("{fault}"),
                Err(fault) => drop(unusable.get_or_insert(fault)),
                Ok(calls) => match Self::start(cuda, calls) {
                    Ok(cublas) => {
                        log::debug!("matmul uses {}", cublas.file.display());
                        return Ok(cublas);
                    }
                    Err(fault) => drop(refusal.get_or_insert(fault)),
                },
            }
        }
        if let Some(fault) = refusal {
            return Err(error!(DeviceUnavailable, "did not start ({fault})").with_fix("free some of the GPU's memory"));
        }
        let problem = unusable.map_or("was not found".into(), |fault| format!("did not load ({fault})"));
        Err(error!(Unsupported, "{problem}, so products are slower, most of all in F16 and BF16").with_fix(&format!(
            "`pip install nvidia-cublas-cu12`, or set {FOLDER_VARIABLE} to the folder with {}",
            libraries::file_name("cublas", 12)
        )))
    }

    fn start(cuda: &Cuda, calls: Calls) -> Result<Self> {
        let _current = cuda.bind()?;
        let Calls { create, set_stream, set_mode, gemm, destroy, file } = calls;
        let check = |call: &str, status: c_int| match status {
            SUCCESS => Ok(()),
            _ => Err(error!(DeviceUnavailable, "{call} of {} gave status {status}", file.display())),
        };
        let mut handle = null_mut();
        // SAFETY: `create` writes one handle, which is used only once it is made, with this device's live stream.
        unsafe {
            let status = create(&mut handle);
            // An exit handler is never removed, so one for each device would be a leak.
            static STARTED: Once = Once::new();
            STARTED.call_once(exit::go_first);
            check("cublasCreate", status)?;
            let cublas =
                Self { context: cuda.context, handle: Mutex::new(Raw(handle)), gemm, destroy, file: file.clone() };
            check("cublasSetStream", set_stream(handle, cuda.stream().cast()))?;
            check("cublasSetMathMode", set_mode(handle, MATH_DISALLOW_REDUCED_PRECISION_REDUCTION))?;
            Ok(cublas)
        }
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.bind_even_if_lost() {
            // SAFETY: this is the handle's last use.
            unsafe { (self.destroy)(lock(&self.handle).0) };
        }
    }
}

/// The functions that we call, in one copy of the library.
struct Calls {
    create: unsafe extern "C" fn(*mut Handle) -> c_int,
    set_stream: unsafe extern "C" fn(Handle, *mut c_void) -> c_int,
    set_mode: unsafe extern "C" fn(Handle, c_int) -> c_int,
    gemm: Gemm,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
    file: PathBuf,
}

impl Calls {
    fn load(file: &Path) -> Result<Self> {
        let mut library = Library::open(file)?;
        let file = library.locate("cublasCreate_v2").to_owned();
        // SAFETY: the fields have the signatures of cublas_api.h.
        unsafe {
            Ok(Self {
                create: library.function("cublasCreate_v2")?,
                set_stream: library.function("cublasSetStream_v2")?,
                set_mode: library.function("cublasSetMathMode")?,
                gemm: library.function("cublasGemmStridedBatchedEx")?,
                destroy: library.function("cublasDestroy_v2")?,
                file,
            })
        }
    }
}

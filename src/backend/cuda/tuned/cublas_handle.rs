//! Loads cuBLAS, and makes a handle on a device's stream.
//!
//! We give cuBLAS no workspace. It allocates its own with the handle, outside the device's pool and `memory_limit`.

use std::ffi::{c_int, c_longlong, c_void};
use std::path::PathBuf;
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
/// This flag makes cuBLAS keep split-K partial sums in the compute type. The mode's other bits stay at their default,
/// which never uses TF32.
const MATH_DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;

/// The most products between two attempts to make a handle, each of which may take milliseconds.
const MAX_RETRY_INTERVAL: u64 = 1024;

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
    availability: Mutex<Availability>,
}

/// Whether it is worth trying to make a handle.
enum Availability {
    TurnedOff,
    /// No usable library is installed, so no later attempt can succeed.
    NotInstalled,
    /// An attempt may succeed. This many products have found no handle so far.
    Possible(u64),
}

impl LazyCublas {
    pub fn new(is_wanted: bool) -> Self {
        let availability = if is_wanted { Availability::Possible(0) } else { Availability::TurnedOff };
        Self { handle: OnceLock::new(), availability: Mutex::new(availability) }
    }

    /// The handle, if there is one or one can be made now. `cublasCreate` fails while the GPU's memory is full, so it
    /// is retried with exponential backoff, counted in products.
    pub(super) fn get(&self, cuda: &Cuda) -> Option<&Cublas> {
        if let Some(cublas) = self.handle.get() {
            return Some(cublas);
        }
        let mut availability = lock(&self.availability);
        let Availability::Possible(misses) = &mut *availability else { return None };
        let is_due = misses.is_power_of_two() || misses.is_multiple_of(MAX_RETRY_INTERVAL);
        *misses += 1;
        if !is_due || self.handle.get().is_some() {
            return self.handle.get();
        }
        match Cublas::find(cuda) {
            Ok(cublas) => return Some(self.handle.get_or_init(|| cublas)),
            Err(fault) => {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| log::warn!("matmul runs without cuBLAS, which {fault}"));
                if fault.kind() == ErrorKind::Unsupported {
                    *availability = Availability::NotInstalled;
                }
            }
        }
        None
    }

    /// The library's file, or why products run without cuBLAS. It makes a handle of its own to find out.
    pub fn describe(&self, cuda: &Cuda) -> String {
        if matches!(*lock(&self.availability), Availability::TurnedOff) {
            return "turned off".into();
        }
        Cublas::find(cuda).map_or_else(|fault| fault.to_string(), |cublas| cublas.functions.file.display().to_string())
    }
}

/// A handle on one device's stream.
pub(super) struct Cublas {
    pub context: &'static Context,
    pub handle: Mutex<Raw<c_void>>,
    pub functions: CublasFunctions,
}

impl Cublas {
    /// Starts the first installed copy of cuBLAS that works. The error is `Unsupported` if no later attempt can
    /// succeed.
    fn find(cuda: &Cuda) -> Result<Self> {
        let (mut unusable, mut refusal) = (None, None);
        for library in libraries::candidates("cublas").iter().filter_map(|file| libraries::open(file)) {
            match library.and_then(CublasFunctions::load) {
                Err(fault) => drop(unusable.get_or_insert(fault)),
                Ok(functions) => match Self::start(cuda, functions) {
                    Ok(cublas) => {
                        log::debug!("matmul uses {}", cublas.functions.file.display());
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

    fn start(cuda: &Cuda, functions: CublasFunctions) -> Result<Self> {
        let _current = cuda.context.bind()?;
        let CublasFunctions { create, set_stream, set_mode, .. } = functions;
        let file = functions.file.clone();
        let check = |call: &str, status: c_int| match status {
            SUCCESS => Ok(()),
            _ => Err(error!(DeviceUnavailable, "{call} of {} gave status {status}", file.display())),
        };
        let mut handle = null_mut();
        // SAFETY: the context is current, and `handle` is used only after `create` has succeeded. The stream outlives
        // the handle, since `Cuda` drops its tuned state first.
        unsafe {
            let status = create(&mut handle);
            // An exit handler cannot be removed, so registering one for each device would be a leak.
            static STARTED: Once = Once::new();
            STARTED.call_once(exit::register_handler);
            check("cublasCreate", status)?;
            let cublas = Self { context: cuda.context, handle: Mutex::new(Raw(handle)), functions };
            check("cublasSetStream", set_stream(handle, cuda.stream.raw().cast()))?;
            check("cublasSetMathMode", set_mode(handle, MATH_DISALLOW_REDUCED_PRECISION_REDUCTION))?;
            Ok(cublas)
        }
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.bind_even_if_lost() {
            // SAFETY: the handle came from this library's `create`, its context is current, and this is its last use.
            unsafe { (self.functions.destroy)(lock(&self.handle).0) };
        }
    }
}

/// The functions that we call, in one copy of the library.
pub(super) struct CublasFunctions {
    create: unsafe extern "C" fn(*mut Handle) -> c_int,
    set_stream: unsafe extern "C" fn(Handle, *mut c_void) -> c_int,
    set_mode: unsafe extern "C" fn(Handle, c_int) -> c_int,
    pub gemm: Gemm,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
    file: PathBuf,
}

impl CublasFunctions {
    fn load(mut library: Library) -> Result<Self> {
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

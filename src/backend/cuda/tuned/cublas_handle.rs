//! Loads cuBLAS, and makes a handle for a device.
//!
//! We call only its Lt interface, which is a library of its own. That one takes the stream and the workspace with each
//! call, so the workspace comes from the device's pool.

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Once, OnceLock};

use super::cublas_gemm::{Algorithm, GemmShape};
use crate::backend::cuda::context::{Context, Raw};
use crate::backend::cuda::libraries::{self, FOLDER_VARIABLE, Library};
use crate::backend::cuda::memo::Memo;
use crate::backend::cuda::{Cuda, exit};
use crate::error::{ensure, error};
use crate::sync::lock;
use crate::{ErrorKind, Result};

/// The status of a call that succeeded.
pub(super) const SUCCESS: c_int = 0;

const LIBRARY: &str = "cublasLt";

/// The most products between two attempts to make a handle, each of which may take milliseconds.
const MAX_RETRY_INTERVAL: u64 = 1024;

/// A handle or a descriptor.
pub(super) type Opaque = *mut c_void;
pub(super) type SetAttribute = unsafe extern "C" fn(Opaque, c_int, *const c_void, usize) -> c_int;
pub(super) type Destroy = unsafe extern "C" fn(Opaque) -> c_int;
type Heuristic = unsafe extern "C" fn(
    Opaque,
    Opaque,
    Opaque,
    Opaque,
    Opaque,
    Opaque,
    Opaque,
    c_int,
    *mut Algorithm,
    *mut c_int,
) -> c_int;
#[rustfmt::skip]
type Matmul = unsafe extern "C" fn(
    Opaque, Opaque,
    *const c_void, u64, Opaque, u64, Opaque,
    *const c_void, u64, Opaque, u64, Opaque,
    *const Algorithm, u64, usize, *mut c_void,
) -> c_int;

/// A device's handle, which is made at its first matmul, since loading the library can take a second.
pub(in crate::backend::cuda) struct LazyCublas {
    handle: OnceLock<Arc<Cublas>>,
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

    /// The handle, if there is one or one can be made now. `cublasLtCreate` fails while the GPU's memory is full, so it
    /// is retried with exponential backoff, counted in products.
    pub(super) fn get(&self, cuda: &Cuda) -> Option<&Arc<Cublas>> {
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
            Ok(cublas) => return Some(self.handle.get_or_init(|| Arc::new(cublas))),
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

    /// Makes the handle ahead of the first matmul.
    pub fn load(&self, cuda: &Cuda) {
        self.get(cuda);
    }

    /// The library's file, or why products run without cuBLAS. It makes a handle of its own to find out.
    pub fn describe(&self, cuda: &Cuda) -> String {
        if matches!(*lock(&self.availability), Availability::TurnedOff) {
            return "turned off".into();
        }
        Cublas::find(cuda).map_or_else(|fault| fault.to_string(), |cublas| cublas.functions.file.display().to_string())
    }
}

/// A handle on one GPU, which several threads may use at once.
pub(super) struct Cublas {
    pub context: &'static Context,
    pub handle: Raw<c_void>,
    pub algorithms: Memo<GemmShape, Option<Algorithm>>,
    pub functions: CublasFunctions,
}

impl Cublas {
    /// Starts the first installed copy of cuBLAS that works. The error is `Unsupported` if no later attempt can
    /// succeed.
    fn find(cuda: &Cuda) -> Result<Self> {
        let (mut unusable, mut refusal) = (None, None);
        for library in libraries::candidates(LIBRARY).iter().filter_map(|file| libraries::open(file)) {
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
            libraries::file_name(LIBRARY, 12)
        )))
    }

    fn start(cuda: &Cuda, functions: CublasFunctions) -> Result<Self> {
        let _current = cuda.context.bind()?;
        let mut handle = null_mut();
        // SAFETY: the context is current, and `handle` is used only after `create` has succeeded.
        let status = unsafe { (functions.create)(&mut handle) };
        // An exit handler cannot be removed, so registering one for each device would be a leak.
        static STARTED: Once = Once::new();
        STARTED.call_once(exit::register_handler);
        let file = functions.file.display();
        ensure!(status == SUCCESS, DeviceUnavailable, "cublasLtCreate of {file} gave status {status}");
        Ok(Self { context: cuda.context, handle: Raw(handle), algorithms: Memo::new(), functions })
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.bind_even_if_lost() {
            // SAFETY: the handle came from this library's `create`, its context is current, and this is its last use.
            unsafe { (self.functions.destroy)(self.handle.0) };
        }
    }
}

/// The functions that we call, in one copy of the library.
pub(super) struct CublasFunctions {
    create: unsafe extern "C" fn(*mut Opaque) -> c_int,
    destroy: Destroy,
    pub create_operation: unsafe extern "C" fn(*mut Opaque, c_int, c_int) -> c_int,
    pub operation: (SetAttribute, Destroy),
    pub create_layout: unsafe extern "C" fn(*mut Opaque, c_int, u64, u64, i64) -> c_int,
    pub layout: (SetAttribute, Destroy),
    pub create_preference: unsafe extern "C" fn(*mut Opaque) -> c_int,
    pub preference: (SetAttribute, Destroy),
    pub heuristic: Heuristic,
    pub matmul: Matmul,
    file: PathBuf,
}

impl CublasFunctions {
    fn load(mut library: Library) -> Result<Self> {
        let file = library.locate("cublasLtCreate").to_owned();
        // SAFETY: the fields have the signatures of cublasLt.h.
        unsafe {
            let of_descriptor = |kind: &str| -> Result<(SetAttribute, Destroy)> {
                Ok((library.function(&format!("{kind}SetAttribute"))?, library.function(&format!("{kind}Destroy"))?))
            };
            Ok(Self {
                create: library.function("cublasLtCreate")?,
                destroy: library.function("cublasLtDestroy")?,
                create_operation: library.function("cublasLtMatmulDescCreate")?,
                operation: of_descriptor("cublasLtMatmulDesc")?,
                create_layout: library.function("cublasLtMatrixLayoutCreate")?,
                layout: of_descriptor("cublasLtMatrixLayout")?,
                create_preference: library.function("cublasLtMatmulPreferenceCreate")?,
                preference: of_descriptor("cublasLtMatmulPreference")?,
                heuristic: library.function("cublasLtMatmulAlgoGetHeuristic")?,
                matmul: library.function("cublasLtMatmul")?,
                file,
            })
        }
    }
}

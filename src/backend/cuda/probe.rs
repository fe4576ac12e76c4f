//! Loads NVIDIA's driver, and finds every function that we call before any is called.
//!
//! The types and signatures are cudarc's, but the calls do not go through its wrappers. Those panic
//! on a missing symbol, prefer a toolkit's stub to the driver, and return a Rust enum, for which a
//! code from a newer driver is undefined behaviour.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::sync::LazyLock;

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUmodule, CUstream,
};

use super::code::Code;
use super::libraries::Library;
use super::{Version, exit};
use crate::Result;
use crate::error::error;

/// The driver proper comes first, since `libcuda.so` is as often a toolkit's stub.
const NAMES: &[&str] = match cfg!(windows) {
    true => &["nvcuda.dll"],
    false => &["libcuda.so.1", "libcuda.so"],
};
const OLDEST_MAJOR: u32 = 12;

macro_rules! functions {
    (struct $table:ident; $($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $(pub $name: unsafe extern "system" fn($($argument),*) -> Code,)*
        }

        impl $table {
            fn find(library: &Library) -> Result<Self> {
                // The build fails unless each signature is the one in NVIDIA's header.
                $(let _: unsafe fn($($argument),*) -> sys::CUresult = sys::$name;)*
                // SAFETY: the line above shows that each field has the type of the symbol that it is named for.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    struct Functions;
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventSynchronize(CUevent);
    cuEventDestroy_v2(CUevent);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemAllocHost_v2(*mut *mut c_void, usize);
    cuMemFreeHost(*mut c_void);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuFuncSetAttribute(CUfunction, sys::CUfunction_attribute, c_int);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );
    cuLaunchKernelEx(*const sys::CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
}

functions! {
    struct GraphFunctions;
    cuStreamBeginCapture_v2(CUstream, sys::CUstreamCaptureMode);
    cuStreamGetCaptureInfo_v3(
        CUstream, *mut sys::CUstreamCaptureStatus, *mut u64, *mut sys::CUgraph, *mut *const sys::CUgraphNode,
        *mut *const sys::CUgraphEdgeData, *mut usize
    );
    cuStreamEndCapture(CUstream, *mut sys::CUgraph);
    cuGraphInstantiateWithFlags(*mut sys::CUgraphExec, sys::CUgraph, u64);
    cuGraphExecKernelNodeSetParams_v2(sys::CUgraphExec, sys::CUgraphNode, *const sys::CUDA_KERNEL_NODE_PARAMS);
    cuGraphLaunch(sys::CUgraphExec, CUstream);
    cuGraphExecDestroy(sys::CUgraphExec);
    cuGraphDestroy(sys::CUgraph);
}

/// `cuEventElapsedTime`, which CUDA 12.8 gave a second version with the same signature.
type ElapsedTime = unsafe extern "system" fn(*mut f32, CUevent, CUevent) -> Code;
const _: unsafe fn(*mut f32, CUevent, CUevent) -> sys::CUresult = sys::cuEventElapsedTime_v2;

/// A loaded driver, on which `cuInit` has been called.
pub(super) struct Driver {
    pub functions: Functions,
    /// This function is optional, since only a trace needs it.
    pub elapsed_time: Option<ElapsedTime>,
    /// A driver for CUDA 12.3 or later has these. With an older one, every kernel is launched directly.
    pub graphs: Option<GraphFunctions>,
    /// The newest version of CUDA that the driver supports.
    pub version: Version,
    pub path: &'static Path,
    /// Whether the driver found no GPU, or `CUDA_VISIBLE_DEVICES` hides them all.
    pub is_empty: bool,
}

/// The driver. The first call loads it, and it then stays loaded.
pub(super) fn driver() -> Result<&'static Driver> {
    static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(start);
    DRIVER.as_ref().map_err(Clone::clone)
}

/// The file that was loaded as the driver, whether or not it then started.
pub(crate) fn driver_file() -> Option<&'static Path> {
    library().ok().map(Library::path)
}

fn library() -> Result<&'static Library> {
    static LIBRARY: LazyLock<Result<Library>> = LazyLock::new(load);
    LIBRARY.as_ref().map_err(Clone::clone)
}

fn start() -> Result<Driver> {
    let library = library()?;
    let path = library.path();
    let update = format!("update NVIDIA's driver to one for CUDA {OLDEST_MAJOR} or later");
    let functions = Functions::find(library).map_err(|fault| fault.with_fix(&update))?;
    let mut number = 0;
    // SAFETY: `cuInit` takes 0 as its flags, and `number` is a valid place for the version.
    let (started, queried) = unsafe { ((functions.cuInit)(0), (functions.cuDriverGetVersion)(&mut number)) };
    exit::register_handler();
    let is_empty = started == Code::NO_DEVICE;
    let version = Version(number as u32 / 1000, number as u32 % 1000 / 10);
    if !is_empty {
        started.check_start(path)?;
        queried.check_start(path)?;
        if version.0 < OLDEST_MAJOR {
            return Err(
                error!(DeviceUnavailable, "{} is a driver for CUDA {version}", path.display()).with_fix(&update)
            );
        }
    }
    log::debug!("loaded {}, a driver for CUDA {version}", path.display());
    // SAFETY: both of the symbols that this is called with have the type `ElapsedTime`.
    let find = |name| unsafe { library.function(name).ok() };
    let elapsed_time = find("cuEventElapsedTime_v2").or_else(|| find("cuEventElapsedTime"));
    Ok(Driver { functions, elapsed_time, graphs: GraphFunctions::find(library).ok(), version, path, is_empty })
}

fn load() -> Result<Library> {
    let open = |name: &&str| Library::open(name.as_ref());
    let opened = open(&NAMES[0]).or_else(|first| NAMES[1..].iter().find_map(|name| open(name).ok()).ok_or(first));
    let fix = match std::env::consts::OS {
        "macos" => "use Metal, as NVIDIA has no driver for macOS",
        "windows" => "install it, if this machine has an NVIDIA GPU",
        _ => "install it, if this machine has an NVIDIA GPU, or start the container with `--gpus all`",
    };
    let mut library =
        opened.map_err(|cause| error!(DeviceUnavailable, "NVIDIA's driver did not load ({cause})").with_fix(fix))?;
    library.locate("cuInit");
    Ok(library)
}

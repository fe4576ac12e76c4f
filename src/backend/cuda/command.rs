//! A kernel launch or a cuBLAS call as a value, which a stream can issue at once, hold back, or capture in a graph.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUDA_KERNEL_NODE_PARAMS, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig, CUstream};

use super::code::Code;
use super::kernel::{LoadedKernel, Module};
use super::probe::Functions;
use super::tuned::GemmCall;
use crate::cache::hash_of;

#[derive(Clone)]
pub(super) struct Command {
    pub action: Action,
    /// The estimated cost, in the unit of the work budget.
    pub work: u64,
}

#[derive(Clone)]
pub(super) enum Action {
    Kernel(Launch),
    /// We cannot see the kernels that cuBLAS launches, so a graph repeats this only with the very same arguments.
    Gemm(Arc<GemmCall>),
}

#[derive(Clone)]
pub(super) struct Launch {
    pub module: Arc<Module>,
    pub grid: [u32; 3],
    pub block: u32,
    pub shared_bytes: u32,
    pub arguments: Arguments,
}

/// The bytes of a kernel's arguments, each of which starts at a multiple of 8.
#[derive(Clone, Default)]
pub(super) struct Arguments {
    pub values: Vec<u64>,
    /// Where each argument starts in `values`.
    pub starts: Vec<usize>,
}

impl Command {
    pub fn launch(kernel: &LoadedKernel, grid: [u32; 3], block: u32, arguments: Arguments, work: u64) -> Self {
        let (module, shared_bytes) = (Arc::clone(&kernel.module), kernel.shared_bytes);
        Self { action: Action::Kernel(Launch { module, grid, block, shared_bytes, arguments }), work }
    }

    /// A number that is the same for commands that can take each other's place in a repeated run.
    pub fn shape(&self) -> u64 {
        match &self.action {
            Action::Kernel(launch) => launch.module.id,
            Action::Gemm(call) => hash_of(call.shape()),
        }
    }

    /// Queues the command on `stream`, or adds it to the graph that the stream is capturing.
    ///
    /// # Safety
    /// The context must be current, and `stream` must be the one that the command was submitted to.
    pub unsafe fn issue(&self, driver: &Functions, stream: CUstream) -> Code {
        // SAFETY: the caller guarantees the context and the stream, and whoever submitted the command its arguments.
        unsafe {
            match &self.action {
                Action::Kernel(launch) => launch.issue(driver, stream),
                Action::Gemm(call) => call.issue(stream.cast()),
            }
        }
    }
}

impl Launch {
    /// Calls `read` with the launch in the driver's form, whose pointers are valid only during that call.
    pub fn with_parameters<T>(&self, read: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
        let Arguments { values, starts } = &self.arguments;
        let pointer = |&start: &usize| values[start..].as_ptr().cast_mut().cast();
        let mut pointers: Vec<*mut c_void> = starts.iter().map(pointer).collect();
        read(&CUDA_KERNEL_NODE_PARAMS {
            func: self.module.function(),
            gridDimX: self.grid[0],
            gridDimY: self.grid[1],
            gridDimZ: self.grid[2],
            blockDimX: self.block,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            kernelParams: pointers.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        })
    }

    /// # Safety
    /// As for [`Command::issue`].
    unsafe fn issue(&self, driver: &Functions, stream: CUstream) -> Code {
        let Self { grid: [x, y, z], block, shared_bytes, .. } = *self;
        // SAFETY: whoever submitted the launch guarantees its arguments, which the driver copies before it returns, and
        // `self` keeps the module loaded. An attribute is plain data, for which zeros are valid. The kernel starts
        // early only if it waits for its predecessor before it touches memory.
        self.with_parameters(|&CUDA_KERNEL_NODE_PARAMS { func, kernelParams: arguments, extra, .. }| unsafe {
            if !self.module.may_start_early {
                return (driver.cuLaunchKernel)(func, x, y, z, block, 1, 1, shared_bytes, stream, arguments, extra);
            }
            let mut attribute: CUlaunchAttribute = std::mem::zeroed();
            attribute.id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attribute.value.programmaticStreamSerializationAllowed = 1;
            let configuration = CUlaunchConfig {
                gridDimX: x,
                gridDimY: y,
                gridDimZ: z,
                blockDimX: block,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: shared_bytes,
                hStream: stream,
                attrs: &mut attribute,
                numAttrs: 1,
            };
            (driver.cuLaunchKernelEx)(&configuration, func, arguments, extra)
        })
    }
}

//! The backend for NVIDIA's CUDA: shaders become CUDA C, which NVRTC compiles and one stream runs.

mod cache;
mod code;
mod context;
mod download;
mod emit;
mod events;
mod exit;
mod gpus;
mod kernel;
mod libraries;
mod memo;
mod memory;
#[cfg(test)]
mod mock;
mod nvrtc;
mod probe;
mod stream;
mod stub;
mod tuned;
mod upload;

use std::ffi::c_void;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::CUstream;

use self::context::{Context, Guard};
use self::download::{Download, Landings};
pub(crate) use self::gpus::{adapters, why_no_adapter};
use self::kernel::Kernel;
use self::memory::{Allocation, Pinned};
pub(crate) use self::probe::driver_file;
use self::stream::Stream;
use self::upload::{CHUNK_BYTES, Uploads};
use super::adapter::{Adapter, DeviceKind};
use super::clock::Clock;
use super::{Backend, Binding, Dispatch, Memory, Program, Readback, portable};
use crate::Result;
use crate::error::ensure;
use crate::kernel::Shader;
use crate::op::{Limits, Op};
use crate::sync::lock;

/// A tenth of the 2 s watchdog, on a Jetson that manages only 40 G multiply-adds a second.
const INTEGRATED_WORK_BUDGET: u64 = 1 << 33;
/// The same time at 170 G a second, a tenth of a small card's peak.
const DISCRETE_WORK_BUDGET: u64 = 1 << 35;
/// With no watchdog the budget only bounds the work in flight.
const UNWATCHED_WORK_BUDGET: u64 = 1 << 38;
/// Shaders count words in 32 bits.
const MAX_BINDING_BYTES: u64 = (1 << 34) - 256;

/// A major and a minor number: of CUDA, or of a GPU's compute capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Version(u32, u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

pub(crate) struct Options {
    pub portable: bool,
    pub tf32: bool,
    pub cublas: bool,
    pub work_budget: Option<u64>,
}

/// One device's stream, on a context that it shares with others.
pub(crate) struct Cuda {
    /// First, so that it is dropped while the stream lives.
    tuned: tuned::State,
    /// While the clock runs.
    laps: Mutex<Option<Vec<events::Marks>>>,
    context: &'static Context,
    stream: Arc<Stream>,
    limits: Limits,
    portable: bool,
    /// Whether an f32 matmul may round its inputs to TF32.
    tf32: bool,
    uploads: Mutex<Uploads>,
    landings: Arc<Landings>,
}

/// A shader's kernel, and how to call it.
struct Translated {
    kernel: Kernel,
    threads: u32,
    /// The uniform's size, in units of 16 bytes.
    uniform_rows: usize,
    buffers: usize,
}

impl Cuda {
    pub fn open(adapter: &Adapter, options: Options) -> Result<Self> {
        let context = Context::of(adapter.slot)?;
        let mut limits = Limits {
            max_binding_bytes: MAX_BINDING_BYTES,
            // The driver alone knows what fits: some lend the host's memory.
            max_buffer_bytes: MAX_BINDING_BYTES.max(adapter.memory.unwrap_or(0) / 256 * 256),
            work_budget: options.work_budget.unwrap_or(match adapter.kind {
                _ if !context.gpu.has_watchdog => UNWATCHED_WORK_BUDGET,
                DeviceKind::Discrete => DISCRETE_WORK_BUDGET,
                _ => INTEGRATED_WORK_BUDGET,
            }),
            ..Limits::NONE
        };
        if options.portable {
            limits.max_binding_bytes = portable::MAX_BINDING_BYTES;
            limits.max_buffer_bytes = portable::MAX_BUFFER_BYTES;
            limits.f64 = false;
        }
        Ok(Self {
            tuned: tuned::State::new(options.cublas),
            laps: Mutex::default(),
            context,
            stream: Stream::new(context, limits.work_budget)?,
            limits,
            portable: options.portable,
            tf32: options.tf32,
            uploads: Mutex::default(),
            landings: Arc::default(),
        })
    }

    /// Where a binding starts on the GPU.
    fn address(&self, binding: &Binding) -> Result<u64> {
        binding.memory.get::<Allocation>()?.address(&self.stream, &binding.bytes)
    }

    /// The kernel `name` of `source`.
    fn kernel(&self, name: &str, source: &str) -> Result<Arc<Kernel>> {
        Kernel::new(&self.stream, name, name, source).map(Arc::new)
    }

    /// Queues a kernel whose cost is `work`.
    ///
    /// # Safety
    /// `arguments` must point to a value for each of the kernel's parameters, and with those it must
    /// touch only this device's live memory.
    unsafe fn launch_kernel(
        &self,
        kernel: &Kernel,
        grid: [u32; 3],
        block: u32,
        arguments: &mut [*mut c_void],
        work: u64,
    ) -> Result<()> {
        let ([x, y, z], stream, extra) = (grid, self.stream(), std::ptr::null_mut());
        let arguments = arguments.as_mut_ptr();
        let code = self.timed(|| {
            // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
            self.context.ask(|driver| unsafe {
                (driver.cuLaunchKernel)(kernel.function(), x, y, z, block, 1, 1, 0, stream, arguments, extra)
            })
        })?;
        ensure!(
            !code.is_refusal(),
            Unsupported,
            "{}: cannot launch {grid:?} workgroups of {block} threads: {code}; use smaller ones",
            kernel.name
        );
        self.context.check("a launch", code)?;
        self.count(work)
    }

    /// Counts work that was put on [`Self::stream`], so that what is in flight stays bounded.
    fn count(&self, work: u64) -> Result<()> {
        self.stream.count(work)
    }

    fn bind(&self) -> Result<Guard> {
        self.context.bind()
    }

    fn stream(&self) -> CUstream {
        self.stream.raw()
    }

    fn capability(&self) -> Version {
        self.context.gpu.capability
    }

    fn multiprocessors(&self) -> u32 {
        self.context.gpu.multiprocessors
    }
}

impl Backend for Cuda {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn alloc(&self, bytes: u64) -> Result<Memory> {
        Ok(Memory::new(Arc::new(Allocation::new(&self.stream, bytes)?)))
    }

    fn write(&self, memory: &Memory, data: &[u8]) -> Result<()> {
        let bytes = 0..data.len() as u64;
        let start = self.address(&Binding { memory, bytes })?;
        for (piece, target) in data.chunks(CHUNK_BYTES).zip((start..).step_by(CHUNK_BYTES)) {
            // Or a large upload would pin memory for the whole of it.
            if target > start {
                self.pace()?;
            }
            // SAFETY: `address` has checked the whole range.
            unsafe { lock(&self.uploads).send(&self.stream, target, piece)? };
            self.count(piece.len() as u64 * Limits::ELEMENT_WORK)?;
        }
        Ok(())
    }

    fn read(&self, memory: &Memory, bytes: Range<u64>) -> Result<Box<dyn Readback>> {
        let length = bytes.end.saturating_sub(bytes.start) as usize;
        let source = self.address(&Binding { memory, bytes })?;
        // SAFETY: `address` has checked the range.
        let download = unsafe { Download::start(&self.stream, &self.landings, source, length)? };
        Ok(Box::new(download))
    }

    fn compile(&self, shader: &Arc<Shader>) -> Result<Program> {
        self.check_alive()?;
        if self.portable {
            portable::check(shader)?;
        }
        let source = emit::translate(shader)?;
        Ok(Program::new(Arc::new(Translated {
            kernel: Kernel::new(&self.stream, shader.source.name(), emit::KERNEL_NAME, &source)?,
            threads: shader.entry().workgroup_size.iter().product(),
            uniform_rows: (shader.uniform_bytes as usize).div_ceil(16).max(1),
            buffers: shader.writable.len(),
        })))
    }

    fn launch(&self, dispatch: &Dispatch) -> Result<()> {
        let program: &Translated = dispatch.program.get()?;
        ensure!(
            dispatch.bindings.len() == program.buffers,
            InvalidArgument,
            "{}: it has {} buffers, and was given {}",
            program.kernel.name,
            program.buffers,
            dispatch.bindings.len()
        );
        let mut uniform = vec![0u128; program.uniform_rows];
        let words: &mut [u32] = bytemuck::cast_slice_mut(&mut uniform);
        words.iter_mut().zip(dispatch.params).for_each(|(word, &param)| *word = param);
        let mut buffers = Vec::with_capacity(2 * program.buffers);
        for binding in dispatch.bindings {
            buffers.extend([self.address(binding)?, (binding.bytes.end - binding.bytes.start) / 4]);
        }
        let values = buffers.iter_mut().map(|value| std::ptr::from_mut(value).cast());
        let mut arguments: Vec<*mut c_void> = [uniform.as_mut_ptr().cast()].into_iter().chain(values).collect();
        // SAFETY: these are the parameters that the translator declares, and its code stays within each length.
        unsafe { self.launch_kernel(&program.kernel, dispatch.grid, program.threads, &mut arguments, dispatch.work) }
    }

    fn tuned(&self, op: &Op, inputs: &[Binding], outputs: &[Binding], _: &dyn super::Workspace) -> Result<bool> {
        Ok(!self.portable && tuned::run(self, op, inputs, outputs)?)
    }

    fn pace(&self) -> Result<()> {
        let overdue = lock(&self.uploads).overdue();
        overdue.map_or(Ok(()), |fence| fence.wait())?;
        self.stream.pace()
    }

    fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()
    }

    fn check_alive(&self) -> Result<()> {
        self.context.check_alive()
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let nvrtc = &self.context.nvrtc;
        let compiler =
            format!("{}, version {}, for sm_{}", nvrtc.path.display(), nvrtc.version, self.context.architecture);
        let transfers = match Pinned::new(&self.stream, 1 << 12) {
            Ok(memory) if memory.is_pageable() => "staged in pageable memory, since pinning is refused here".into(),
            Ok(_) => "staged in pinned memory".into(),
            Err(fault) => fault.to_string(),
        };
        vec![("NVRTC", compiler), ("cuBLAS", self.tuned.cublas.describe(self)), ("uploads", transfers)]
    }

    fn clock(&self) -> Option<&dyn Clock> {
        self.context.driver.elapsed_time.map(|_| self as _)
    }

    fn forget_programs(&self) {
        self.tuned.forget_kernels();
        self.context.forget_modules();
    }

    fn trim(&self) {
        *lock(&self.uploads) = Uploads::default();
        self.landings.trim();
        self.tuned.trim();
        // A loss that this meets is kept for the next call.
        drop(self.synchronize());
    }
}

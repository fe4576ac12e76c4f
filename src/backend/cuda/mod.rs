//! The CUDA backend.
//!
//! A shader is translated to CUDA C (`emit`), compiled by NVRTC (`nvrtc`, `kernel`) and launched on the device's one
//! stream (`stream`, `queue`). Work that repeats is launched as CUDA graphs (`runs`, `graph`).
//! Some ops have faster paths, through cuBLAS or hand-written kernels (`tuned`). NVIDIA's libraries
//! are loaded at run time (`probe`, `libraries`), so the program builds and starts without them.

mod code;
mod command;
mod context;
mod download;
mod emit;
mod events;
mod exit;
mod fence;
mod gpus;
mod graph;
mod kernel;
mod libraries;
mod matrices;
mod memo;
mod memory;
#[cfg(test)]
pub(crate) mod mock;
mod nvrtc;
mod overlap;
mod probe;
mod queue;
mod runs;
mod stream;
mod stub;
mod tuned;
mod upload;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use self::code::Code;
use self::command::{Arguments, Command};
use self::context::Context;
use self::download::{Download, DownloadBuffers};
pub(crate) use self::gpus::{adapters, why_no_adapter};
use self::kernel::LoadedKernel;
use self::memory::{Allocation, Pinned};
pub(crate) use self::probe::driver_file;
use self::runs::Policy;
use self::stream::Stream;
use self::upload::{CHUNK_BYTES, Uploads};
use super::adapter::{Adapter, DeviceKind, GpuOptions, Replay};
use super::clock::Clock;
use super::{Backend, Binding, Dispatch, Executable, Memory, Readback, Workspace, portable};
use crate::Result;
use crate::error::{ensure, error};
use crate::kernel::Shader;
use crate::op::tuning::{self, Class, Features, Tuning};
use crate::op::{Limits, Op};
use crate::sync::lock;

/// A tenth of the 2 s watchdog, on a Jetson that manages only 40 G multiply-adds a second. The three budgets come from
/// such arithmetic, and were not measured.
const INTEGRATED_WORK_BUDGET: u64 = 1 << 33;
/// The same time at 170 G multiply-adds a second, which is a tenth of a small card's peak.
const DISCRETE_WORK_BUDGET: u64 = 1 << 35;
/// With no watchdog the budget only bounds the work in flight.
const UNWATCHED_WORK_BUDGET: u64 = 1 << 38;
/// Shaders index a buffer's words with 32 bits, which reaches 16 GiB.
const MAX_BINDING_BYTES: u64 = (1 << 34) - 256;

/// A major and a minor number: of CUDA, or of a GPU's compute capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Version(u32, u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// One device: a stream of its own, on a context that it shares with the GPU's other devices.
pub(crate) struct Cuda {
    tuned: tuned::TunedState,
    /// The events around each launch, while a trace is being taken.
    laps: Mutex<Option<Vec<events::LaunchEvents>>>,
    context: &'static Context,
    stream: Arc<Stream>,
    limits: Limits,
    portable: bool,
    /// Whether an F32 product or attention may round its inputs to TF32. Permission for BF16 includes this.
    tf32: bool,
    /// Whether an F32 product or attention may round its inputs to BF16.
    bf16: bool,
    uploads: Mutex<Uploads>,
    staging: Arc<DownloadBuffers>,
    matrices: OnceLock<super::matrix_trial::MatrixSupport>,
}

/// A shader, and the kernels that it has been translated to.
struct TranslatedShader {
    shader: Arc<Shader>,
    kernel: LoadedKernel,
    /// The same without `__restrict__`, for a chain that writes over one of its inputs. It is compiled on first use.
    in_place: OnceLock<LoadedKernel>,
}

impl Cuda {
    pub fn open(adapter: &Adapter, options: GpuOptions) -> Result<Self> {
        let context = Context::of(adapter.slot)?;
        let changes = if options.portable { "" } else { options.tuning };
        let tuning = Tuning::of(Class::Cuda, Features { subgroup: 32, f16: true, matrices: None }, changes)
            .map_err(|why| error!(InvalidArgument, "{} is {changes:?}, and {why}", tuning::VARIABLE))?;
        log::debug!("{} takes {tuning}", adapter.name);
        let mut limits = Limits {
            tuning,
            // PTX defines its conversions as those of IEEE 754, so they need no trial.
            exact_halves: true,
            max_binding_bytes: MAX_BINDING_BYTES,
            // Only the driver knows what fits, since some drivers spill to the host's memory.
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
            limits.tuning = Tuning::PLAIN;
        }
        let policy = match options.replay {
            Replay::Repeated => Policy::REPEATED,
            Replay::Never => Policy::NEVER,
            Replay::Eager => Policy::EAGER,
        };
        Ok(Self {
            tuned: tuned::TunedState::new(options.cublas),
            laps: Mutex::default(),
            context,
            stream: Stream::new(context, limits.work_budget, policy)?,
            limits,
            portable: options.portable,
            tf32: options.tf32 || options.bf16,
            bf16: options.bf16,
            uploads: Mutex::default(),
            staging: Arc::default(),
            matrices: OnceLock::new(),
        })
    }

    /// The device address of a binding's first byte.
    fn address(&self, binding: &Binding) -> Result<u64> {
        binding.memory.get::<Allocation>()?.address(&self.stream, &binding.bytes)
    }

    /// Translates, compiles and loads a shader. If `in_place`, a buffer that it reads may be one that it writes.
    fn load_shader(&self, shader: &Shader, in_place: bool) -> Result<LoadedKernel> {
        let source = self.matrix_prelude(shader)?.to_owned() + &emit::translate(shader)?;
        let source = if in_place { source.replace(emit::RESTRICT, "") } else { source };
        LoadedKernel::new(&self.stream, shader.source.name(), emit::KERNEL_NAME, &source)
    }

    fn in_place_kernel<'a>(&self, program: &'a TranslatedShader) -> Result<&'a LoadedKernel> {
        match program.in_place.get() {
            Some(kernel) => Ok(kernel),
            None => self.load_shader(&program.shader, true).map(|loaded| program.in_place.get_or_init(|| loaded)),
        }
    }

    /// Queues a kernel whose cost is `work`.
    ///
    /// # Safety
    /// `arguments` must hold a value for each of the kernel's parameters. With those values, the kernel must access
    /// only this device's live allocations.
    unsafe fn launch_kernel(
        &self,
        kernel: &LoadedKernel,
        grid: [u32; 3],
        block: u32,
        arguments: Arguments,
        work: u64,
    ) -> Result<()> {
        // SAFETY: the caller guarantees the arguments, and `kernel` keeps its module loaded until the stream has run it.
        let code = unsafe { self.submit(Command::launch(kernel, grid, block, arguments, work))? };
        ensure!(
            !code.is_refusal(),
            Unsupported,
            "{}: cannot launch {grid:?} workgroups of {block} threads: {code}; use smaller ones",
            kernel.name
        );
        self.context.check("a launch", code)
    }

    /// As [`Stream::submit`], and it times the command if a trace is being taken.
    ///
    /// # Safety
    /// As for that method.
    unsafe fn submit(&self, command: Command) -> Result<Code> {
        // SAFETY: the caller guarantees the command.
        self.timed(|| unsafe { self.stream.submit(command) })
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
            // Waiting between chunks keeps a large upload from pinning memory for all of its data.
            if target > start {
                self.pace()?;
            }
            // SAFETY: `piece` is at most one chunk, and `address` has checked that all of `data` fits in this stream's
            // allocation, whose size is a multiple of a word.
            unsafe { lock(&self.uploads).send(&self.stream, target, piece)? };
        }
        Ok(())
    }

    fn read(&self, memory: &Memory, bytes: Range<u64>) -> Result<Box<dyn Readback>> {
        let length = bytes.end.saturating_sub(bytes.start) as usize;
        let source = self.address(&Binding { memory, bytes })?;
        // SAFETY: `address` has checked that the `length` bytes at `source` lie in an allocation of this stream.
        let download = unsafe { Download::start(&self.stream, &self.staging, source, length)? };
        Ok(Box::new(download))
    }

    fn compile(&self, shader: &Arc<Shader>) -> Result<Executable> {
        self.check_alive()?;
        if self.portable {
            portable::check(shader)?;
        }
        let kernel = self.load_shader(shader, false)?;
        Ok(Executable::new(Arc::new(TranslatedShader { shader: shader.clone(), kernel, in_place: OnceLock::new() })))
    }

    fn compile_for_in_place(&self, program: &Executable) -> Result<()> {
        self.in_place_kernel(program.get()?).map(drop)
    }

    fn launch(&self, dispatch: &Dispatch) -> Result<()> {
        let program @ TranslatedShader { shader, kernel, .. } = dispatch.program.get()?;
        ensure!(
            dispatch.bindings.len() == shader.writable.len(),
            InvalidArgument,
            "{}: it has {} buffers, and was given {}",
            kernel.name,
            shader.writable.len(),
            dispatch.bindings.len()
        );
        let bindings = || dispatch.bindings.iter().zip(&shader.writable);
        let is_written = |memory: &Memory| bindings().any(|(other, &writable)| writable && other.memory.is(memory));
        let is_in_place = bindings().any(|(binding, &writable)| !writable && is_written(binding.memory));
        let kernel = if is_in_place { self.in_place_kernel(program)? } else { kernel };
        let threads = shader.entry().workgroup_size.iter().product();
        let (uniform, buffers) = (2 * (shader.uniform_bytes as usize).div_ceil(16).max(1), 2 * shader.writable.len());
        let mut values = Vec::with_capacity(uniform + buffers);
        values.resize(uniform, 0_u64);
        let words: &mut [u32] = bytemuck::cast_slice_mut(&mut values);
        words.iter_mut().zip(dispatch.params).for_each(|(word, &param)| *word = param);
        for binding in dispatch.bindings {
            values.extend([self.address(binding)?, (binding.bytes.end - binding.bytes.start) / 4]);
        }
        let arguments = Arguments { values, starts: std::iter::once(0).chain(uniform..uniform + buffers).collect() };
        // SAFETY: the translator declares the uniform and then a pointer and a length for each buffer, as built here.
        // `address` has checked each binding, and translated code checks every access against its length, except in
        // those of the library's shaders whose indices the tests in checked mode show to be in bounds.
        unsafe { self.launch_kernel(kernel, dispatch.grid, threads, arguments, dispatch.work) }
    }

    fn tuned(&self, op: &Op, inputs: &[Binding], outputs: &[Binding], workspace: &dyn Workspace) -> Result<bool> {
        Ok(!self.portable && tuned::run(self, op, inputs, &outputs[0], workspace)?)
    }

    fn keeps_memory_order(&self) -> bool {
        true
    }

    fn prefers_channels_last(&self, convolution: &Op) -> bool {
        crate::op::Conv::suits_channels_last(convolution)
    }

    fn matmul_loader(&self) -> Option<Box<dyn FnOnce() + Send + '_>> {
        (!self.portable).then(|| Box::new(|| self.tuned.cublas.load(self)) as _)
    }

    fn pace(&self) -> Result<()> {
        let overdue = lock(&self.uploads).overdue();
        overdue.map_or(Ok(()), |fence| fence.sleep())?;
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
        vec![
            ("NVRTC", compiler),
            ("cuBLAS", self.tuned.cublas.describe(self)),
            ("matrices", tuned::trial::describe(self)),
            ("uploads", transfers),
        ]
    }

    fn clock(&self) -> Option<&dyn Clock> {
        self.context.driver.elapsed_time.map(|_| self as _)
    }

    fn forget_programs(&self) {
        self.tuned.kernels.clear();
        self.context.forget_modules();
    }

    fn trim(&self) {
        *lock(&self.uploads) = Uploads::default();
        self.staging.trim();
        self.stream.forget_graphs();
        // If this wait finds the device lost, the context keeps that error for the next call.
        drop(self.synchronize());
    }
}

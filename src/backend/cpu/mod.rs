//! The CPU backend. It interprets any shader, and has tuned kernels for the heaviest ops. It is synchronous: work has
//! finished when its call returns.

mod elementary;
mod interp;
pub(crate) mod isa;
mod memory;
pub(crate) mod threads;
mod tuned;

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::{Auditor, Backend, Binding, Dispatch, Executable, Memory, Packer, Readback, Workspace};
use crate::Result;
use crate::error::ensure;
use crate::kernel::Shader;
use crate::op::tuning::{Class, Features, Tuning};
use crate::op::{CooperativeMatrices, Limits, Op};
use interp::{Checker, Sharing, Words};
use isa::Isa;
use memory::HostBuffer;
pub(crate) use memory::{is_host_memory, write_in_place};
use threads::Threads;

/// The interpreter addresses 32-bit words with 32 bits.
const MAX_BYTES: u64 = 4 << 32;
const LIMITS: Limits = Limits { max_binding_bytes: MAX_BYTES, max_buffer_bytes: MAX_BYTES, ..Limits::NONE };

/// How the CPU runs ops.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    /// Tuned kernels run the ops that they can, and the interpreter runs the shaders of the rest.
    Tuned,
    /// The interpreter runs every op's shaders.
    Untuned,
    /// As `Untuned`, and faults such as data races and accesses out of bounds are reported as errors.
    Checked,
    /// For tests: as `Untuned`, but with the shader variants that a GPU gets, and arithmetic as inexact as WGSL allows.
    Loose,
}

pub(crate) struct Cpu {
    isa: Isa,
    threads: Threads,
    mode: Mode,
    limits: Limits,
}

struct Compiled {
    shader: Arc<Shader>,
    program: interp::LaneProgram,
}

impl Cpu {
    pub fn new(threads: Threads, mode: Mode) -> Self {
        let matrices = (mode == Mode::Loose).then_some(CooperativeMatrices::of_halves(16));
        let gpu_tuning = || Tuning::of(Class::Integrated, Features { subgroup: 32, f16: true, matrices }, "").ok();
        let tuning = (mode == Mode::Loose).then(gpu_tuning).flatten().unwrap_or(LIMITS.tuning);
        Self { isa: Isa::best(), threads, mode, limits: Limits { tuning, matrices, ..LIMITS } }
    }

    pub fn with_isa(self, isa: Isa) -> Self {
        Self { isa, ..self }
    }

    fn engine(&self) -> tuned::Engine<'_> {
        tuned::Engine { isa: self.isa, threads: &self.threads }
    }
}

impl Backend for Cpu {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn alloc(&self, bytes: u64) -> Result<Memory> {
        Ok(Memory::new(Arc::new(HostBuffer::new(bytes, self.mode == Mode::Checked)?)))
    }

    fn write(&self, memory: &Memory, data: &[u8]) -> Result<()> {
        let buffer = memory.get::<HostBuffer>()?;
        let (first, len) = buffer.range(&(0..data.len() as u64))?;
        // SAFETY: the range is inside the buffer, which has no other user while it is written.
        unsafe { first.copy_from_nonoverlapping(data.as_ptr(), len) };
        buffer.set_written(len);
        Ok(())
    }

    fn read(&self, memory: &Memory, bytes: Range<u64>) -> Result<Box<dyn Readback>> {
        let unpacked = memory.get::<HostBuffer>()?.unpacked()?;
        let memory = unpacked.map_or_else(|| memory.clone(), |plain| Memory::new(Arc::new(plain)));
        Ok(Box::new(HostRead { memory, bytes }))
    }

    fn compile(&self, shader: &Arc<Shader>) -> Result<Executable> {
        // In tuned mode, the library's shaders call the tuned kernels' SIMD versions of transcendental functions.
        let simd_version = |name: &str| {
            tuned::FastForm::transcendental(name, self.isa).filter(|_| self.mode == Mode::Tuned && !shader.is_users)
        };
        let program = interp::compile(shader, self.mode, &simd_version)?;
        Ok(Executable::new(Arc::new(Compiled { shader: shader.clone(), program })))
    }

    fn launch(&self, dispatch: &Dispatch) -> Result<()> {
        let Compiled { shader, program } = dispatch.program.get()?;
        let name = shader.source.name();
        let fits = dispatch.bindings.len() == shader.writable.len()
            && dispatch.bindings.iter().all(|binding| binding.bytes.start + 4 <= binding.bytes.end);
        ensure!(fits, Kernel, "{name}: the buffers given are not the {} that it binds", shader.writable.len());
        let mut uniform = dispatch.params.to_vec();
        uniform.resize((shader.uniform_bytes as usize).div_ceil(4).max(1), 0);
        // SAFETY: the vector outlives the run, and nothing writes it.
        let mut buffers = vec![unsafe { Words::new(uniform.as_mut_ptr(), uniform.len(), Sharing::ReadOnly) }];
        for (binding, &writable) in dispatch.bindings.iter().zip(&shader.writable) {
            let (first, len) = binding.host_bytes()?;
            let mut outputs = dispatch.bindings.iter().zip(&shader.writable).filter(|&(_, &writable)| writable);
            let is_written = writable || outputs.any(|(output, _)| output.memory.is(binding.memory));
            let sharing = match (is_written, shader.is_users) {
                (false, _) => Sharing::ReadOnly,
                (true, false) => Sharing::Disjoint,
                (true, true) => Sharing::Contested,
            };
            // SAFETY: the dispatch borrows the memory for the whole run, and written memory has no user outside it. A
            // user's kernel may race, so it writes with atomics. The library's shaders are tested for races in checked
            // mode.
            buffers.push(unsafe { Words::new(first.cast(), len / 4, sharing) });
        }
        if self.mode != Mode::Checked {
            return program.run(self.isa, &self.threads, &buffers, dispatch.grid, dispatch.work);
        }
        let mut written = Vec::new();
        for binding in dispatch.bindings {
            written.push(&binding.memory.get::<HostBuffer>()?.written()[binding.bytes.start as usize / 4..]);
        }
        program.run_checked(
            self.isa,
            &buffers,
            dispatch.grid,
            Checker::new(program, &shader.source, &buffers, &written, dispatch.grid)?,
        )
    }

    fn tuned(&self, op: &Op, inputs: &[Binding], outputs: &[Binding], workspace: &dyn Workspace) -> Result<bool> {
        Ok(self.mode == Mode::Tuned && tuned::run(self.isa, &self.threads, op, inputs, outputs, workspace)?)
    }

    fn keeps_memory_order(&self) -> bool {
        true
    }

    fn prefers_channels_last(&self, convolution: &Op) -> bool {
        tuned::prefers_channels_last(convolution)
    }

    fn packer(&self) -> Option<&dyn Packer> {
        (self.mode == Mode::Tuned).then_some(self)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn auditor(&self) -> Option<&dyn Auditor> {
        (self.mode == Mode::Checked).then_some(self)
    }
}

impl Auditor for Cpu {
    fn forget(&self, memory: &Memory) -> Result<()> {
        memory.get::<HostBuffer>().map(|buffer| buffer.set_written(0))
    }

    fn expect_written(&self, op: &str, memory: &Memory, bytes: u64) -> Result<()> {
        memory.get::<HostBuffer>()?.expect_written(op, bytes as usize)
    }
}

/// A readback that is ready at once, and copies in `finish`. The caller keeps the buffer from being reused until then.
struct HostRead {
    memory: Memory,
    bytes: Range<u64>,
}

impl Readback for HostRead {
    fn poll_ready(&mut self, _: &mut Context) -> Poll<()> {
        Poll::Ready(())
    }

    fn finish(self: Box<Self>, target: &mut [u8]) -> Result<()> {
        self.memory.get::<HostBuffer>()?.read(&self.bytes, target)
    }
}

//! The [`Backend`] trait, which the CPU, CUDA and wgpu backends implement. A backend sees memory, shaders and ops,
//! never a tensor.
#![allow(unsafe_code)]

pub(crate) mod adapter;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod alarm;
pub(crate) mod clock;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod code_cache;
pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
pub(crate) mod library;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod matrix_trial;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod portable;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::Result;
use crate::error::error;
use crate::kernel::Shader;
use crate::op::{Limits, Op, Spec};

/// A shared, type-erased object that a backend made. Only that backend knows the type to downcast it to.
#[derive(Clone)]
pub(crate) struct Handle(Arc<dyn Any + Send + Sync>);

impl Handle {
    pub fn new(inner: Arc<impl Any + Send + Sync>) -> Self {
        Self(inner)
    }

    /// Whether both handles refer to the same object.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// A number that stays the same while the object lives, and that no other live object has.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub fn get<T: Any>(&self) -> Result<&T> {
        self.0
            .downcast_ref()
            .ok_or_else(|| error!(DeviceMismatch, "a buffer or shader reached another device's backend"))
    }
}

/// An allocation from [`Backend::alloc`].
pub(crate) type Memory = Handle;
/// A shader from [`Backend::compile`].
pub(crate) type Executable = Handle;

/// A range of an allocation, as a shader or a tuned op sees it.
#[derive(Clone)]
pub(crate) struct Binding<'a> {
    pub memory: &'a Memory,
    /// Not empty. It starts at a multiple of 256, and its length is a multiple of 16, or of 4 for a user's kernel.
    pub bytes: Range<u64>,
}

impl Binding<'_> {
    /// The bytes `window` of the same memory, cut off at this binding's end.
    pub fn narrowed(&self, window: Range<u64>) -> Self {
        Self { memory: self.memory, bytes: window.start..window.end.min(self.bytes.end) }
    }
}

/// One run of a compiled shader over a grid of workgroups.
pub(crate) struct Dispatch<'a> {
    pub program: &'a Executable,
    /// The first words of the shader's uniform struct. The rest of the struct reads as zero.
    pub params: &'a [u32],
    /// The buffers, in binding order. Memory that is written is bound only once, except that on the CPU an elementwise
    /// op that runs in place also binds it as an input.
    pub bindings: &'a [Binding<'a>],
    /// Workgroups, 1 to 65,535 along each axis.
    pub grid: [u32; 3],
    /// The dispatch's estimated cost, in the unit of [`Limits::work_budget`].
    pub work: u64,
}

/// The memory and the execution of one device.
///
/// Writes, launches and reads take effect in the order of their calls, from whichever threads.
///
/// After `OutOfMemory`, the device frees its cached memory and repeats the call. So a launch that returns that error
/// must not have run.
pub(crate) trait Backend: Any + Send + Sync {
    fn limits(&self) -> &Limits;

    /// Allocates memory, which may hold anything. `bytes` is a multiple of 256, within the limits. The memory may be
    /// dropped while work on it is in flight.
    fn alloc(&self, bytes: u64) -> Result<Memory>;

    /// Copies `data` to the start of `memory`. The rest of its last word may change too.
    fn write(&self, memory: &Memory, data: &[u8]) -> Result<()>;

    /// Starts to fetch any range of bytes that is not empty, without waiting for the device.
    fn read(&self, memory: &Memory, bytes: Range<u64>) -> Result<Box<dyn Readback>>;

    fn compile(&self, shader: &Arc<Shader>) -> Result<Executable>;

    /// Compiles now whatever else `program` needs for a dispatch that writes over one of its inputs.
    fn compile_for_in_place(&self, _program: &Executable) -> Result<()> {
        Ok(())
    }

    /// The most work for one dispatch of `program`. It exceeds [`Limits::work_budget`] where the backend has measured
    /// that more is safe, and it may change at any time, so no result may depend on it.
    fn work_budget(&self, _program: &Executable) -> u64 {
        self.limits().work_budget
    }

    /// Runs or queues a dispatch, without waiting for the device.
    fn launch(&self, dispatch: &Dispatch) -> Result<()>;

    /// Computes `op` with the backend's own kernel and returns `true`, or returns `false` so that the op's shaders run.
    fn tuned(&self, _op: &Op, _inputs: &[Binding], _outputs: &[Binding], _: &dyn Workspace) -> Result<bool> {
        Ok(false)
    }

    /// Whether the backend's kernels are equally fast whatever the order of a result's axes in memory. If so, a result
    /// takes the order of its inputs, which keeps images channels-last between convolutions.
    fn keeps_memory_order(&self) -> bool {
        false
    }

    /// Whether this convolution is faster with a channels-last result. The answer is the same with tuned paths off.
    fn prefers_channels_last(&self, _convolution: &Op) -> bool {
        false
    }

    /// The backend's [`Packer`], if its tuned paths multiply a packed weight faster than a plain one.
    fn packer(&self) -> Option<&dyn Packer> {
        None
    }

    /// A slow job that the backend's first matmul does unless it has been done, such as loading a library.
    fn matmul_loader(&self) -> Option<Box<dyn FnOnce() + Send + '_>> {
        None
    }

    /// Waits until no more than a bounded amount of work is in flight. It is called between ops.
    fn pace(&self) -> Result<()> {
        Ok(())
    }

    /// Waits for everything launched so far.
    fn synchronize(&self) -> Result<()>;

    /// Fails with `DeviceLost` once the driver has lost the device. It must be cheap, since every op calls it.
    fn check_alive(&self) -> Result<()> {
        Ok(())
    }

    /// Waits for the work in flight, and frees what was dropped and what the backend keeps for reuse.
    fn trim(&self) {}

    /// Labelled facts that affect the device's speed and are not in its `DeviceInfo`, for `wgtensor doctor`. The call
    /// may be slow.
    fn details(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// Empties the caches behind [`Self::compile`] and the tuned paths. Compiled shaders that are still held stay
    /// usable.
    fn forget_programs(&self) {}

    /// The device's own clock, if it has one.
    fn clock(&self) -> Option<&dyn clock::Clock> {
        None
    }

    /// The backend's [`Auditor`], which only the CPU has, in checked mode.
    fn auditor(&self) -> Option<&dyn Auditor> {
        None
    }
}

/// Prepacks a [`Weight`](crate::Weight) in the format that a backend's tuned paths read, so that the original can be
/// freed.
///
/// `weight` is `[out, in / groups, kernel..]`, and covers all of its buffer. The packed memory then replaces that
/// buffer. [`Backend::read`] gives its elements in their original order, and [`Backend::tuned`] declines an op that
/// cannot use the packed format. Packed memory is never written or bound to a shader.
pub(crate) trait Packer {
    /// The size of the packed form, or `None` if this weight is as fast without it.
    fn packed_bytes(&self, weight: &Spec, groups: usize) -> Option<u64>;

    /// Fills `packed` from `plain`. `packed` has [`Self::packed_bytes`] bytes and no other user.
    fn pack(&self, weight: &Spec, groups: usize, plain: &Binding, packed: &Memory) -> Result<()>;

    /// Writes the elements to `plain`, at the positions that they had before packing. `plain` has no other user.
    fn unpack(&self, packed: &Memory, plain: &Memory) -> Result<()>;
}

/// Identifies a packed copy of a weight: the name of the packing method, and the view of the buffer that was packed. A
/// cached copy is reused only if both match.
#[derive(Clone, PartialEq)]
pub(crate) struct PackFormat {
    pub method: &'static str,
    pub view: Spec,
}

/// Scratch memory for a tuned path, which counts toward the device's limit. The workspace holds each allocation until
/// the op ends, even if the caller drops its handle.
pub(crate) trait Workspace: Sync {
    /// The row of the tuning table for this op. It differs from the backend's own once the device has been tuned.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    fn tuning(&self) -> &crate::op::tuning::Tuning;

    /// In a dry run, a tuned path of a GPU notes its launches here, and makes none of them.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    fn dry_run(&self) -> Option<&dyn DryRun> {
        None
    }

    /// Allocates memory, which may hold anything.
    fn temporary(&self, bytes: u64) -> Result<Memory>;

    /// A packed copy of the input at position `input`, which `pack` has filled, now or for an earlier op. Gives `None`
    /// on a buffer's first use, if the buffer has a copy in another format, or if memory is short.
    fn packed(
        &self,
        input: usize,
        format: &PackFormat,
        bytes: u64,
        pack: &dyn Fn(&Memory) -> Result<()>,
    ) -> Result<Option<Memory>>;

    /// Runs another op's shaders as a step of the tuned path, so that the path needs no kernel of its own for that step.
    /// The op takes no indices, and the device can bind its operands whole.
    fn run(&self, op: &Op, inputs: &[Binding], output: &Binding) -> Result<()>;
}

/// Compiles one of the kernels of a backend's tuned paths, when it is given that backend.
pub(crate) type Compilation = Box<dyn Fn(&dyn Backend) -> Result<()> + Send + Sync>;

/// Takes note of what a tuned path would launch.
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(crate) trait DryRun {
    /// `launch` is a hash of the kernel, its grid, and its arguments other than addresses.
    fn note_launch(&self, launch: u64);

    /// `kernel` is a hash of everything that decides what `compilation` compiles.
    fn note_kernel(&self, kernel: u64, compilation: Compilation);
}

/// Tracks which bytes have been written across the launches of one op, to find output that a shader left unwritten.
pub(crate) trait Auditor {
    /// Marks all of `memory` as unwritten, because it has been allocated to a new buffer.
    fn forget(&self, memory: &Memory) -> Result<()>;

    /// Fails unless the first `bytes` of `memory` have been written since [`Self::forget`].
    fn expect_written(&self, op: &str, memory: &Memory, bytes: u64) -> Result<()>;
}

/// A copy from the device to the host that is in progress. It may be dropped at any point.
pub(crate) trait Readback: Send {
    /// Ready once [`Self::finish`] would not wait. It makes progress with nobody else polling the device.
    fn poll_ready(&mut self, context: &mut Context) -> Poll<()>;

    /// Waits for the bytes, and copies them to `target`, which has the length that was asked for.
    fn finish(self: Box<Self>, target: &mut [u8]) -> Result<()>;
}

/// Runs one workgroup of a trial shader, which has no uniform, and waits for its `output`. That is its last binding.
#[cfg(any(feature = "wgpu", feature = "cuda"))]
fn run_once(backend: &dyn Backend, shader: Arc<Shader>, inputs: &[Vec<u8>], output: &mut [u8]) -> Result<()> {
    let program = backend.compile(&shader)?;
    let sizes = Vec::from_iter(inputs.iter().map(Vec::len).chain([output.len()]).map(|bytes| bytes as u64));
    let buffers = sizes.iter().map(|bytes| backend.alloc(bytes.next_multiple_of(256))).collect::<Result<Vec<_>>>()?;
    inputs.iter().zip(&buffers).try_for_each(|(bytes, memory)| backend.write(memory, bytes))?;
    let bindings = Vec::from_iter(buffers.iter().zip(sizes).map(|(memory, bytes)| Binding { memory, bytes: 0..bytes }));
    backend.launch(&Dispatch { program: &program, params: &[], bindings: &bindings, grid: [1; 3], work: 1 })?;
    backend.read(&buffers[inputs.len()], 0..output.len() as u64)?.finish(output)
}

/// Fails unless the target of a [`Readback`] of `bytes` has exactly that length.
#[cfg(any(feature = "wgpu", feature = "cuda"))]
fn expect_room(bytes: usize, target: &[u8]) -> Result<()> {
    let room = target.len();
    crate::error::ensure!(bytes == room, InvalidArgument, "a read of {bytes} bytes was given room for {room}");
    Ok(())
}

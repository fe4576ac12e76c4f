//! What every way to compute must offer. A backend sees memory, shaders and ops, never a tensor.
#![allow(unsafe_code)]

pub(crate) mod adapter;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod alarm;
pub(crate) mod clock;
pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
pub(crate) mod library;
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

/// Something that a backend made, and that only it can look into.
#[derive(Clone)]
pub(crate) struct Handle(Arc<dyn Any + Send + Sync>);

impl Handle {
    pub fn new(inner: Arc<impl Any + Send + Sync>) -> Self {
        Self(inner)
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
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
pub(crate) type Program = Handle;

/// A range of an allocation, as a shader or a tuned op sees it.
#[derive(Clone)]
pub(crate) struct Binding<'a> {
    pub memory: &'a Memory,
    /// Not empty. It starts at a multiple of 256, and its length is a multiple of 16, or of 4 for a user's kernel.
    pub bytes: Range<u64>,
}

impl Binding<'_> {
    /// The part of it that lies in `window`.
    pub fn narrowed(&self, window: Range<u64>) -> Self {
        Self { memory: self.memory, bytes: window.start..window.end.min(self.bytes.end) }
    }
}

/// One run of a program.
pub(crate) struct Dispatch<'a> {
    pub program: &'a Program,
    /// The start of the uniform; what the shader's struct has beyond it reads as zero.
    pub params: &'a [u32],
    /// In binding order. Memory that is written is bound only once, but on the CPU a chain may also read it.
    pub bindings: &'a [Binding<'a>],
    /// Workgroups, 1 to 65,535 along each axis.
    pub grid: [u32; 3],
    /// Its estimated cost, in the unit of [`Limits::work_budget`].
    pub work: u64,
}

/// Writes, launches and reads take effect in the order of their calls, from whichever threads.
///
/// After `OutOfMemory` the device trims and makes the same call again, so a launch that fails so has not run.
pub(crate) trait Backend: Any + Send + Sync {
    fn limits(&self) -> &Limits;

    /// Memory with any content. `bytes` is a multiple of 256, within the limits. Dropping it is safe while work on it is
    /// in flight.
    fn alloc(&self, bytes: u64) -> Result<Memory>;

    /// Copies `data` to the start of `memory`. The rest of its last word may change too.
    fn write(&self, memory: &Memory, data: &[u8]) -> Result<()>;

    /// Starts to fetch any range of bytes that is not empty, without waiting for the device.
    fn read(&self, memory: &Memory, bytes: Range<u64>) -> Result<Box<dyn Readback>>;

    fn compile(&self, shader: &Arc<Shader>) -> Result<Program>;

    /// Runs or queues a dispatch, without waiting for the device.
    fn launch(&self, dispatch: &Dispatch) -> Result<()>;

    /// Computes `op` by a faster way than its shader, or declines with `false`.
    fn tuned(&self, _op: &Op, _inputs: &[Binding], _outputs: &[Binding], _: &dyn Workspace) -> Result<bool> {
        Ok(false)
    }

    /// Whether its kernels are as fast with a result's axes in any order in memory. If so, a result takes the order of
    /// its inputs, which keeps images channels-last between convolutions and saves the copy after attention.
    fn keeps_memory_order(&self) -> bool {
        false
    }

    /// Whether this convolution is faster with a channels-last result. The answer is the same with tuned paths off.
    fn prefers_channels_last(&self, _convolution: &Op) -> bool {
        false
    }

    /// Its way to pack weights, if its tuned paths multiply some other form faster than the plain one.
    fn packer(&self) -> Option<&dyn Packer> {
        None
    }

    /// Waits until no more than a bounded amount of work is in flight. It is called between ops.
    fn pace(&self) -> Result<()> {
        Ok(())
    }

    /// Waits for everything launched so far.
    fn synchronize(&self) -> Result<()>;

    /// `DeviceLost` once the driver has given the device up. It is cheap.
    fn check_alive(&self) -> Result<()> {
        Ok(())
    }

    /// Waits for the work in flight, and frees what was dropped and what the backend keeps for reuse.
    fn trim(&self) {}

    /// What decides the device's speed and is not in its description, as labelled lines for the doctor. It may be slow.
    fn details(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// Empties the caches behind [`Self::compile`] and the tuned paths. Programs that are still held stay usable.
    fn forget_programs(&self) {}

    /// The device's own clock, if it has one.
    fn clock(&self) -> Option<&dyn clock::Clock> {
        None
    }

    /// The backend's shader checks, if it has them turned on.
    fn auditor(&self) -> Option<&dyn Auditor> {
        None
    }
}

/// Keeps a [`Weight`](crate::Weight) in the form that a backend's tuned paths read, and in no other.
///
/// `weight` is `[out, in / groups, kernel..]`, and covers all of its buffer. The packed memory then stands for that
/// buffer. [`Backend::read`] gives its elements as they were, and [`Backend::tuned`] declines an op that cannot use
/// the packed form. It is never written or bound to a shader.
pub(crate) trait Packer {
    /// The size of the packed form, or `None` if this weight is as fast without it.
    fn packed_bytes(&self, weight: &Spec, groups: usize) -> Option<u64>;

    /// Fills `packed`, which has [`Self::packed_bytes`] and no other user, from `plain`.
    fn pack(&self, weight: &Spec, groups: usize, plain: &Binding, packed: &Memory) -> Result<()>;

    /// Writes the elements back to `plain`, which has no other user, where they were before they were packed.
    fn unpack(&self, packed: &Memory, plain: &Memory) -> Result<()>;
}

/// How a weight is packed: the method, and the view that it is given.
#[derive(Clone, PartialEq)]
pub(crate) struct Form {
    pub method: &'static str,
    pub view: Spec,
}

/// Memory for a tuned path, which counts toward the device's limit. What it gives is held until the op ends.
pub(crate) trait Workspace: Sync {
    /// Memory with any content.
    fn temporary(&self, bytes: u64) -> Result<Memory>;

    /// A copy of one input that `pack` has filled, now or for an earlier op. There is none on a buffer's first use,
    /// if the buffer has a copy in another form, or if memory is short.
    fn packed(
        &self,
        input: usize,
        form: &Form,
        bytes: u64,
        pack: &dyn Fn(&Memory) -> Result<()>,
    ) -> Result<Option<Memory>>;

    /// Runs another op's shaders as a step of the tuned path, so that the path needs no kernel of its own for that step.
    /// The op takes no indices, and the device can bind its operands whole.
    fn run(&self, op: &Op, inputs: &[Binding], output: &Binding) -> Result<()>;
}

/// Tracks which bytes hold a value, across the launches of one op.
pub(crate) trait Auditor {
    /// `memory` has a new owner, so what it holds means nothing.
    fn forget(&self, memory: &Memory) -> Result<()>;

    /// Fails unless the first `bytes` of `memory` have been written since.
    fn expect_written(&self, op: &str, memory: &Memory, bytes: u64) -> Result<()>;
}

/// Bytes on their way to the host. It may be dropped at any point.
pub(crate) trait Readback: Send {
    /// Ready once [`Self::finish`] would not wait. It makes progress with nobody else polling the device.
    fn poll_ready(&mut self, context: &mut Context) -> Poll<()>;

    /// Waits for the bytes, and copies them to `target`, which has the length that was asked for.
    fn finish(self: Box<Self>, target: &mut [u8]) -> Result<()>;
}

//! The public [`Tensor`]: a strided view of a buffer on one device.
//!
//! Each family of ops has a thin file here, which checks the arguments, describes the work as an [`Op`] and hands it to
//! the device. Elementwise ops are deferred instead: see `pending_chain.rs` and `deferred.rs`.

mod arrange;
mod assign;
mod attention;
mod background;
mod bench;
mod channels;
mod conv;
mod create;
mod deferred;
mod display;
mod einsum;
mod elementwise;
mod fft;
mod index;
#[cfg(feature = "wgpu-31")]
mod interop;
mod kernel;
mod linalg;
mod norm;
mod order;
mod pending_chain;
mod pool;
mod product;
mod read;
mod reduce;
mod resize;
mod rope;
mod shared;
mod softmax;
mod view;
mod weight;

use arrayvec::ArrayVec;

pub use arrange::PadMode;
pub use attention::Attention;
pub use bench::Timing;
pub use conv::{Conv, PerAxis};
pub use elementwise::Operand;
pub use kernel::{Kernel, Launch};
pub use pool::Pool;
pub use resize::Resize;
pub use rope::Rope;
pub use weight::Weight;

use crate::device::{Buffer, Waiting};
use crate::error::{ensure, error};
use crate::layout::Layout;
use crate::op::{Op, Spec};
use crate::{DType, Device, Result};
use deferred::Storage;
use shared::Shared;

/// An n-dimensional array on a [`Device`]. It behaves as a value, and a clone shares its memory.
///
/// Elementwise ops are deferred, and run as one launch when something else needs their result.
///
/// ```
/// use wgtensor::{Device, Tensor};
///
/// let x = Tensor::from_slice(&[1.0_f32, -2.0, 3.0, -4.0], [2, 2], &Device::auto()?)?;
/// assert_eq!(x.mul(2)?.relu()?.sum(1)?.to_vec::<f32>()?, [2.0, 6.0]);
/// # Ok::<(), wgtensor::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "ops return a new tensor, and leave their operands as they are"]
pub struct Tensor {
    storage: Shared<Storage>,
    spec: Spec,
}

impl Tensor {
    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.spec.shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.spec.dtype
    }

    /// The device that holds the elements.
    pub fn device(&self) -> &Device {
        &self.storage.device
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.layout().rank()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.layout().len()
    }

    /// Whether an axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.layout().is_empty()
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.spec.layout
    }

    fn from_buffer(buffer: Buffer, spec: Spec, device: &Device) -> Self {
        Self { storage: Shared::new(Storage::ready(buffer, device)), spec }
    }

    /// The same view, whose ops run on `handle`, another handle of its device. It does not keep the memory from being
    /// reused, so it must not outlive `self`.
    pub(crate) fn on_handle(&self, handle: &Device) -> Result<Self> {
        Ok(Self::from_buffer(self.storage.buffer(Waiting::Allowed)?.alias(), self.spec.clone(), handle))
    }

    /// A tensor whose elements may be anything, for a dry run.
    pub(crate) fn unwritten(op: &str, shape: &[usize], dtype: DType, device: &Device) -> Result<Self> {
        let spec = Spec::dense(dtype, crate::layout::checked_shape(op, shape)?);
        Ok(Self::from_buffer(device.alloc(op, spec.bytes())?, spec, device))
    }

    /// Another view of the same storage.
    fn viewed(&self, layout: Layout) -> Self {
        Self { storage: self.storage.clone(), spec: self.spec.viewed(layout) }
    }
}

/// Fails unless every tensor is on `device`.
fn expect_device<'a>(op: &str, device: &Device, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    for other in tensors.into_iter().map(Tensor::device) {
        ensure!(
            other == device,
            DeviceMismatch,
            "{op}: one tensor is on {device} and another on {other}{}; move one, as in `x.to_device(y.device())`",
            if other.info().id == device.info().id { ", opened a second time by a builder" } else { "" }
        );
    }
    Ok(())
}

/// Runs an op, and gives its `N` results. `inputs` are the tensors behind `op.inputs`, in the same order.
fn run_all<const N: usize>(op: Op, device: &Device, inputs: &[&Tensor]) -> Result<[Tensor; N]> {
    expect_device(op.name, device, inputs.iter().copied())?;
    let mut buffers = ArrayVec::<&Buffer, { Op::MAX_INPUTS }>::new();
    for input in inputs {
        buffers.push(input.storage.buffer(Waiting::Allowed)?);
    }
    let outputs = device.run(&op, &buffers, Waiting::Allowed)?.into_iter().zip(&op.outputs).take(N);
    let tensors: ArrayVec<Tensor, N> =
        outputs.map(|(buffer, spec)| Tensor::from_buffer(buffer, spec.clone(), device)).collect();
    tensors.into_inner().map_err(|_| error!(Kernel, "{}: the op does not have {N} results", op.name))
}

/// As [`run_all`], for an op with one result and at least one input.
fn run(op: Op, inputs: &[&Tensor]) -> Result<Tensor> {
    run_all(op, inputs[0].device(), inputs).map(|[result]| result)
}

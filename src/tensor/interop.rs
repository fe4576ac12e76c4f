//! Tensors to and from the buffers of an app that uses wgpu itself.

use super::Tensor;
use crate::device::Waiting;
use crate::layout::checked_shape;
use crate::op::Spec;
use crate::{DType, Device, Result};

impl Tensor {
    /// The buffer that holds the elements, in row-major order from its first byte, for the app to draw or copy from.
    ///
    /// It has `STORAGE`, `COPY_SRC` and `VERTEX` usage, and may be longer than the elements. The work that fills it has
    /// been submitted, so the app's next submission sees it. A dense tensor is not copied: do not write or destroy the
    /// buffer while the tensor is in use. The library never writes or reuses it again.
    ///
    /// It waits for the GPU only to check indices that were computed there.
    pub fn to_wgpu_buffer(&self) -> Result<wgpu::Buffer> {
        const OP: &str = "to_wgpu_buffer";
        let dense = if self.starts_its_buffer() { self.clone() } else { self.copied(OP)? };
        self.device().lend(dense.storage.buffer(Waiting::Allowed)?).map_err(|fault| fault.within(OP))
    }

    /// A tensor of the elements at the start of one of the app's buffers, as they are after the work that the app has
    /// submitted.
    ///
    /// The buffer needs `STORAGE` usage, and to be of the wgpu device behind `device`. The tensor is a copy made on the
    /// GPU, so the app may change or destroy the buffer at once. A Bool is a byte, and true unless it is 0.
    pub fn from_wgpu_buffer(
        buffer: wgpu::Buffer,
        shape: impl AsRef<[usize]>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        const OP: &str = "from_wgpu_buffer";
        let stored = if dtype == DType::Bool { DType::U8 } else { dtype };
        let spec = Spec::dense(stored, checked_shape(OP, shape.as_ref())?);
        let bytes = spec.bytes();
        let copy = |borrowed| Self::from_buffer(borrowed, spec, device).cast(dtype)?.copied(OP);
        device.borrow(buffer, bytes, copy).map_err(|fault| fault.within(OP))
    }
}

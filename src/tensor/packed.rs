//! The weights of ONNX models, in the form that a device multiplies them in.

use super::Tensor;
use crate::Result;
use crate::device::Waiting;
use crate::op::Role;

impl Tensor {
    /// The same weight, kept only in the form that the device multiplies it in, if it has one.
    pub(crate) fn into_packed(self, role: Role) -> Result<Tensor> {
        let (device, plain) = (self.device(), self.storage.buffer(Waiting::Allowed)?);
        if plain.bytes != self.spec.bytes() || !self.layout().is_contiguous() {
            return Ok(self);
        }
        let packed = device.packed_only(plain, &self.spec, role)?;
        Ok(packed.map(|buffer| Tensor::from_buffer(buffer, self.spec.clone(), device)).unwrap_or(self))
    }
}

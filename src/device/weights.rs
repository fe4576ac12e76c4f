//! Buffers that hold a weight only in its backend's packed form.

use super::{Buffer, Device};
use crate::Result;
use crate::op::Spec;

impl Device {
    /// A buffer that stands for `plain` and holds only the packed form of `weight`, which covers all of `plain`.
    /// It is `None` if the backend has no faster form for this weight, or has no room for it beside `plain`.
    pub(crate) fn pack_weight(&self, plain: &Buffer, weight: &Spec, groups: usize) -> Result<Option<Buffer>> {
        let packer = self.core.backend.packer();
        let Some((packer, bytes)) = packer.and_then(|packer| Some((packer, packer.packed_bytes(weight, groups)?)))
        else {
            return Ok(None);
        };
        let Some(mut packed) = self.alloc_if_room(bytes)? else { return Ok(None) };
        // Neither goes back to the pool: the packed memory cannot be reused, and the plain one would lie idle there.
        packed.mark_lent();
        plain.mark_lent();
        packer.pack(weight, groups, &plain.whole(), &packed.memory)?;
        (packed.bytes, packed.is_packed_weight) = (plain.bytes, true);
        Ok(Some(packed))
    }

    /// The buffer that a packed weight stands for, made again. It is `None` for any other buffer.
    pub(crate) fn unpack_weight(&self, op: &str, buffer: &Buffer) -> Result<Option<Buffer>> {
        let Some(packer) = self.core.backend.packer().filter(|_| buffer.is_packed_weight) else { return Ok(None) };
        let plain = self.alloc(op, buffer.bytes)?;
        packer.unpack(&buffer.memory, &plain.memory).map(|()| Some(plain))
    }
}

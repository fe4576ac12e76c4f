//! Passes buffers between a device and the app's own wgpu code.

use std::any::Any;

use super::{Buffer, Device};
use crate::Result;
use crate::backend::wgpu::Wgpu;
use crate::error::{ensure, error};

impl Device {
    /// Gives the app a handle on `buffer`, which from then on is never written or reused.
    pub(crate) fn lend(&self, buffer: &Buffer) -> Result<wgpu::Buffer> {
        let backend = self.wgpu()?;
        // The app reads the buffer outside the library, so this is the last chance to report a bad index.
        buffer.checks.iter().try_for_each(|status| self.check_status(status))?;
        buffer.mark_lent();
        backend.export(&buffer.memory)
    }

    /// Calls `launch` with the first `bytes` of the app's buffer, and submits that work before the app can change the
    /// buffer.
    pub(crate) fn borrow<T>(
        &self,
        raw: wgpu::Buffer,
        bytes: u64,
        launch: impl FnOnce(Buffer) -> Result<T>,
    ) -> Result<T> {
        let (backend, size, needed) = (self.wgpu()?, raw.size(), bytes.next_multiple_of(4));
        ensure!(
            size >= needed,
            Shape,
            "the shape and dtype take {needed} bytes in whole words, and the buffer has {size}"
        );
        let outcome = launch(Buffer::foreign(backend.import(raw)?, bytes, needed))?;
        backend.submit()?;
        Ok(outcome)
    }

    fn wgpu(&self) -> Result<&Wgpu> {
        let backend: &dyn Any = &*self.core.backend;
        backend.downcast_ref().ok_or_else(|| {
            error!(
                DeviceMismatch,
                "{self} is not a wgpu device; use the one from `open_wgpu`, and `to_device` to reach it"
            )
        })
    }
}

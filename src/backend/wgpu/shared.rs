//! Runs the backend on a wgpu device that the app made, and passes buffers to and from the app.

use std::sync::Arc;

use wgpu::BufferUsages;

use super::driver::Driver;
use super::{Wgpu, instance};
use crate::backend::adapter::{Adapter, GpuOptions};
use crate::backend::{Backend, Memory};
use crate::error::{ensure, error};
use crate::{ErrorKind, Result};

impl Wgpu {
    pub fn share(device: wgpu::Device, queue: &wgpu::Queue, options: GpuOptions) -> Result<(Self, Adapter)> {
        let info = device.adapter_info();
        let api = instance::api_of(info.backend).ok_or_else(|| {
            error!(
                Unsupported,
                "the device is on {}; ask wgpu for `Backends::PRIMARY`, or use `Device::auto()`", info.backend
            )
        })?;
        expect_enough(&device.limits())?;
        let driver = Driver::on(device, queue, true)?;
        driver.check_alive()?;
        let adapter = instance::describe(info, api);
        Ok((Self::on(Arc::new(driver), &adapter, options)?, adapter))
    }

    /// Submits the batch, and returns the buffer behind `memory` for the app to use.
    pub fn export(&self, memory: &Memory) -> Result<wgpu::Buffer> {
        self.submit()?;
        Ok(self.binder.storage(memory, 0)?.raw.clone())
    }

    /// Wraps the app's buffer as memory that shaders may read.
    pub fn import(&self, buffer: wgpu::Buffer) -> Result<Memory> {
        self.check_alive()?;
        let usage = buffer.usage();
        ensure!(
            usage.contains(BufferUsages::STORAGE),
            InvalidArgument,
            "the buffer has {usage:?}; make it with STORAGE too"
        );
        // wgpu notices that a buffer is mapped only at submission, and would discard a whole batch. So the buffer is
        // first tested in a submission of its own.
        let transition = wgpu::BufferTransition { buffer: &buffer, state: wgpu::BufferUses::STORAGE_READ_ONLY };
        match self.driver.submit(|encoder| encoder.transition_resources([transition].into_iter(), [].into_iter())) {
            Ok(_) => Ok(self.binder.adopt(buffer)),
            Err(fault) if fault.kind() == ErrorKind::Kernel => {
                let way_out = "it must be of this device, unmapped and not destroyed";
                Err(error!(InvalidArgument, "wgpu refuses the buffer ({fault}); {way_out}").caused_by(fault))
            }
            Err(fault) => Err(fault),
        }
    }

    /// Submits what is recorded, so that it runs before whatever the app submits next.
    pub fn submit(&self) -> Result<()> {
        self.flush(&mut *self.queue()?).map(drop)
    }
}

/// Refuses a device whose limits are below wgpu's `downlevel_defaults`, since most shaders could not run on it.
fn expect_enough(limits: &wgpu::Limits) -> Result<()> {
    let least = wgpu::Limits::downlevel_defaults();
    macro_rules! expect {
        ($($limit:ident $holds:tt),+) => {$(
            ensure!(
                limits.$limit $holds least.$limit,
                Unsupported,
                "the device's {} is {}, and ops need {}; ask wgpu for `Limits::downlevel_defaults()` or better",
                stringify!($limit), limits.$limit, least.$limit
            );
        )+};
    }
    expect!(
        max_storage_buffers_per_shader_stage >=,
        max_compute_invocations_per_workgroup >=,
        max_compute_workgroup_size_x >=,
        max_compute_workgroup_storage_size >=,
        max_compute_workgroups_per_dimension >=,
        max_uniform_buffer_binding_size >=,
        min_storage_buffer_offset_alignment <=
    );
    Ok(())
}

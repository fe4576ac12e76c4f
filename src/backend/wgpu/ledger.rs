//! Proof that the device ran what it was given, since a driver may drop work and report success. Metal does so with a
//! command buffer that failed (wgpu issue 9545), and a read would then return stale data.
//!
//! wgpu makes a command buffer of each compute pass, and of each run of copies between passes. Any one of them may fail
//! alone, so each leaves a trace in a small buffer on the device:
//!
//! 1. A run of copies ends by clearing the next of a few marks.
//! 2. A pass ends with `ledger.wgsl`, which adds one to a serial number for itself and one for each cleared mark, and
//!    sets the marks again.
//! 3. A read also fetches that buffer, as a [`Receipt`], and compares it with what the host has counted.
//!
//! The serial number of a device that dropped anything stays too low, so any later read finds the loss.

use std::sync::{Arc, LazyLock};

use wgpu::BufferUsages;

use super::binder::Binder;
use super::driver::Driver;
use super::pipeline::Pipeline;
use super::staging::{Staging, StagingPool};
use crate::Result;
use crate::backend::{Binding, Memory};
use crate::kernel::{Shader, Source};

/// As many as `ledger.wgsl` has. After that many runs of copies in a row, an empty pass counts them.
const MARKS: usize = 7;
/// The serial number and the marks.
type State = [u32; 1 + MARKS];
pub(super) const BYTES: u64 = size_of::<State>() as u64;

pub(super) static SHADER: LazyLock<Result<Arc<Shader>>> =
    LazyLock::new(|| Shader::parse(Source::new("count_pass", include_str!("ledger.wgsl"))).map(Arc::new));

/// The buffer on the device, and the state that it will have once all that was encoded has run.
pub(super) struct Ledger {
    buffer: wgpu::Buffer,
    /// The binder forgets its bind group when this is dropped.
    _memory: Memory,
    pipeline: Arc<Pipeline>,
    group: wgpu::BindGroup,
    serial: u32,
    cleared: usize,
}

impl Ledger {
    pub fn new(driver: &Driver, binder: &Arc<Binder>) -> Result<Self> {
        let buffer = driver.buffer(BYTES, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?;
        let memory = binder.adopt(buffer.clone());
        let pipeline = driver.pipelines.get(driver, &SHADER.clone()?)?;
        let group = binder.bind(driver, &pipeline, &[Binding { memory: &memory, bytes: 0..BYTES }])?;
        // A new buffer holds zeros, as if every mark had been cleared.
        Ok(Self { buffer, _memory: memory, pipeline, group, serial: 0, cleared: MARKS })
    }

    /// Makes sure that a mark is free for the run of copies with which a submission may open.
    pub fn begin_submission(&mut self, encoder: &mut wgpu::CommandEncoder) {
        if self.cleared == MARKS {
            self.end_pass(&mut encoder.begin_compute_pass(&Default::default()));
        }
    }

    pub fn end_copies(&mut self, encoder: &mut wgpu::CommandEncoder) {
        self.cleared += 1;
        encoder.clear_buffer(&self.buffer, 4 * self.cleared as u64, Some(4));
    }

    pub fn end_pass(&mut self, pass: &mut wgpu::ComputePass) {
        pass.set_pipeline(&self.pipeline.raw);
        pass.set_bind_group(0, &self.group, &[0]);
        pass.dispatch_workgroups(1, 1, 1);
        self.serial = self.serial.wrapping_add(1 + self.cleared as u32);
        self.cleared = 0;
    }

    /// Has the device copy its state to the receipt. This is the last command of a submission.
    pub fn fill(&self, encoder: &mut wgpu::CommandEncoder, receipt: &mut Receipt) {
        encoder.copy_buffer_to_buffer(&self.buffer, 0, &receipt.staging.raw, 0, BYTES);
        receipt.expected = std::array::from_fn(|word| match word {
            0 => self.serial,
            mark => u32::from(mark > self.cleared),
        });
    }
}

/// The ledger's state on its way to the host.
pub(super) struct Receipt {
    pub staging: Staging,
    expected: State,
}

impl Receipt {
    pub fn new(driver: &Driver, pool: &StagingPool) -> Result<Self> {
        Ok(Self { staging: pool.take(driver, BYTES)?, expected: State::default() })
    }

    /// Loses the device unless it ran everything before this receipt, whose mapping has settled.
    pub fn verify(self, driver: &Driver, pool: &StagingPool) -> Result<()> {
        let mut found = State::default();
        self.staging.get(driver, 0..BYTES as usize, bytemuck::bytes_of_mut(&mut found))?;
        pool.give_back(self.staging);
        if found != self.expected {
            driver.give_up("the driver dropped some of its work without an error");
        }
        driver.check_alive()
    }
}

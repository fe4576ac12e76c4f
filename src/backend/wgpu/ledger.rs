//! Detects work that the driver dropped while reporting success. Metal does that with a command buffer that failed
//! (wgpu issue 9545), and a read would then return stale data.
//!
//! wgpu makes one command buffer of each compute pass, and one of each run of copies between passes. Any of them may
//! fail alone, so each one updates a small buffer on the device, which holds a serial number and a few marks:
//!
//! 1. A run of copies cannot run a shader, so it ends by clearing the next mark.
//! 2. A pass ends with `ledger.wgsl`, which adds one to the serial number for the pass and one for each cleared mark,
//!    and then sets all the marks again.
//! 3. Each read also copies that buffer to the host, as a [`Receipt`], and compares it with the host's own count.
//!
//! Once anything has been dropped the serial number stays too low, so any later read detects the loss.

use std::sync::{Arc, LazyLock};

use wgpu::BufferUsages;

use super::binder::Binder;
use super::driver::Driver;
use super::pipeline::Pipeline;
use super::staging::{Staging, StagingPool};
use crate::Result;
use crate::backend::{Binding, Memory};
use crate::kernel::{Shader, Source};

/// The length of `marks` in `ledger.wgsl`. After this many runs of copies with no pass, an empty pass counts them.
const MARKS: usize = 7;
/// The serial number and the marks.
type State = [u32; 1 + MARKS];
pub(super) const BYTES: u64 = size_of::<State>() as u64;

pub(super) static SHADER: LazyLock<Result<Arc<Shader>>> =
    LazyLock::new(|| Shader::parse(Source::new("count_pass", include_str!("ledger.wgsl"))).map(Arc::new));

/// The buffer on the device, and the state that the buffer will hold once everything encoded so far has run.
pub(super) struct Ledger {
    buffer: wgpu::Buffer,
    /// Keeps the buffer registered with the binder, which evicts the cached bind group when this is dropped.
    _memory: Memory,
    pipeline: Arc<Pipeline>,
    group: wgpu::BindGroup,
    serial: u32,
    /// How many marks have been cleared since the last pass.
    cleared: usize,
    /// Whether copies have been encoded that no cleared mark accounts for yet.
    has_open_copies: bool,
}

impl Ledger {
    pub fn new(driver: &Driver, binder: &Arc<Binder>) -> Result<Self> {
        let buffer = driver.buffer(BYTES, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?;
        let memory = binder.adopt(buffer.clone());
        let pipeline = driver.pipelines.get(driver, &SHADER.clone()?)?;
        let group = binder.bind(driver, &pipeline, &[Binding { memory: &memory, bytes: 0..BYTES }])?;
        // A new buffer holds zeros, as if every mark had been cleared.
        Ok(Self { buffer, _memory: memory, pipeline, group, serial: 0, cleared: MARKS, has_open_copies: false })
    }

    /// Makes sure that a mark is free, since the submission may start with a run of copies.
    pub fn begin_submission(&mut self, encoder: &mut wgpu::CommandEncoder) {
        if self.cleared == MARKS {
            self.pass(encoder, None, |_| {});
        }
    }

    /// Returns `encoder`, for the caller to encode a copy that the ledger then accounts for.
    pub fn copies<'e>(&mut self, encoder: &'e mut wgpu::CommandEncoder) -> &'e mut wgpu::CommandEncoder {
        self.has_open_copies = true;
        encoder
    }

    /// Encodes a compute pass that holds the dispatches of `encode`, and then the dispatch that counts the pass.
    pub fn pass(
        &mut self,
        encoder: &mut wgpu::CommandEncoder,
        timestamp_writes: Option<wgpu::ComputePassTimestampWrites>,
        encode: impl FnOnce(&mut wgpu::ComputePass),
    ) {
        self.end_copies(encoder);
        let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        encode(&mut pass);
        pass.set_pipeline(&self.pipeline.raw);
        pass.set_bind_group(0, &self.group, &[0]);
        pass.dispatch_workgroups(1, 1, 1);
        self.serial = self.serial.wrapping_add(1 + self.cleared as u32);
        self.cleared = 0;
    }

    /// Encodes the last commands of a submission, which copy the ledger's buffer to the receipt if there is one.
    pub fn end_submission(&mut self, encoder: &mut wgpu::CommandEncoder, receipt: Option<&mut Receipt>) {
        self.end_copies(encoder);
        if let Some(receipt) = receipt {
            encoder.copy_buffer_to_buffer(&self.buffer, 0, &receipt.staging.raw, 0, BYTES);
            receipt.expected = std::array::from_fn(|word| match word {
                0 => self.serial,
                mark => u32::from(mark > self.cleared),
            });
        }
    }

    fn end_copies(&mut self, encoder: &mut wgpu::CommandEncoder) {
        if std::mem::take(&mut self.has_open_copies) {
            self.cleared += 1;
            encoder.clear_buffer(&self.buffer, 4 * self.cleared as u64, Some(4));
        }
    }
}

/// A staging buffer that receives the ledger's state, and the state that the host expects to find in it.
pub(super) struct Receipt {
    pub staging: Staging,
    expected: State,
}

impl Receipt {
    pub fn new(driver: &Driver, pool: &StagingPool) -> Result<Self> {
        Ok(Self { staging: pool.take(driver, BYTES)?, expected: State::default() })
    }

    /// Marks the device as lost unless it ran everything before this receipt. The receipt's mapping must have
    /// completed.
    pub fn verify(self, driver: &Driver, pool: &StagingPool) -> Result<()> {
        let mut found = State::default();
        self.staging.get(driver, 0..BYTES as usize, bytemuck::bytes_of_mut(&mut found))?;
        pool.give_back(self.staging);
        if found != self.expected {
            driver.mark_lost("the driver dropped some of its work without an error");
        }
        driver.check_alive()
    }
}

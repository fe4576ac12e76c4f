//! Buffers that the host can map, through which bytes travel to and from the device.
//!
//! They are our own because `Queue::write_buffer` would run ahead of the batch, and loses the
//! device when it runs out of memory.

use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, Mutex, OnceLock};

use wgpu::{BufferUsages, MapMode};

use super::driver::Driver;
use crate::Result;
use crate::sync::lock;

/// The least size for tensors' bytes, so that small transfers share buffers.
pub(super) const MIN_BYTES: u64 = 128 << 10;
/// Longer transfers go in pieces, so the host fills one while the device copies another.
pub(super) const MAX_BYTES: u64 = 4 << 20;
/// The most that a pool keeps: enough for the uploads of all the submissions in flight.
const MAX_KEPT_BYTES: u64 = 48 << 20;

pub(super) struct Staging {
    pub raw: wgpu::Buffer,
    mode: MapMode,
    /// Whether the last mapping worked, once that is known. Any thread's poll may set it.
    mapped: Arc<OnceLock<bool>>,
}

impl Staging {
    /// Asks for the first `bytes` once the submitted work is done with them.
    pub fn map(&mut self, bytes: u64) {
        self.mapped = Arc::default();
        let mapped = Arc::clone(&self.mapped);
        self.raw.map_async(self.mode, ..bytes, move |outcome| {
            mapped.get_or_init(|| outcome.is_ok());
        });
    }

    pub fn is_settled(&self) -> bool {
        self.mapped.get().is_some()
    }

    /// `offset` is a multiple of 8. The bytes up to the next whole word keep what they had.
    pub fn put(&self, driver: &Driver, offset: u64, data: &[u8]) -> Result<()> {
        let end = offset + (data.len() as u64).next_multiple_of(4);
        let view = self.raw.get_mapped_range_mut(offset..end);
        let mut view = view.map_err(|cause| driver.lost(&cause.to_string()))?;
        view.slice(..data.len()).copy_from_slice(data);
        Ok(())
    }

    /// Copies some bytes out of a buffer whose mapping has settled, and unmaps it.
    pub fn get(&self, driver: &Driver, wanted: Range<usize>, target: &mut [u8]) -> Result<()> {
        let view = self.raw.get_mapped_range(..wanted.end.next_multiple_of(4) as u64);
        let view = view.map_err(|cause| driver.lost(&cause.to_string()))?;
        target.copy_from_slice(&view[wanted]);
        drop(view);
        driver.guard(format_args!("cannot unmap a buffer"), || self.raw.unmap())
    }
}

/// Staging buffers for one direction. Those for uploads are kept mapped, those for reads unmapped.
pub(super) struct StagingPool {
    mode: MapMode,
    /// Sizes are powers of two from here up.
    min_bytes: u64,
    kept: Mutex<Vec<Staging>>,
}

impl StagingPool {
    pub fn new(mode: MapMode, min_bytes: u64) -> Self {
        Self { mode, min_bytes, kept: Mutex::default() }
    }

    /// A buffer of at least `bytes`, which is at most [`MAX_BYTES`].
    pub fn take(&self, driver: &Driver, bytes: u64) -> Result<Staging> {
        let size = bytes.next_power_of_two().max(self.min_bytes);
        if let Some(staging) = self.take_idle(size..=size) {
            return Ok(staging);
        }
        let usage = match self.mode {
            MapMode::Write => BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
            MapMode::Read => BufferUsages::MAP_READ | BufferUsages::COPY_DST,
        };
        match driver.buffer(size, usage) {
            Ok(raw) => Ok(Staging { raw, mode: self.mode, mapped: Arc::new(OnceLock::from(true)) }),
            Err(fault) if fault.is_out_of_memory() => self.take_idle(size..=MAX_BYTES).ok_or(fault),
            Err(fault) => Err(fault),
        }
    }

    fn take_idle(&self, sizes: RangeInclusive<u64>) -> Option<Staging> {
        let mut kept = lock(&self.kept);
        let position = kept.iter().position(|it| sizes.contains(&it.raw.size()) && it.mapped.get() == Some(&true))?;
        Some(kept.remove(position))
    }

    /// Keeps a buffer for reuse, at the cost of those that have been idle longest.
    pub fn give_back(&self, staging: Staging) {
        let mut kept = lock(&self.kept);
        kept.push(staging);
        let mut total: u64 = kept.iter().map(|it| it.raw.size()).sum();
        while total > MAX_KEPT_BYTES {
            total -= kept.remove(0).raw.size();
        }
    }

    /// Frees all but `spare` of the idle buffers.
    pub fn trim(&self, spare: usize) {
        lock(&self.kept).truncate(spare);
    }
}

//! Staging buffers: the mappable buffers through which bytes travel between the host and the device.
//!
//! `Queue::write_buffer` is not used, because its copy would run before the commands that are already in the batch, and
//! because it loses the device when it runs out of memory.

use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, Mutex, OnceLock};

use wgpu::{BufferUsages, MapMode};

use super::driver::Driver;
use crate::Result;
use crate::sync::lock;

/// The smallest staging buffer for tensor data. Rounding up to it lets small transfers reuse each other's buffers.
pub(super) const MIN_BYTES: u64 = 128 << 10;
/// The largest staging buffer. A longer transfer goes in chunks, so the host fills one while the device copies another.
pub(super) const MAX_BYTES: u64 = 4 << 20;
/// The most idle memory that a pool keeps: about the uploads of the submissions in flight and of the open batch.
const MAX_KEPT_BYTES: u64 = 48 << 20;

pub(super) struct Staging {
    pub raw: wgpu::Buffer,
    mode: MapMode,
    /// Whether the latest mapping succeeded, once it has completed. Its callback may run in any thread's poll.
    mapped: Arc<OnceLock<bool>>,
}

impl Staging {
    /// Starts to map the first `bytes`. The mapping completes once the submitted work no longer uses the buffer.
    pub fn map(&mut self, bytes: u64) {
        self.mapped = Arc::default();
        let mapped = Arc::clone(&self.mapped);
        self.raw.map_async(self.mode, ..bytes, move |outcome| {
            mapped.get_or_init(|| outcome.is_ok());
        });
    }

    pub fn is_map_done(&self) -> bool {
        self.mapped.get().is_some()
    }

    /// Writes `data` at `offset`, a multiple of 8, in a mapped buffer. The rest of the last word is left as it was.
    pub fn put(&self, driver: &Driver, offset: u64, data: &[u8]) -> Result<()> {
        let end = offset + (data.len() as u64).next_multiple_of(4);
        let view = self.raw.get_mapped_range_mut(offset..end);
        let mut view = view.map_err(|cause| driver.lost(&cause.to_string()))?;
        view.slice(..data.len()).copy_from_slice(data);
        Ok(())
    }

    /// Copies the `wanted` bytes out of a buffer whose mapping has completed, and unmaps the buffer.
    pub fn get(&self, driver: &Driver, wanted: Range<usize>, target: &mut [u8]) -> Result<()> {
        let view = self.raw.get_mapped_range(..wanted.end.next_multiple_of(4) as u64);
        let view = view.map_err(|cause| driver.lost(&cause.to_string()))?;
        target.copy_from_slice(&view[wanted]);
        drop(view);
        driver.guard(format_args!("cannot unmap a buffer"), || self.raw.unmap())
    }
}

/// The idle staging buffers for one direction. Upload buffers are kept mapped, and read buffers unmapped.
pub(super) struct StagingPool {
    mode: MapMode,
    /// The smallest buffer's size. Every size is a power of two.
    min_bytes: u64,
    kept: Mutex<Vec<Staging>>,
}

impl StagingPool {
    pub fn new(mode: MapMode, min_bytes: u64) -> Self {
        Self { mode, min_bytes, kept: Mutex::default() }
    }

    /// Reuses or makes a buffer of at least `bytes`, which is at most [`MAX_BYTES`]. If there is no memory for a new
    /// one, a larger idle buffer serves.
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

    /// Keeps a buffer for reuse. If the pool is then too large, the buffers that have been idle longest are freed.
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

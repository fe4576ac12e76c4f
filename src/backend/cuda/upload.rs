//! Copies from the host to the GPU, which are queued on the stream in order with its launches.
//!
//! Data is first copied into a pinned staging chunk, so the caller does not wait. A chunk is reused once the GPU has
//! read it.

use std::collections::VecDeque;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;

use super::memory::Pinned;
use super::stream::{Fence, Stream};
use crate::Result;

/// Large enough to reach the bus's speed, and small enough that filling one chunk overlaps sending the previous one.
/// Chosen by reasoning, and not measured.
pub(super) const CHUNK_BYTES: usize = 4 << 20;
/// The first chunk is small, since many devices only ever upload a few small tensors.
const FIRST_CHUNK_BYTES: usize = 64 << 10;
const MAX_CHUNKS_IN_FLIGHT: usize = 8;
const ALIGNMENT: usize = 256;

#[derive(Default)]
pub(super) struct Uploads {
    /// The chunk being filled, and how much of it is taken.
    current: Option<(Pinned, usize)>,
    /// The full chunks, oldest first. Each may be filled again once its fence has completed.
    full: VecDeque<(Pinned, Arc<Fence>)>,
}

impl Uploads {
    /// Queues a copy of `data` to `target`, without waiting for the GPU.
    ///
    /// # Safety
    /// `data` must have at most [`CHUNK_BYTES`] bytes, and `target` must lie in a live allocation of `stream` with room
    /// for them.
    pub unsafe fn send(&mut self, stream: &Arc<Stream>, target: CUdeviceptr, data: &[u8]) -> Result<()> {
        let (chunk, taken) = match self.current.take() {
            Some((chunk, taken)) if taken + data.len() <= chunk.bytes => (chunk, taken),
            None if self.full.is_empty() && data.len() <= FIRST_CHUNK_BYTES => {
                (Pinned::new(stream, FIRST_CHUNK_BYTES)?, 0)
            }
            last => {
                if let Some((chunk, _)) = last {
                    self.full.push_back((chunk, stream.fence()?));
                }
                (self.empty_chunk(stream, data.len())?, 0)
            }
        };
        let source = chunk.start().wrapping_add(taken);
        self.current = Some((chunk, (taken + data.len()).next_multiple_of(ALIGNMENT)));
        // SAFETY: the chunk has `data.len()` bytes at `source`. No pending copy reads them, and they are not written
        // again until a later fence completes. The caller guarantees `target`.
        stream.context.call("an upload", |driver| unsafe {
            source.copy_from_nonoverlapping(data.as_ptr(), data.len());
            (driver.cuMemcpyHtoDAsync_v2)(target, source.cast(), data.len(), stream.raw())
        })
    }

    fn empty_chunk(&mut self, stream: &Arc<Stream>, bytes: usize) -> Result<Pinned> {
        let Some(oldest) = self.full.iter().position(|(chunk, _)| chunk.bytes >= bytes) else {
            return Pinned::new(stream, CHUNK_BYTES);
        };
        let fence = &self.full[oldest].1;
        if !fence.is_complete()? {
            match Pinned::new(stream, CHUNK_BYTES) {
                // With no memory for another chunk, waiting for this one lets the upload finish.
                Err(fault) if fault.is_out_of_memory() => fence.wait()?,
                outcome => return outcome,
            }
        }
        self.full.remove(oldest).map_or_else(|| Pinned::new(stream, CHUNK_BYTES), |(chunk, _)| Ok(chunk))
    }

    /// The fence to wait for if too many chunks are in flight, so that uploads do not pin ever more memory.
    pub fn overdue(&self) -> Option<Arc<Fence>> {
        let (_, fence) = self.full.iter().rev().nth(MAX_CHUNKS_IN_FLIGHT - 1)?;
        Some(Arc::clone(fence))
    }
}

//! Copies to the GPU, queued in order with its launches from pinned chunks that are used in turn.

use std::collections::VecDeque;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;

use super::memory::Pinned;
use super::stream::{Fence, Stream};
use crate::Result;

/// Large enough to reach the bus's speed, and small enough that filling one overlaps sending the last.
pub(super) const CHUNK_BYTES: usize = 4 << 20;
/// Most devices only ever upload a few small things.
const FIRST_CHUNK_BYTES: usize = 64 << 10;
const MAX_CHUNKS_IN_FLIGHT: usize = 8;
const ALIGNMENT: usize = 256;

#[derive(Default)]
pub(super) struct Uploads {
    /// The chunk being filled, and how much of it is taken.
    current: Option<(Pinned, usize)>,
    /// Oldest first. Each may be filled again once its fence is passed.
    full: VecDeque<(Pinned, Arc<Fence>)>,
}

impl Uploads {
    /// Queues a copy of at most [`CHUNK_BYTES`] to `target`, without waiting for the GPU.
    ///
    /// # Safety
    /// `target` must be the stream's own memory, with room for `data`.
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
        // SAFETY: this part of the chunk is in no pending copy, and is not written again until a later fence is passed.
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
        if !fence.is_passed()? {
            match Pinned::new(stream, CHUNK_BYTES) {
                // So an upload that has begun can end.
                Err(fault) if fault.is_out_of_memory() => fence.wait()?,
                outcome => return outcome,
            }
        }
        self.full.remove(oldest).map_or_else(|| Pinned::new(stream, CHUNK_BYTES), |(chunk, _)| Ok(chunk))
    }

    /// What to wait for, so that uploads do not pin ever more memory.
    pub fn overdue(&self) -> Option<Arc<Fence>> {
        let (_, fence) = self.full.iter().rev().nth(MAX_CHUNKS_IN_FLIGHT - 1)?;
        Some(Arc::clone(fence))
    }
}

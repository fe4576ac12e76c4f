//! Copies from the GPU to the host, for a caller that blocks or one that polls a future.
//!
//! A download is queued on the stream in chunks, each into a pinned staging buffer, and is copied out when it finishes.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use cudarc::driver::sys::CUdeviceptr;

use super::fence::Fence;
use super::memory::Pinned;
use super::stream::Stream;
use crate::Result;
use crate::backend::alarm::Alarm;
use crate::backend::{Readback, expect_room};
use crate::sync::lock;

/// Staging buffers are powers of two between these sizes. The three constants were chosen by reasoning.
const MIN_CHUNK_BYTES: usize = 4 << 10;
const MAX_CHUNK_BYTES: usize = 8 << 20;
/// Idle buffers are kept because pinning is slow, but only up to this, since the system cannot page them out.
const MAX_IDLE_BYTES: usize = 256 << 20;

/// The idle staging buffers. A buffer may be returned while a copy into it is still pending. That is safe, since
/// the stream runs the next user's copy after that one.
#[derive(Default)]
pub(super) struct DownloadBuffers(Mutex<Vec<Pinned>>);

impl DownloadBuffers {
    fn take(&self, stream: &Arc<Stream>, bytes: usize) -> Result<Pinned> {
        let size = bytes.next_power_of_two().max(MIN_CHUNK_BYTES);
        let mut idle = lock(&self.0);
        if let Some(found) = idle.iter().rposition(|chunk| chunk.bytes == size) {
            return Ok(idle.swap_remove(found));
        }
        drop(idle);
        Pinned::new(stream, size)
    }

    fn give_back(&self, chunk: Pinned) {
        let mut idle = lock(&self.0);
        if idle.iter().map(|chunk| chunk.bytes).sum::<usize>() < MAX_IDLE_BYTES {
            idle.push(chunk);
        }
    }

    pub fn trim(&self) {
        lock(&self.0).clear();
    }
}

pub(super) struct Download {
    stream: Arc<Stream>,
    staging: Arc<DownloadBuffers>,
    /// Each chunk has its own fence, so that the host copies one out while the GPU fills the next.
    chunks: Vec<(Pinned, Arc<Fence>)>,
    bytes: usize,
    alarm: Alarm,
}

impl Download {
    /// Queues the copies, without waiting for the GPU.
    ///
    /// # Safety
    /// The `bytes` bytes at `source` must lie in a live allocation of `stream`.
    pub unsafe fn start(
        stream: &Arc<Stream>,
        staging: &Arc<DownloadBuffers>,
        source: CUdeviceptr,
        bytes: usize,
    ) -> Result<Self> {
        let mut chunks = Vec::new();
        for offset in (0..bytes).step_by(MAX_CHUNK_BYTES) {
            let length = (bytes - offset).min(MAX_CHUNK_BYTES);
            let chunk = staging.take(stream, length)?;
            // SAFETY: the caller guarantees the source range. The staging buffer holds at least `length` bytes, and is
            // freed only after a wait for the stream.
            stream.copy("a download", 0, |driver, stream| unsafe {
                (driver.cuMemcpyDtoHAsync_v2)(chunk.start().cast(), source + offset as u64, length, stream)
            })?;
            chunks.push((chunk, stream.fence()?));
        }
        Ok(Self { stream: Arc::clone(stream), staging: Arc::clone(staging), chunks, bytes, alarm: Alarm::default() })
    }
}

impl Readback for Download {
    fn poll_ready(&mut self, context: &mut Context) -> Poll<()> {
        let Some((_, fence)) = self.chunks.last() else {
            return Poll::Ready(());
        };
        // An error counts as ready, since `finish` gets the same error and reports it.
        if fence.is_complete().unwrap_or(true) {
            return Poll::Ready(());
        }
        let fence = Arc::clone(fence);
        self.alarm.set(&self.stream.context.alarms, context.waker(), move || drop(fence.sleep()));
        Poll::Pending
    }

    fn finish(self: Box<Self>, target: &mut [u8]) -> Result<()> {
        expect_room(self.bytes, target)?;
        for (part, (chunk, fence)) in target.chunks_mut(MAX_CHUNK_BYTES).zip(&self.chunks) {
            fence.wait()?;
            // The guard holds up the process's exit, at which the driver unmaps pinned memory.
            let _guard = self.stream.context.bind()?;
            // SAFETY: the GPU's copy wrote exactly `part.len()` bytes of this buffer, and its fence shows that it has
            // ended. No other copy targets the buffer while this download owns it.
            part.copy_from_slice(unsafe { std::slice::from_raw_parts(chunk.start(), part.len()) });
        }
        Ok(())
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        for (chunk, _) in self.chunks.drain(..) {
            self.staging.give_back(chunk);
        }
    }
}

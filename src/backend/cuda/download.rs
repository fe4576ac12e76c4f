//! Bytes on their way to the host, for a caller that blocks or one that polls a future.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use cudarc::driver::sys::CUdeviceptr;

use super::memory::Pinned;
use super::stream::{Fence, Stream};
use crate::Result;
use crate::backend::Readback;
use crate::backend::alarm::Alarm;
use crate::error::ensure;
use crate::sync::lock;

const MIN_PIECE_BYTES: usize = 4 << 10;
const MAX_PIECE_BYTES: usize = 8 << 20;
/// Pinning is slow, but the system cannot page out what is kept.
const MAX_IDLE_BYTES: usize = 256 << 20;

/// Pinned memory for reads. A piece may come back with its copy still pending: the stream runs the next one later.
#[derive(Default)]
pub(super) struct Landings(Mutex<Vec<Pinned>>);

impl Landings {
    fn take(&self, stream: &Arc<Stream>, bytes: usize) -> Result<Pinned> {
        let size = bytes.next_power_of_two().max(MIN_PIECE_BYTES);
        let mut idle = lock(&self.0);
        if let Some(found) = idle.iter().rposition(|piece| piece.bytes == size) {
            return Ok(idle.swap_remove(found));
        }
        drop(idle);
        Pinned::new(stream, size)
    }

    fn give_back(&self, piece: Pinned) {
        let mut idle = lock(&self.0);
        if idle.iter().map(|piece| piece.bytes).sum::<usize>() < MAX_IDLE_BYTES {
            idle.push(piece);
        }
    }

    pub fn trim(&self) {
        lock(&self.0).clear();
    }
}

pub(super) struct Download {
    stream: Arc<Stream>,
    landings: Arc<Landings>,
    /// Each has its own fence, so that the host copies one out while the GPU fills the next.
    pieces: Vec<(Pinned, Arc<Fence>)>,
    bytes: usize,
    alarm: Alarm,
}

impl Download {
    /// # Safety
    /// The `bytes` from `source` on must be the stream's own memory.
    pub unsafe fn start(
        stream: &Arc<Stream>,
        landings: &Arc<Landings>,
        source: CUdeviceptr,
        bytes: usize,
    ) -> Result<Self> {
        let mut pieces = Vec::new();
        for offset in (0..bytes).step_by(MAX_PIECE_BYTES) {
            let length = (bytes - offset).min(MAX_PIECE_BYTES);
            let piece = landings.take(stream, length)?;
            // SAFETY: the piece has room, and is freed only after the stream has been waited for.
            stream.context.call("a download", |driver| unsafe {
                (driver.cuMemcpyDtoHAsync_v2)(piece.start().cast(), source + offset as u64, length, stream.raw())
            })?;
            pieces.push((piece, stream.fence()?));
        }
        Ok(Self { stream: Arc::clone(stream), landings: Arc::clone(landings), pieces, bytes, alarm: Alarm::default() })
    }
}

impl Readback for Download {
    fn poll_ready(&mut self, context: &mut Context) -> Poll<()> {
        let Some((_, fence)) = self.pieces.last() else {
            return Poll::Ready(());
        };
        // `finish` meets any error again.
        if fence.is_passed().unwrap_or(true) {
            return Poll::Ready(());
        }
        let fence = Arc::clone(fence);
        self.alarm.set(&self.stream.context.alarms, context.waker(), move || drop(fence.wait()));
        Poll::Pending
    }

    fn finish(self: Box<Self>, target: &mut [u8]) -> Result<()> {
        ensure!(
            self.bytes == target.len(),
            InvalidArgument,
            "a read of {} bytes was given room for {}",
            self.bytes,
            target.len()
        );
        for (part, (piece, fence)) in target.chunks_mut(MAX_PIECE_BYTES).zip(&self.pieces) {
            fence.wait()?;
            // The driver unmaps pinned memory when the process exits.
            let _guard = self.stream.context.bind()?;
            // SAFETY: the copy into the piece was of this length, and has ended.
            part.copy_from_slice(unsafe { std::slice::from_raw_parts(piece.start(), part.len()) });
        }
        Ok(())
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        for (piece, _) in self.pieces.drain(..) {
            self.landings.give_back(piece);
        }
    }
}

//! Copies from the host to the GPU, which are queued on the stream in order with its launches.
//!
//! Data is first copied into a pinned staging chunk, so the caller does not wait. A chunk is reused once the GPU has
//! read it. A few bytes between two kernels go as the arguments of a third instead, which can be a node of their graph.

use std::collections::VecDeque;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;

use super::command::{Arguments, Command};
use super::fence::Fence;
use super::kernel::LoadedKernel;
use super::memory::Pinned;
use super::stream::Stream;
use crate::Result;
use crate::op::Limits;

/// Large enough to reach the bus's speed, and small enough that filling one chunk overlaps sending the previous one.
/// Chosen by reasoning, and not measured.
pub(super) const CHUNK_BYTES: usize = 4 << 20;
/// The first chunk is small, since many devices only ever upload a few small tensors.
const FIRST_CHUNK_BYTES: usize = 64 << 10;
const MAX_CHUNKS_IN_FLIGHT: usize = 8;
const ALIGNMENT: usize = 256;
/// The most words that go as a kernel's arguments. That holds an index check's status, and ONNX's small tensors.
const INLINE_WORDS: usize = 128;

#[derive(Default)]
pub(super) struct Uploads {
    /// The chunk being filled, and how much of it is taken.
    current: Option<(Pinned, usize)>,
    /// The full chunks, oldest first. Each may be filled again once its fence has completed.
    full: VecDeque<(Pinned, Arc<Fence>)>,
    /// The kernel that stores its arguments, which is loaded at its first use.
    store: Option<LoadedKernel>,
}

impl Uploads {
    /// Queues a copy of `data` to `target`, without waiting for the GPU.
    ///
    /// # Safety
    /// `data` must have at most [`CHUNK_BYTES`] bytes, and `target` must lie in a live allocation of `stream` with room
    /// for them and for the rest of their last word. `target` must be aligned to a word.
    pub unsafe fn send(&mut self, stream: &Arc<Stream>, target: CUdeviceptr, data: &[u8]) -> Result<()> {
        // SAFETY: the caller guarantees `target`.
        unsafe {
            match data.len() <= 4 * INLINE_WORDS && stream.is_within_a_run() {
                true => self.send_inline(stream, target, data),
                false => self.send_staged(stream, target, data),
            }
        }
    }

    /// # Safety
    /// As for [`Self::send`].
    unsafe fn send_inline(&mut self, stream: &Arc<Stream>, target: CUdeviceptr, data: &[u8]) -> Result<()> {
        let kernel = match &mut self.store {
            Some(kernel) => kernel,
            store => {
                let source = format!(
                    "struct Words {{ unsigned at[{INLINE_WORDS}]; }};\n\
                     extern \"C\" __global__ void store_words(unsigned* out, const Words words) {{\n    \
                     out[threadIdx.x] = words.at[threadIdx.x];\n}}\n"
                );
                store.insert(LoadedKernel::new(stream, "store_words", "store_words", &source)?)
            }
        };
        let mut values = vec![0; 1 + INLINE_WORDS / 2];
        values[0] = target;
        bytemuck::cast_slice_mut(&mut values[1..])[..data.len()].copy_from_slice(data);
        let (threads, arguments) = (data.len().div_ceil(4) as u32, Arguments { values, starts: vec![0, 1] });
        // SAFETY: the arguments follow the signature above, and each thread stores one of the words that the caller
        // guarantees.
        let code = unsafe { stream.submit(Command::launch(kernel, [1; 3], threads, arguments, 1))? };
        stream.context.check("an upload", code)
    }

    /// # Safety
    /// As for [`Self::send`].
    unsafe fn send_staged(&mut self, stream: &Arc<Stream>, target: CUdeviceptr, data: &[u8]) -> Result<()> {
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
        stream.copy("an upload", data.len() as u64 * Limits::ELEMENT_WORK, |driver, stream| unsafe {
            source.copy_from_nonoverlapping(data.as_ptr(), data.len());
            (driver.cuMemcpyHtoDAsync_v2)(target, source.cast(), data.len(), stream)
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

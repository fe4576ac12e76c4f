//! The CPU backend's buffers: aligned host allocations, which hold either plain elements or a prepacked weight's
//! panels.

use std::alloc::Layout;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

use super::interp::Written;
use super::tuned::Panels;
use crate::Result;
use crate::backend::Binding;
use crate::error::{ensure, error};
use crate::layout::Layout as View;

/// The size of a cache line, and of an AVX-512 vector.
const ALIGNMENT: usize = 64;

/// Initialised host memory. The device layer ensures that a buffer being written has no other user.
pub(crate) struct HostBuffer {
    allocation: NonNull<u8>,
    layout: Layout,
    len: usize,
    /// Which bytes have been written, in checked mode only.
    written: Option<Box<Written>>,
    /// Set if the allocation holds a weight's panels in the place of its elements. It is then never written again.
    packed: OnceLock<Box<Packed>>,
}

/// A prepacked weight: its panels, and what is needed to rebuild the plain buffer that they replaced.
struct Packed {
    /// The layout of the elements in the plain buffer.
    view: View,
    panels: Panels,
    /// The size of the plain buffer.
    bytes: u64,
}

// SAFETY: the buffer owns its allocation, and hands out only raw pointers to it.
unsafe impl Send for HostBuffer {}
// SAFETY: a shared reference gives only raw pointers and atomics. The device layer keeps a written buffer to one user.
unsafe impl Sync for HostBuffer {}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        #[cfg(target_os = "linux")]
        // SAFETY: nothing reads the buffer again.
        unsafe {
            self.advise(Advice::Release)
        };
        // SAFETY: `new` allocated it with this layout.
        unsafe { std::alloc::dealloc(self.allocation.as_ptr(), self.layout) }
    }
}

impl HostBuffer {
    pub fn new(bytes: u64, checked: bool) -> Result<Self> {
        let refuse = || error!(OutOfMemory, "the host cannot allocate {bytes} bytes");
        let len = usize::try_from(bytes).map_err(|_| refuse())?;
        // Aligning by hand lets the allocator hand over fresh zero pages, where an aligned request would clear them again.
        let layout = Layout::from_size_align(len.saturating_add(ALIGNMENT), 8).map_err(|_| refuse())?;
        let written = checked.then(|| unwritten(len / 4).ok_or_else(refuse)).transpose()?;
        // SAFETY: the layout is not empty.
        let allocation = NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) }).ok_or_else(refuse)?;
        let buffer = Self { allocation, layout, len, written, packed: OnceLock::new() };
        #[cfg(target_os = "linux")]
        // SAFETY: this advice changes no content.
        unsafe {
            buffer.advise(Advice::HugePages)
        };
        Ok(buffer)
    }

    /// The address and the length of a range of bytes. It fails for a prepacked weight, so that a tuned path that
    /// expects plain elements declines the op.
    pub fn range(&self, bytes: &Range<u64>) -> Result<(*mut u8, usize)> {
        ensure!(self.packed.get().is_none(), Kernel, "cpu: a packed weight has no plain elements");
        let len = self.len;
        ensure!(
            bytes.start <= bytes.end && bytes.end <= len as u64,
            Kernel,
            "cpu: the bytes {bytes:?} are outside a buffer of {len}"
        );
        let allocation = self.allocation.as_ptr();
        let padding = allocation.addr().wrapping_neg() % ALIGNMENT;
        Ok((allocation.wrapping_add(padding + bytes.start as usize), (bytes.end - bytes.start) as usize))
    }

    /// A new buffer with a prepacked weight's plain elements, or `None` if this buffer is already plain.
    pub fn unpacked(&self) -> Result<Option<Self>> {
        let Some(packed) = self.packed.get() else { return Ok(None) };
        let plain = Self::new(packed.bytes, false)?;
        self.unpack_into(&plain).map(|()| Some(plain))
    }

    /// Writes the elements of a packed weight to `plain`, which must have no other user.
    pub fn unpack_into(&self, plain: &Self) -> Result<()> {
        let packed = self.packed.get().ok_or_else(|| error!(Kernel, "cpu: the buffer is not a packed weight"))?;
        let (start, _) = plain.range(&(0..packed.bytes))?;
        // SAFETY: the panels were filled from this view, which lies within that many bytes.
        unsafe { packed.panels.unpack(&packed.view, start) };
        Ok(())
    }

    /// Copies these bytes to `target`, or as many as fit. Nothing may write the buffer meanwhile.
    pub fn read(&self, bytes: &Range<u64>, target: &mut [u8]) -> Result<()> {
        let (first, len) = self.range(bytes)?;
        // SAFETY: both ranges hold that many bytes, and nothing writes a buffer that is being read.
        unsafe { first.copy_to_nonoverlapping(target.as_mut_ptr(), len.min(target.len())) };
        Ok(())
    }

    /// The view that was packed and its panels, if this buffer is a prepacked weight.
    pub(super) fn panels(&self) -> Option<(&View, Panels)> {
        self.packed.get().map(|packed| (&packed.view, packed.panels))
    }

    /// Marks this buffer as a prepacked weight, which replaces a plain buffer of `bytes` with the layout `view`.
    ///
    /// # Safety
    /// `panels` must lie in this buffer and have been filled from `view`, and `view` must lie within `bytes`.
    pub(super) unsafe fn hold_panels(&self, view: View, panels: Panels, bytes: u64) {
        self.packed.get_or_init(|| Box::new(Packed { view, panels, bytes }));
    }

    /// For each word, a bit for each of its bytes that has been written. It is empty unless in checked mode.
    pub fn written(&self) -> &Written {
        self.written.as_deref().unwrap_or_default()
    }

    /// Makes the first `bytes` the only ones that count as written.
    pub fn set_written(&self, bytes: usize) {
        for (word, mark) in self.written().iter().enumerate() {
            mark.store(leading_bytes(bytes, word), Ordering::Relaxed);
        }
    }

    /// Fails unless the first `bytes` are written, and no word after them.
    pub fn expect_written(&self, op: &str, bytes: usize) -> Result<()> {
        for (word, mark) in self.written().iter().enumerate() {
            let (wanted, found) = (leading_bytes(bytes, word), mark.load(Ordering::Relaxed));
            ensure!(
                found & wanted == wanted,
                Kernel,
                "{op}: output left unwritten: no invocation wrote word {word} of its {bytes} bytes"
            );
            ensure!(
                wanted != 0 || found == 0,
                Kernel,
                "{op}: out of bounds: word {word} was written, past the output's {bytes} bytes"
            );
        }
        Ok(())
    }
}

/// What Linux is told about a buffer's pages. The values are those of `madvise`.
#[cfg(target_os = "linux")]
#[derive(Clone, Copy)]
enum Advice {
    /// Use huge pages. They save most page faults on a buffer's first use, and most TLB misses after that.
    HugePages = 14,
    /// Take the pages back. glibc would keep those of a freed buffer that lies between two live ones, so packing
    /// weights and trimming the pool would leave holes that still count as the process's memory.
    Release = 4,
}

#[cfg(target_os = "linux")]
impl HostBuffer {
    /// Gives the advice for the whole pages within the buffer, so that no memory outside it is affected.
    ///
    /// # Safety
    /// [`Advice::Release`] zeroes the content, so nothing may be using it.
    unsafe fn advise(&self, advice: Advice) {
        unsafe extern "C" {
            fn madvise(first: *mut std::ffi::c_void, len: usize, advice: std::ffi::c_int) -> std::ffi::c_int;
        }
        // 64 KiB is a multiple of the ordinary page size of every architecture.
        let page = if let Advice::HugePages = advice { 2 << 20 } else { 64 << 10 };
        let padding = self.allocation.addr().get().wrapping_neg() % page;
        let whole = self.len.saturating_sub(padding) / page * page;
        if whole > 0 {
            // SAFETY: the range is inside the allocation, and a kernel that refuses the advice does no harm.
            unsafe { madvise(self.allocation.as_ptr().wrapping_add(padding).cast(), whole, advice as _) };
        }
    }
}

fn unwritten(words: usize) -> Option<Box<Written>> {
    let mut marks = Vec::new();
    marks.try_reserve_exact(words).ok()?;
    marks.resize_with(words, AtomicU8::default);
    Some(marks.into())
}

/// A bit for each byte of `word` that is among a buffer's first `bytes`.
fn leading_bytes(bytes: usize, word: usize) -> u8 {
    (1 << bytes.saturating_sub(4 * word).min(4)) - 1
}

/// Whether `memory` is the CPU backend's.
pub(crate) fn is_host_memory(memory: &crate::backend::Memory) -> bool {
    memory.get::<HostBuffer>().is_ok()
}

/// Lets `write` set the first `bytes` of `memory` in place, if that is the CPU backend's. It must have no other user.
pub(crate) fn write_in_place(
    memory: &mut crate::backend::Memory,
    bytes: u64,
    write: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let buffer = memory.get::<HostBuffer>()?;
    let (first, len) = buffer.range(&(0..bytes))?;
    buffer.set_written(len);
    // SAFETY: the range is inside the buffer, which is initialised and has no other user while it is written.
    write(unsafe { std::slice::from_raw_parts_mut(first, len) })
}

impl Binding<'_> {
    /// The address and the length of the bound bytes. It fails for another backend's memory, and for a prepacked
    /// weight.
    pub(super) fn host_bytes(&self) -> Result<(*mut u8, usize)> {
        self.memory.get::<HostBuffer>()?.range(&self.bytes)
    }
}

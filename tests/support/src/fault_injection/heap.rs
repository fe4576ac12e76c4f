//! A global allocator that counts allocations, and refuses large ones on demand.
#![allow(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicUsize};

/// Rust aborts when a small allocation fails, and so does the library. An allocation of at least this size
/// depends on a tensor's size, and its failure must be an error.
pub const LARGE: usize = 128 << 10;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);
static TO_PASS: AtomicI64 = AtomicI64::new(0);
static TO_REFUSE: AtomicI64 = AtomicI64::new(0);

pub fn allocations() -> usize {
    ALLOCATIONS.load(Relaxed)
}

pub fn bytes() -> usize {
    BYTES.load(Relaxed)
}

/// The most bytes that were allocated at once, since the last call.
pub fn take_peak() -> usize {
    PEAK_BYTES.swap(bytes(), Relaxed)
}

/// Lets `pass` large allocations through, and then refuses `refuse`. Returns the number of refusals that were still
/// pending from the previous call.
pub fn refuse_after(pass: i64, refuse: i64) -> i64 {
    TO_PASS.store(pass, Relaxed);
    TO_REFUSE.swap(refuse, Relaxed)
}

/// A program that uses this module must declare this as its `#[global_allocator]`.
pub struct Heap;

fn allocate(layout: Layout, from_system: impl FnOnce() -> *mut u8) -> *mut u8 {
    if layout.size() >= LARGE && TO_PASS.fetch_sub(1, Relaxed) <= 0 && TO_REFUSE.fetch_sub(1, Relaxed) > 0 {
        return std::ptr::null_mut();
    }
    let pointer = from_system();
    if !pointer.is_null() {
        ALLOCATIONS.fetch_add(1, Relaxed);
        PEAK_BYTES.fetch_max(BYTES.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
    }
    pointer
}

// SAFETY: an allocation either returns null or comes from the system's allocator, and nothing here unwinds. The provided `realloc` calls `alloc`.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller guarantees that `layout` has a size above zero, which is all that `System.alloc` requires.
        allocate(layout, || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller guarantees that `layout` has a size above zero, which is all that `System.alloc_zeroed` requires.
        allocate(layout, || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller got `pointer` from this allocator with `layout`, and every such pointer came from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

//! A host that refuses large requests. Where the library expects that, it returns an error; elsewhere it aborts, which
//! the fuzzer reports.

use std::alloc::{GlobalAlloc, Layout, System};

const LARGEST_REQUEST: usize = 16 << 20;

struct Stingy;

#[global_allocator]
static ALLOCATOR: Stingy = Stingy;

// SAFETY: each request is refused with a null pointer, or passed to the system's allocator as it is.
unsafe impl GlobalAlloc for Stingy {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LARGEST_REQUEST {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `System` made this allocation.
        unsafe { System.dealloc(pointer, layout) }
    }
}

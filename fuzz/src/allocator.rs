//! A global allocator that refuses large requests, like a host that is short of memory.
//!
//! Where the library allocates fallibly it returns an error. Anywhere else the process aborts, which the fuzzer
//! reports.

use std::alloc::{GlobalAlloc, Layout, System};

const LARGEST_REQUEST: usize = 16 << 20;

struct CappedAllocator;

#[global_allocator]
static ALLOCATOR: CappedAllocator = CappedAllocator;

// SAFETY: each request is refused with a null pointer, or passed to the system's allocator as it is.
unsafe impl GlobalAlloc for CappedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LARGEST_REQUEST {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller of `GlobalAlloc::alloc` guarantees a nonzero size, which is all that `System` requires.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: every pointer that `alloc` returns comes from `System`, and the caller passes the layout that it was
        // allocated with.
        unsafe { System.dealloc(pointer, layout) }
    }
}

//! The program that `src/aborting.rs` builds with `panic = "abort"`, by calling rustc itself.

use test_support::fault_injection::{self, heap::Heap};

const _: () = assert!(cfg!(panic = "abort"));

#[global_allocator]
static HEAP: Heap = Heap;

fn main() {
    fault_injection::main().unwrap();
}

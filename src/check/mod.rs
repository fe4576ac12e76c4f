//! The cases of `wgtensor check`, and how a result is compared with the reference. `tests/ops` runs them too.
//!
//! This module is public only for the command and the tests. It is not a part of the library's interface.
//!
//! A driver takes up to 0.2 s to compile each shader variant, so the suite is small. Each case is here because it reaches
//! a shader variant, a tuned kernel or an edge case that no other case does.

mod case;
pub mod contract;
pub mod division;
mod elementwise;
pub mod input;
mod judge;
mod lines;
mod movement;
mod products;
mod scales;
pub mod stated;
pub mod unary;

pub use case::Case;
pub use judge::{Expected, Finding, Status};

/// Whether this build of the library has the `wgpu` feature. The shared test code is another package, and cannot use `cfg!`.
pub const HAS_WGPU: bool = cfg!(feature = "wgpu");
/// Whether this build of the library has the `cuda` feature.
pub const HAS_CUDA: bool = cfg!(feature = "cuda");

/// Every case. Those whose expected values are written out come first.
pub fn cases() -> Vec<Case> {
    let families = [stated::cases, division::cases, movement::cases, elementwise::cases, lines::cases, products::cases];
    families.into_iter().flat_map(|family| family()).collect()
}

/// The device that computes the expected results: the CPU, running only the ops' WGSL definitions and no tuned kernel.
pub fn reference_device() -> crate::Result<crate::Device> {
    crate::Device::builder().tuned(false).open("cpu")
}

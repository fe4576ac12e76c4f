//! The cases of `wgtensor check`, and how a result is compared with the reference. `tests/ops` runs them too.
//!
//! This module is public only for the command and the tests. It is not a part of the library's interface.
//!
//! Each shader variant costs a driver up to 0.2 s to compile, so a case is here because it reaches a variant, a tuned
//! kernel or an edge that no other does.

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

/// Every case, with those whose results are stated first.
pub fn cases() -> Vec<Case> {
    let families = [stated::cases, division::cases, movement::cases, elementwise::cases, lines::cases, products::cases];
    families.into_iter().flat_map(|family| family()).collect()
}

/// The device that computes what is expected: the CPU, with nothing but the ops' WGSL definitions.
pub fn reference_device() -> crate::Result<crate::Device> {
    crate::Device::builder().tuned(false).open("cpu")
}

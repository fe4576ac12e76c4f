//! The cases of `wgtensor check`, and the verdict on each. `tests/ops` includes this folder and runs it too.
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

/// Every case, with those whose results are stated first.
pub fn cases() -> Vec<Case> {
    let families = [stated::cases, division::cases, movement::cases, elementwise::cases, lines::cases, products::cases];
    families.into_iter().flat_map(|family| family()).collect()
}

/// The device that computes what is expected: the CPU, with nothing but the ops' WGSL definitions.
pub fn reference_device() -> wgtensor::Result<wgtensor::Device> {
    wgtensor::Device::builder().tuned(false).open("cpu")
}

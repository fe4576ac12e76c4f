//! Faster ways to some ops' answers, in SIMD Rust.

mod attention;
mod chain;
mod conv;
mod engine;
pub(crate) mod math;
mod matmul;
mod matrix;
mod ops;
mod rows;
mod simd;
#[cfg(test)]
mod testing;

#[cfg(feature = "onnx")]
pub(super) use engine::Engine;
pub(super) use matmul::Panels;
#[cfg(feature = "onnx")]
pub(crate) use ops::Packable;
pub(super) use ops::{run, wants_channels_last};

//! Faster ways to some ops' answers, in SIMD Rust.

mod attention;
mod block;
mod chain;
mod conv;
mod copy;
mod engine;
mod fast_form;
mod gather;
mod general;
mod lanes;
mod lines;
mod math;
mod matmul;
mod matrix;
mod ops;
mod pool;
mod reduce;
mod simd;
mod sort;
#[cfg(test)]
mod testing;
mod view;

#[cfg(feature = "onnx")]
pub(super) use engine::Engine;
pub(super) use fast_form::FastForm;
pub(super) use matmul::Panels;
#[cfg(feature = "onnx")]
pub(crate) use ops::Packable;
pub(super) use ops::{prefers_channels_last, run};

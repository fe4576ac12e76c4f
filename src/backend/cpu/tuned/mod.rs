//! The CPU's tuned paths: SIMD Rust that gives an op's answer faster than the interpreter runs its shader.
//!
//! `ops` turns an op into a kernel's arguments, or declines it. The kernels are written once over `simd::Vector`, and
//! `engine` shares their work among threads. `docs/cpu-kernels.md` lists them with their methods.

mod attention;
mod block;
mod chain;
mod conv;
mod copy;
mod engine;
mod fast_form;
mod fft;
mod gather;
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

pub(super) use engine::Engine;
pub(super) use fast_form::FastForm;
pub(super) use matmul::Panels;
pub(super) use ops::{prefers_channels_last, run};

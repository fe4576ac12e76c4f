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

pub(super) use ops::run;

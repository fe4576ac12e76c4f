//! The examples' models as a library, for the tests and the benchmarks. `tests/example_models` has its manifest.
//!
//! The examples do not use this file: each declares the modules that it needs, so it also builds from the published package.

pub mod checkpoint;
#[cfg(feature = "hub")]
pub mod hub;
pub mod llama;
pub mod minilm;
pub mod resnet;

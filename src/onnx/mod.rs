//! ONNX models: load one once, and run it on any device.

#![allow(dead_code)] // Until the loader and the runner are in.

mod attributes;
mod graph;
mod host;
mod info;
mod model;
mod ops;
mod rewrite;

pub use info::{Dim, ValueInfo};
pub use model::{Model, Run};

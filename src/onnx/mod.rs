//! ONNX models: load one once, and run it on any device.

#![allow(dead_code)] // Until the operators and the rewrites are in.

mod attributes;
mod graph;
mod host;
mod info;
mod load;
mod model;
mod ops;
mod rewrite;
mod run;
mod signature;

pub use info::{Dim, ValueInfo};
pub use model::Model;
pub use run::Run;

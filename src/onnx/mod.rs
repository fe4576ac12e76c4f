//! ONNX models: load one once, and run it on any device.
//!
//! ```no_run
//! use wgtensor::onnx::Model;
//! use wgtensor::{Device, Tensor};
//!
//! let device = Device::auto()?;
//! let model = Model::load("model.onnx", &device)?;
//! for input in model.inputs() {
//!     println!("{input}"); // input_ids: I64 [batch, sequence]
//! }
//! let ids = Tensor::from_slice(&[101_i64, 7592, 102], [1, 3], &device)?;
//! let outputs = model.run(&[("input_ids", &ids)])?;
//! println!("{}", outputs["logits"]);
//! # Ok::<(), wgtensor::Error>(())
//! ```
//!
//! `docs/onnx.md` lists the operators, and tells what happens to a model as it loads and runs.

mod attributes;
mod graph;
mod host;
mod info;
mod load;
mod loader;
mod model;
mod ops;
mod rewrite;
mod run;
mod signature;

pub use info::{Dim, ValueInfo};
pub use loader::{Call, Loader};
pub use model::Model;
pub use run::Run;

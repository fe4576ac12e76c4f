//! Tensors whose ops are WGSL shaders.

mod backend;
mod dtype;
mod error;
mod kernel;
mod layout;
mod op;
mod scalar;

pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use layout::{Axes, INFER};
pub use scalar::Scalar;
pub use {half, ndarray};

//! Tensors in files: safetensors for models, and NumPy's `.npy` for single arrays.
//!
//! Files are read, never mapped, so a loaded tensor does not depend on its file. A save replaces its file whole or
//! not at all.
//!
//! ```
//! use std::collections::BTreeMap;
//! use wgtensor::{Device, Tensor, io};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.safetensors");
//! let device = Device::cpu();
//! let weight = Tensor::from_slice(&[4.0_f32, 5.0], [2], &device)?;
//! io::save_safetensors(&path, &BTreeMap::from([("weight".to_owned(), weight)]))?;
//!
//! let loaded = io::load_safetensors(&path, &device)?;
//! assert_eq!(loaded["weight"].to_vec::<f32>()?, [4.0, 5.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub(crate) mod file;
pub(crate) mod format;
mod json;
mod metadata;
mod npy;
mod npy_header;
pub(crate) mod reader;
mod safetensors;
mod shards;
mod writer;

pub use self::npy::{load_npy, save_npy};
pub use self::safetensors::{
    load_safetensors, load_safetensors_metadata, save_safetensors, save_safetensors_with_metadata,
};

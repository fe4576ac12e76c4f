//! Tensors whose ops are written once, in WGSL, and run on Vulkan, Metal and DX12, or on the CPU when there is no GPU.
//!
//! ```
//! use wgtensor::{Device, Tensor};
//!
//! let device = Device::auto()?; // the best GPU, or the CPU
//! let x = Tensor::randn([128, 384], 1, &device)?;
//! let w = Tensor::randn([384, 10], 2, &device)?;
//! let labels = x.matmul(&w)?.softmax(-1)?.argmax(-1)?;
//! println!("{labels} on {device}: {}", device.reason());
//! # Ok::<(), wgtensor::Error>(())
//! ```
//!
//! Start with [`Tensor`] and [`Device`]. Ops mean what NumPy's do, and the neural-network ones what PyTorch's do.
//! Every failure is an [`Error`]: the library does not panic, abort or print.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(target_endian = "big")]
compile_error!("wgtensor shares little-endian buffers with GPUs and files, so it needs a little-endian target");

mod backend;
mod device;
mod dtype;
mod error;
pub mod io;
mod kernel;
mod layout;
#[cfg(feature = "onnx")]
pub mod onnx;
mod op;
mod scalar;
mod sync;
mod tensor;
pub mod testing;
#[cfg(test)]
mod tests;

pub use device::{
    Api, ApiDiagnosis, Device, DeviceBuilder, DeviceInfo, DeviceKind, DevicePool, Diagnosis, Event, Fallback, Lease,
    Replicas, Stats, Trace, devices, diagnose,
};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use layout::{Axes, INFER};
pub use scalar::Scalar;
pub use tensor::{Attention, Conv, Kernel, Launch, Operand, PadMode, PerAxis, Pool, Resize, Rope, Tensor, Timing};
#[cfg(feature = "wgpu-31")]
pub use wgpu;
pub use {half, ndarray};

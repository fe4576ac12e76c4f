//! Tensors whose ops are written once, in WGSL. One binary runs them on Vulkan, Metal, DX12 or CUDA, and on the CPU when
//! there is no GPU, and says where they ran and why. It is for inference: there is no autograd.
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
//! The CPU backend is very slow unoptimised, so put this in an app's `Cargo.toml`:
//!
//! ```toml
//! [profile.dev.package]
//! wgtensor = { opt-level = 3, debug = false, debug-assertions = false, overflow-checks = false }
//! ```
//!
//! # Where to look
//!
//! | To | See |
//! |---|---|
//! | make, combine and read arrays | [`Tensor`] |
//! | choose where to compute, or find out why a GPU is not used | [`Device::auto`], [`Device::open`], [`devices`], [`diagnose`] |
//! | bound threads and memory | [`DeviceBuilder`] |
//! | see where the time and the memory go | [`Device::trace`], [`Device::bench`], [`Device::stats`] |
//! | hold a model's matrices once, ready to multiply | [`Weight`] |
//! | load and save safetensors and npy files | [`io`] |
//! | serve one model from every GPU | [`DevicePool`] |
//! | run your own WGSL | [`Kernel`] |
//! | compare results in a test | [`testing::check_close`] |
//!
//! The manual is the `docs/` folder of the source: `ops.md` has each op's dtypes and tolerance, and
//! `troubleshooting.md` goes by symptom.
//!
//! # What holds on every device
//!
//! - Ops mean what NumPy's do, and the neural-network ones what PyTorch's do, but dtypes are never promoted.
//! - A tensor behaves as a value. Clones and views share memory, and a write copies first if it must.
//! - Elementwise ops are deferred and fused, and a GPU op returns before it has run. A read waits for both.
//! - Every failure is an [`Error`]: the library does not panic, abort or print. It comes from the call at fault, but
//!   [`Index`](ErrorKind::Index), [`OutOfMemory`](ErrorKind::OutOfMemory) and [`DeviceLost`](ErrorKind::DeviceLost)
//!   may come from a later one.
//! - An op that a GPU cannot do runs on the CPU, visibly: see [`Fallback`].
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `wgpu` (default) | Vulkan, Metal and DX12. With no feature, there is only the CPU |
//! | `cuda` | CUDA, with no toolkit to build and no driver needed to start |
//! | `onnx` | the module `onnx`, which loads and runs models |
//! | `wgpu-31` | `DeviceBuilder::open_wgpu` and `Tensor::to_wgpu_buffer`, to share an app's own wgpu device |
//! | `cli` | the `wgtensor` command |
//!
//! [`ndarray`] and [`half`] are re-exported, and `wgpu` under `wgpu-31`, so that their versions need not be matched by
//! hand. The only other crates in the interface are rayon 1, for [`DeviceBuilder::thread_pool`], and bytemuck 1, for
//! [`Launch::uniform`].

// Some of what the lower layers offer is used only by ONNX models. The build with every feature still finds dead code.
#![cfg_attr(not(feature = "onnx"), allow(dead_code))]

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(target_endian = "big")]
compile_error!("wgtensor shares little-endian buffers with GPUs and files, so it needs a little-endian target");

mod backend;
mod cache;
#[cfg(feature = "check-suite")]
#[doc(hidden)]
pub mod check;
mod device;
mod disk;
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
pub mod tune;

pub use device::{
    Api, ApiDiagnosis, DeclinedFusion, Device, DeviceBuilder, DeviceInfo, DeviceKind, DevicePool, Diagnosis, Event,
    Fallback, Lease, Replicas, Stats, Trace, devices, diagnose,
};
#[doc(hidden)]
pub use device::{escape_controls, escape_controls_with};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use layout::{Axes, INFER};
pub use scalar::Scalar;
pub use tensor::{
    Attention, Conv, Kernel, Launch, Operand, PadMode, PerAxis, Pool, Resize, Rope, Tensor, Timing, Weight,
};
#[cfg(feature = "wgpu-31")]
pub use wgpu;
pub use {half, ndarray};

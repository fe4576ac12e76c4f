//! Memory on the GPU, and pinned memory on the host.
//!
//! Each allocation belongs to one stream. Dropping it hands it to that stream, which frees it after its next wait.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};

use cudarc::driver::sys::CUdeviceptr;

use super::context::Raw;
use super::stream::{Garbage, Stream};
use crate::error::{ensure, error};
use crate::{Error, ErrorKind, Result};

pub(super) struct Allocation {
    stream: Arc<Stream>,
    address: CUdeviceptr,
    bytes: u64,
}

impl Allocation {
    pub fn new(stream: &Arc<Stream>, bytes: u64) -> Result<Self> {
        let (mut address, size) = (0, usize::try_from(bytes).unwrap_or(usize::MAX));
        let doing = format_args!("allocating {bytes} bytes");
        // SAFETY: the context is current during the call, and `address` is a valid place for the result.
        stream.context.acquire(doing, |driver| unsafe { (driver.cuMemAlloc_v2)(&mut address, size) })?;
        Ok(Self { stream: Arc::clone(stream), address, bytes })
    }

    /// The device address of a range. It is an error if the range is out of bounds, or `stream` is not the owner.
    pub fn address(&self, stream: &Arc<Stream>, bytes: &Range<u64>) -> Result<CUdeviceptr> {
        ensure!(Arc::ptr_eq(stream, &self.stream), DeviceMismatch, "a buffer reached another device's stream");
        ensure!(
            bytes.start <= bytes.end && bytes.end <= self.bytes,
            InvalidArgument,
            "the bytes {bytes:?} are not within a buffer of {}",
            self.bytes
        );
        Ok(self.address + bytes.start)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.stream.discard(Garbage::Device(self.address));
    }
}

/// Page-locked host memory, which the GPU copies to and from asynchronously.
///
/// Where the system forbids pinning, as some sandboxes do, this is ordinary pageable memory, and a copy may block.
pub(super) struct Pinned {
    stream: Arc<Stream>,
    start: Raw<c_void>,
    pageable: Option<Vec<u8>>,
    pub bytes: usize,
}

impl Pinned {
    pub fn new(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        let (mut start, mut pageable) = (null_mut(), None);
        let doing = format_args!("pinning {bytes} bytes of host memory for a transfer");
        // A system that forbids pinning may report that as lack of memory, so that error is believed only after a
        // success.
        static HAS_PINNED: AtomicBool = AtomicBool::new(false);
        let is_forbidden = |fault: &Error| match fault.kind() {
            ErrorKind::OutOfMemory => !HAS_PINNED.load(Ordering::Relaxed),
            kind => kind == ErrorKind::DeviceUnavailable,
        };
        // SAFETY: the context is current during the call, and `start` is a valid place for the result.
        match stream.context.acquire(doing, |driver| unsafe { (driver.cuMemAllocHost_v2)(&mut start, bytes) }) {
            Err(fault) if is_forbidden(&fault) => {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| log::warn!("transfers are slower, and may block: {}", fault.problem_and_fix().0));
                let memory = bytemuck::try_zeroed_vec::<u8>(bytes)
                    .map_err(|()| error!(OutOfMemory, "the host has no room for a transfer of {bytes} bytes"))?;
                start = pageable.insert(memory).as_mut_ptr().cast();
            }
            Err(fault) => return Err(fault),
            Ok(()) => HAS_PINNED.store(true, Ordering::Relaxed),
        }
        Ok(Self { stream: Arc::clone(stream), start: Raw(start), pageable, bytes })
    }

    pub fn start(&self) -> *mut u8 {
        self.start.0.cast()
    }

    pub fn is_pageable(&self) -> bool {
        self.pageable.is_some()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.stream.discard(self.pageable.take().map_or(Garbage::Pinned(Raw(self.start.0)), Garbage::Pageable));
    }
}

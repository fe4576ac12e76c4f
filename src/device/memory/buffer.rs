//! An allocation on a device, and what is known of its content.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Pool;
use crate::backend::{Binding, Memory};
use crate::device::status::Status;
use crate::device::workspace::PackedCopy;

/// Device memory, which goes back to its pool when dropped. Whoever holds it mutably may write it.
pub(crate) struct Buffer {
    pub(in crate::device) memory: Memory,
    /// The size that was asked for.
    pub bytes: u64,
    capacity: u64,
    /// None for a buffer of the app's own.
    pool: Option<Arc<Pool>>,
    /// It must not change again, or be reused: the app has a handle on it, or it holds a packed weight.
    is_lent: AtomicBool,
    /// The index checks that its content depends on, and that a read must pass.
    pub(in crate::device) checks: Vec<Arc<Status>>,
    /// The least and greatest element, of indices that came from the host.
    pub(in crate::device) host_range: Option<RangeInclusive<i64>>,
    pub(in crate::device) packed: PackedCopy,
}

impl Buffer {
    pub(super) fn new(memory: Memory, bytes: u64, capacity: u64, pool: Option<Arc<Pool>>) -> Self {
        Self {
            memory,
            bytes,
            capacity,
            pool,
            is_lent: AtomicBool::new(false),
            checks: Vec::new(),
            host_range: None,
            packed: PackedCopy::default(),
        }
    }

    /// Drops what was worked out from the content, which is about to change.
    pub(in crate::device) fn forget_content(&mut self) {
        (self.host_range, self.packed) = (None, PackedCopy::default());
    }

    /// `capacity` need only be whole words, which suits elementwise shaders alone.
    #[cfg(feature = "wgpu-31")]
    pub(in crate::device) fn foreign(memory: Memory, bytes: u64, capacity: u64) -> Self {
        Self::new(memory, bytes, capacity, None)
    }

    #[cfg(any(feature = "wgpu-31", feature = "onnx"))]
    pub(in crate::device) fn mark_lent(&self) {
        self.is_lent.store(true, Ordering::Relaxed);
    }

    /// A second handle on the memory, which does not keep it from the pool.
    pub(in crate::device) fn alias(&self) -> Self {
        Self::new(self.memory.clone(), self.bytes, self.capacity, None)
    }

    pub fn is_lent(&self) -> bool {
        self.is_lent.load(Ordering::Relaxed)
    }

    pub(in crate::device) fn whole(&self) -> Binding<'_> {
        Binding { memory: &self.memory, bytes: 0..self.bytes.max(1).next_multiple_of(16).min(self.capacity) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(pool) = &self.pool {
            pool.give_back(self.capacity, (!self.is_lent()).then(|| self.memory.clone()));
        }
    }
}

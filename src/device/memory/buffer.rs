//! An allocation on a device, and what is known of its content.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Pool;
use crate::backend::{Binding, Memory};
use crate::device::status::Status;
use crate::device::workspace::PackedCopy;

/// Device memory, which returns to its pool when dropped. Writing it requires a mutable reference.
pub(crate) struct Buffer {
    pub(in crate::device) memory: Memory,
    /// The size that was asked for. `capacity` is the size that was allocated.
    pub bytes: u64,
    pub capacity: u64,
    /// `None` if the memory is not this buffer's to give back: it is the app's own, or this is an alias.
    pool: Option<Arc<Pool>>,
    /// Whether the memory must never be written or reused, because the app has a handle on it or it holds a packed
    /// weight.
    is_lent: AtomicBool,
    /// Whether the memory holds only the packed form of a weight. `bytes` is then the size of the plain one.
    pub(in crate::device) is_packed_weight: bool,
    /// The pending index checks that the content depends on. A read fails if one of them does.
    pub(in crate::device) checks: Vec<Arc<Status>>,
    /// The least and greatest element, if the buffer holds integers that were uploaded from the host.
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
            is_packed_weight: false,
            checks: Vec::new(),
            host_range: None,
            packed: PackedCopy::default(),
        }
    }

    /// Drops all that was derived from the content, which is about to change.
    pub(in crate::device) fn forget_content(&mut self) {
        (self.host_range, self.packed) = (None, PackedCopy::default());
    }

    /// Wraps the app's memory. Its `capacity` may be any multiple of 4 bytes, so only elementwise shaders may read it.
    #[cfg(feature = "wgpu-31")]
    pub(in crate::device) fn foreign(memory: Memory, bytes: u64, capacity: u64) -> Self {
        Self::new(memory, bytes, capacity, None)
    }

    pub(in crate::device) fn mark_lent(&self) {
        self.is_lent.store(true, Ordering::Relaxed);
    }

    /// A second handle on the memory. It owns nothing: the memory returns to the pool when `self` is dropped.
    pub fn alias(&self) -> Self {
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

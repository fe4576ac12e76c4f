//! Buffers, and the size-class pool that lets a steady loop allocate nothing.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::Device;
use super::status::Status;
use super::workspace::PackedCopy;
use crate::backend::{Binding, Memory};
use crate::error::error;
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// What backends allocate in multiples of.
const GRAIN: u64 = 256;
/// Idle memory may reach twice the peak use and this much more, so that shapes that keep changing cannot hoard it.
const IDLE_ALLOWANCE: u64 = 64 << 20;

/// Device memory, which goes back to its pool when dropped. Whoever holds it mutably may write it.
pub(crate) struct Buffer {
    pub(super) memory: Memory,
    /// The size that was asked for.
    pub bytes: u64,
    capacity: u64,
    /// None for a buffer of the app's own.
    pool: Option<Arc<Pool>>,
    /// It must not change again, or be reused: the app has a handle on it, or it holds a packed weight.
    is_lent: AtomicBool,
    /// The index checks that its content depends on, and that a read must pass.
    pub(super) checks: Vec<Arc<Status>>,
    /// The least and greatest element, of indices that came from the host.
    pub(super) host_range: Option<RangeInclusive<i64>>,
    pub(super) packed: PackedCopy,
}

impl Buffer {
    fn new(memory: Memory, bytes: u64, capacity: u64, pool: Option<Arc<Pool>>) -> Self {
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
    pub(super) fn forget_content(&mut self) {
        (self.host_range, self.packed) = (None, PackedCopy::default());
    }

    /// `capacity` need only be whole words, which suits elementwise shaders alone.
    #[cfg(feature = "wgpu-31")]
    pub(super) fn foreign(memory: Memory, bytes: u64, capacity: u64) -> Self {
        Self::new(memory, bytes, capacity, None)
    }

    #[cfg(any(feature = "wgpu-31", feature = "onnx"))]
    pub(super) fn mark_lent(&self) {
        self.is_lent.store(true, Ordering::Relaxed);
    }

    /// A second handle on the memory, which does not keep it from the pool.
    pub(super) fn alias(&self) -> Self {
        Self::new(self.memory.clone(), self.bytes, self.capacity, None)
    }

    pub fn is_lent(&self) -> bool {
        self.is_lent.load(Ordering::Relaxed)
    }

    pub(super) fn whole(&self) -> Binding<'_> {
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

#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub in_use: u64,
    pub idle: u64,
    pub peak: u64,
}

pub(super) struct Pool {
    limit: u64,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    usage: Usage,
    /// By capacity, oldest first, each with the time that it came back.
    idle: FxHashMap<u64, VecDeque<(u64, Memory)>>,
    clock: u64,
}

impl PoolState {
    /// Frees the longest idle memory until at most `keep` bytes of it are left.
    fn shrink_idle(&mut self, keep: u64) {
        while self.usage.idle > keep {
            let classes = self.idle.iter_mut().filter(|(_, class)| !class.is_empty());
            let Some((&capacity, class)) = classes.min_by_key(|(_, class)| class.front().map(|&(time, _)| time)) else {
                return;
            };
            class.pop_front();
            self.usage.idle -= capacity;
        }
    }
}

enum Claim {
    Reused(Memory),
    /// Room under the limit, for the caller to allocate.
    Room,
}

impl Pool {
    pub fn new(limit: Option<u64>) -> Self {
        Self { limit: limit.unwrap_or(u64::MAX), state: Mutex::default() }
    }

    pub fn usage(&self) -> Usage {
        lock(&self.state).usage
    }

    pub fn has_room_for(&self, bytes: u64) -> bool {
        self.usage().in_use.saturating_add(bytes.next_multiple_of(GRAIN)) <= self.limit
    }

    pub fn trim(&self) {
        lock(&self.state).shrink_idle(0);
    }

    /// Counts `capacity` as in use, unless that passes the limit.
    fn claim(&self, capacity: u64) -> Option<Claim> {
        let mut state = lock(&self.state);
        let room = self.limit.checked_sub(state.usage.in_use + capacity)?;
        state.usage.in_use += capacity;
        if let Some((_, memory)) = state.idle.get_mut(&capacity).and_then(VecDeque::pop_back) {
            state.usage.idle -= capacity;
            state.usage.peak = state.usage.peak.max(state.usage.in_use);
            return Some(Claim::Reused(memory));
        }
        let allowance = 2 * state.usage.peak + IDLE_ALLOWANCE;
        state.shrink_idle(room.min(allowance));
        Some(Claim::Room)
    }

    /// Ends a claim for room: the peak counts only what was really allocated.
    fn settle(&self, capacity: u64, allocated: bool) {
        let usage = &mut lock(&self.state).usage;
        match allocated {
            true => usage.peak = usage.peak.max(usage.in_use),
            false => usage.in_use -= capacity,
        }
    }

    /// Counts `capacity` as no longer in use, and keeps the memory if it is given.
    fn give_back(&self, capacity: u64, memory: Option<Memory>) {
        let mut state = lock(&self.state);
        state.usage.in_use -= capacity;
        let Some(memory) = memory else {
            return;
        };
        state.usage.idle += capacity;
        state.clock += 1;
        let time = state.clock;
        state.idle.entry(capacity).or_default().push_back((time, memory));
    }
}

/// Rounds up to one of eight sizes between each two powers of two, so at most an eighth is wasted.
fn size_class(bytes: u64) -> u64 {
    bytes.next_multiple_of((1 << bytes.ilog2() >> 3).max(GRAIN))
}

impl Device {
    /// A buffer with any content, for the op `op`.
    pub(crate) fn alloc(&self, op: &str, bytes: u64) -> Result<Buffer> {
        let (backend, pool) = (&self.core.backend, &self.core.pool);
        backend.check_alive()?;
        let (exact, largest) = (bytes.max(1).next_multiple_of(GRAIN), backend.limits().max_buffer_bytes);
        if exact > largest {
            return Err(self.out_of_memory(
                op,
                bytes,
                format!("its largest buffer is {largest} bytes; split the tensor"),
            ));
        }
        let fitting = [size_class(exact), exact].into_iter().filter(|&capacity| capacity <= largest);
        let Some((capacity, claim)) = fitting.filter_map(|capacity| Some((capacity, pool.claim(capacity)?))).next()
        else {
            if self.core.packed_copies.drop_all() {
                return self.alloc(op, bytes);
            }
            return Err(self.out_of_memory(
                op,
                bytes,
                format!("its memory_limit is {} bytes; drop some tensors or raise it", pool.limit),
            ));
        };
        let memory = match claim {
            Claim::Reused(memory) => memory,
            Claim::Room => {
                let allocated = self.alloc_or_make_room(op, bytes, capacity);
                pool.settle(capacity, allocated.is_ok());
                allocated?
            }
        };
        let buffer = Buffer::new(memory, bytes, capacity, Some(pool.clone()));
        backend.auditor().map_or(Ok(()), |auditor| auditor.forget(&buffer.memory))?;
        Ok(buffer)
    }

    fn alloc_or_make_room(&self, op: &str, bytes: u64, capacity: u64) -> Result<Memory> {
        let is_full = |error: &Error| error.kind() == ErrorKind::OutOfMemory;
        match self.core.backend.alloc(capacity) {
            Err(error) if is_full(&error) => {}
            other => return other,
        }
        // Work in flight still holds memory that has been dropped.
        self.trim();
        self.synchronize()?;
        self.core.backend.alloc(capacity).map_err(|error| match is_full(&error) {
            true => self
                .out_of_memory_beside(op, bytes, capacity, "drop some tensors, or use a smaller batch")
                .caused_by(error),
            false => error,
        })
    }

    fn out_of_memory(&self, op: &str, bytes: u64, way_out: String) -> Error {
        self.out_of_memory_beside(op, bytes, 0, &way_out)
    }

    /// `claimed` bytes are counted as in use only for this very request.
    fn out_of_memory_beside(&self, op: &str, bytes: u64, claimed: u64, way_out: &str) -> Error {
        let in_use = self.core.pool.usage().in_use - claimed;
        error!(OutOfMemory, "{op}: {self} has no room for {bytes} bytes, with {in_use} in use: {way_out}")
    }
}

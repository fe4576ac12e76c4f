//! Loads and stores for a batch. Out of bounds, a load gives an unspecified value and a store is dropped.
//!
//! The form of the address picks the method: a uniform address is one access, adjacent addresses are a view or a copy,
//! and any others are a gather or a scatter.

use std::sync::atomic::{AtomicU32, Ordering};

use super::gather::{gather, gather_each, scatter};
use super::mask::Mask;
use super::value::{LaneExecutor, SLAB_WORDS, Value};
use crate::backend::cpu::interp::lane_op::{CHUNK, LaneOp};
use crate::backend::cpu::interp::program::Access;

/// Which other threads access a region during a launch.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sharing {
    /// Nothing writes it.
    ReadOnly,
    /// No other thread reaches it.
    Own,
    /// Only the launch reaches it, and two threads access the same word only if both use atomics or both read.
    Disjoint,
    /// Only the launch reaches it, but its threads may race, as in a user's kernel. Every access is a relaxed atomic,
    /// so a race gives wrong values and no undefined behaviour.
    Contested,
}

/// The memory of one region.
#[derive(Clone, Copy)]
pub(crate) struct Words {
    first: *mut u32,
    len: usize,
    pub(super) sharing: Sharing,
}

// SAFETY: the pointer is the only part that is not `Sync`. `Words::new` requires that it stay valid, and each access
// through it is atomic unless `sharing` rules out a conflicting access by another thread.
unsafe impl Sync for Words {}

impl Words {
    /// # Safety
    /// `first` must point to `len` aligned words, with `len >= 1`, which stay valid while any copy of the result is in
    /// use. Other threads may access them only as `sharing` says.
    pub unsafe fn new(first: *mut u32, len: usize, sharing: Sharing) -> Self {
        Self { first, len, sharing }
    }

    pub fn len(self) -> usize {
        self.len
    }

    /// The address of word `start`, if `count` words from there are all in bounds.
    #[inline]
    fn range(self, start: u32, count: usize) -> Option<*mut u32> {
        (start as usize + count <= self.len).then(|| self.first.wrapping_add(start as usize))
    }

    /// The address of the first lane's word, if the `count` lanes address adjacent words that are in bounds and
    /// writable.
    #[inline]
    fn writable_run(self, access: &Access, address: &Value, count: usize) -> Option<*mut u32> {
        self.range(access.run_start(address)?, count).filter(|_| self.sharing != Sharing::ReadOnly)
    }

    /// Whether another thread may access the words that the active lanes of `access` address, and conflict with them.
    #[inline]
    fn needs_atomics(self, access: &Access) -> bool {
        self.sharing == Sharing::Contested || self.sharing == Sharing::Disjoint && access.atomic
    }

    /// The words as atomics. Relaxed loads and stores are plain instructions, but the compiler does not vectorise them.
    #[inline(always)]
    fn cells(&self) -> &[AtomicU32] {
        // SAFETY: `Words::new` requires `len` valid and aligned words, and `AtomicU32` has the layout of `u32`. Another
        // thread makes plain accesses only to words that this one does not access in conflict with them.
        unsafe { std::slice::from_raw_parts(self.first.cast(), self.len) }
    }

    #[inline(always)]
    pub(super) fn writable_cells(&self) -> &[AtomicU32] {
        if self.sharing == Sharing::ReadOnly { &[] } else { self.cells() }
    }

    #[inline(always)]
    pub(super) fn read(self, at: u32, wide: bool) -> u64 {
        let word = |at: u32| self.cells().get(at as usize).map_or(0, |word| u64::from(word.load(Ordering::Relaxed)));
        if wide { word(at.wrapping_add(1)) << 32 | word(at) } else { word(at) }
    }

    #[inline(always)]
    fn write(self, at: u32, word: u32) {
        if let Some(cell) = self.writable_cells().get(at as usize) {
            cell.store(word, Ordering::Relaxed);
        }
    }
}

impl Access {
    /// The word that a lane reaches.
    pub(super) fn word(&self, address: &Value, lane: usize) -> u32 {
        (address.lane(lane, false) as u32).wrapping_add(self.offset)
    }

    /// The first lane's word, if the lanes address adjacent values.
    fn run_start(&self, address: &Value) -> Option<u32> {
        let &Value::Affine(affine) = address else {
            return None;
        };
        let (base, stride) = affine.base_and_stride();
        (stride == 1 + u32::from(self.wide)).then(|| base.wrapping_add(self.offset))
    }
}

impl LaneExecutor {
    pub fn load(&mut self, memory: Words, access: &Access, address: &Value, mask: &Mask) -> Value {
        if let Value::Uniform(_) = address {
            return Value::Uniform(memory.read(access.word(address, 0), access.wide));
        }
        // A plain load reads `lanes` lanes, active or not. An inactive lane may address a word that another thread is
        // writing, so then only atomics will do.
        let may_race =
            |lanes: usize| memory.needs_atomics(access) || memory.sharing == Sharing::Disjoint && mask.active < lanes;
        if let Some(start) = access.run_start(address) {
            if let Some(first) = memory.range(start, SLAB_WORDS).filter(|_| memory.sharing == Sharing::ReadOnly) {
                self.prefetcher.expect_after(first, self.count);
                return Value::View(first);
            }
            if let Some(first) = memory.range(start, 0) {
                let wanted = self.count << usize::from(access.wide);
                let cells = &memory.cells()[start as usize..][..wanted.min(memory.len - start as usize)];
                let may_race = may_race(self.count);
                return self.fill(|words| {
                    if may_race {
                        words.iter_mut().zip(cells).for_each(|(word, cell)| *word = cell.load(Ordering::Relaxed));
                    } else {
                        // SAFETY: `cells` is in bounds and no longer than a slab, which is separate memory. `may_race`
                        // is false, so no other thread writes these words.
                        unsafe { first.copy_to_nonoverlapping(words.as_mut_ptr(), cells.len()) };
                    }
                    // Lanes past the region's end get zeros, since the slab may still hold another launch's data.
                    if cells.len() < wanted {
                        words[cells.len()..wanted].fill(0);
                    }
                });
            }
        }
        if access.wide {
            return self.collect(true, |lane| memory.read(access.word(address, lane), true));
        }
        let addresses = self.materialize(address);
        let (isa, count, offset) = (self.isa, self.chunks() * CHUNK, access.offset);
        // A vectorised gather takes about a third of the time for each lane, but loads the inactive lanes too.
        let one_by_one = 3 * mask.active < self.count || may_race(count);
        let last = u32::try_from(memory.len - 1).unwrap_or(u32::MAX);
        let loaded = self.fill(|words| {
            let Some(addresses) = addresses.words() else {
                return;
            };
            isa.vectorize(
                #[inline(always)]
                move || match one_by_one {
                    true => gather_each(words, addresses, offset, memory.cells(), mask),
                    // SAFETY: `last` is at most the region's last word. `may_race` is false, so no other thread writes
                    // a word that these lanes address.
                    false => unsafe { gather(&mut words[..count], &addresses[..count], offset, memory.first, last) },
                },
            );
        });
        self.recycle(addresses);
        loaded
    }

    pub fn store(&mut self, memory: Words, access: &Access, address: &Value, value: &Value, mask: &Mask) {
        if access.wide {
            return mask.for_each(|lane| {
                let (at, bits) = (access.word(address, lane), value.lane(lane, true));
                memory.write(at, bits as u32);
                memory.write(at.wrapping_add(1), (bits >> 32) as u32);
            });
        }
        let values = self.materialize(value);
        let run = memory.writable_run(access, address, self.count);
        match (run.filter(|_| mask.active == self.count), values.words()) {
            (Some(first), Some(words)) if memory.needs_atomics(access) => {
                // SAFETY: `writable_run` found these words in bounds and writable, and any other thread that accesses
                // them does so atomically too.
                let cells = unsafe { std::slice::from_raw_parts(first.cast::<AtomicU32>(), self.count) };
                cells.iter().zip(words).for_each(|(cell, &word)| cell.store(word, Ordering::Relaxed));
            }
            (Some(first), Some(words)) => {
                self.prefetcher.expect_after(first, self.count);
                // SAFETY: `writable_run` found these words in bounds. Every lane is active and `needs_atomics` is
                // false, so no other thread accesses them. The source is a slab or a view of a read-only region, and
                // cannot overlap them.
                unsafe { first.copy_from_nonoverlapping(words.as_ptr(), self.count) }
            }
            (_, words) => {
                let addresses = self.materialize(address);
                if let Some((words, at)) = words.zip(addresses.words()) {
                    let offset = access.offset;
                    self.isa.vectorize(
                        #[inline(always)]
                        move || scatter(words, at, offset, memory.writable_cells(), mask),
                    );
                }
                self.recycle(addresses);
            }
        }
        self.recycle(values);
    }

    /// Stores the 32-bit result of `op`. If all lanes store to adjacent words, it is computed straight into them.
    pub fn apply_and_store(
        &mut self,
        op: &LaneOp,
        arguments: [&Value; 3],
        memory: Words,
        access: &Access,
        address: &Value,
        mask: &Mask,
    ) {
        if mask.active == self.count
            && self.count.is_multiple_of(CHUNK)
            && !memory.needs_atomics(access)
            && let Some(first) = memory.writable_run(access, address, self.count)
            && let [Some(a), Some(b), Some(c)] = [arguments[0].source(), arguments[1].source(), arguments[2].source()]
        {
            self.prefetcher.expect_after(first, self.count);
            let prefetch = self.prefetcher.next(first);
            // SAFETY: `writable_run` found `count` writable words, which is a whole number of chunks, and no other
            // thread accesses them. Each source is uniform, or a slab or view of `SLAB_WORDS` words.
            return unsafe { (op.many)(self.isa, first, &[a, b, c], self.chunks(), prefetch) };
        }
        let value = self.apply(op, arguments);
        self.store(memory, access, address, &value, mask);
        self.recycle(value);
    }
}

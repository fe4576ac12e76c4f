//! Loads and stores for a batch of lanes. Outside its region a load gives some value, and a store is dropped.

use std::sync::atomic::{AtomicU32, Ordering};

use super::gather::{gather, gather_each, scatter};
use super::mask::Mask;
use super::value::{Lanes, SLAB_WORDS, Value};
use crate::backend::cpu::interp::lane_op::{CHUNK, LaneOp};
use crate::backend::cpu::interp::program::Access;

/// Who else reaches a region.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sharing {
    /// Nothing writes it.
    ReadOnly,
    /// No other thread reaches it.
    Own,
    /// Only the launch reaches it, and threads meet in a word only through atomics.
    Disjoint,
    /// Only the launch reaches it, but its threads may race. So every access is atomic, and a race is merely wrong.
    Contested,
}

/// The memory of one region.
#[derive(Clone, Copy)]
pub(crate) struct Words {
    first: *mut u32,
    len: usize,
    pub(super) sharing: Sharing,
}

// SAFETY: threads reach the words only through raw pointers and atomics, under the promise of `Words::new`.
unsafe impl Sync for Words {}

impl Words {
    /// # Safety
    /// `len` aligned words, and at least one, must be valid while this is in use, and be shared only as `sharing` says.
    pub unsafe fn new(first: *mut u32, len: usize, sharing: Sharing) -> Self {
        Self { first, len, sharing }
    }

    pub fn len(self) -> usize {
        self.len
    }

    /// `count` words from `start`, if they are all inside.
    #[inline]
    fn range(self, start: u32, count: usize) -> Option<*mut u32> {
        (start as usize + count <= self.len).then(|| self.first.wrapping_add(start as usize))
    }

    /// The first of `count` adjacent words that the lanes reach, if they do and may write them.
    #[inline]
    fn writable_run(self, access: &Access, address: &Value, count: usize) -> Option<*mut u32> {
        self.range(access.run_start(address)?, count).filter(|_| self.sharing != Sharing::ReadOnly)
    }

    /// Relaxed loads and stores of these are plain instructions, but the compiler does not vectorise them.
    #[inline(always)]
    fn cells(&self) -> &[AtomicU32] {
        // SAFETY: the words are valid and aligned, and whoever else may be writing one does so atomically.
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

    /// The first word, if the lanes reach adjacent values.
    fn run_start(&self, address: &Value) -> Option<u32> {
        let &Value::Affine(line) = address else {
            return None;
        };
        let (base, step) = line.parts();
        (step == 1 + u32::from(self.wide)).then(|| base.wrapping_add(self.offset))
    }
}

impl Lanes {
    pub fn load(&mut self, memory: Words, access: &Access, address: &Value, mask: &Mask) -> Value {
        if let Value::Uniform(_) = address {
            return Value::Uniform(memory.read(access.word(address, 0), access.wide));
        }
        if let Some(start) = access.run_start(address) {
            if let Some(first) = memory.range(start, SLAB_WORDS).filter(|_| memory.sharing == Sharing::ReadOnly) {
                self.prefetcher.expect_after(first, self.count);
                return Value::View(first);
            }
            if let Some(first) = memory.range(start, 0) {
                let wanted = self.count << usize::from(access.wide);
                let cells = &memory.cells()[start as usize..][..wanted.min(memory.len - start as usize)];
                return self.fill(|words| {
                    match memory.sharing {
                        Sharing::Contested => {
                            words.iter_mut().zip(cells).for_each(|(word, cell)| *word = cell.load(Ordering::Relaxed))
                        }
                        // SAFETY: that many words are inside the region, and fit a slab.
                        _ => unsafe { first.copy_to_nonoverlapping(words.as_mut_ptr(), cells.len()) },
                    }
                    // A slab still holds what other launches computed.
                    if cells.len() < wanted {
                        words[cells.len()..wanted].fill(0);
                    }
                });
            }
        }
        if access.wide {
            return self.collect(true, |lane| memory.read(access.word(address, lane), true));
        }
        let addresses = self.spread(address);
        let (isa, count, offset) = (self.isa, self.chunks() * CHUNK, access.offset);
        // A gather of all lanes takes about a third of the time for each.
        let one_by_one = 3 * mask.count < self.count || memory.sharing == Sharing::Contested;
        let last = u32::try_from(memory.len - 1).unwrap_or(u32::MAX);
        let loaded = self.fill(|words| {
            let Some(addresses) = addresses.words() else {
                return;
            };
            isa.vectorize(
                #[inline(always)]
                move || match one_by_one {
                    true => gather_each(words, addresses, offset, memory.cells(), mask),
                    // SAFETY: `last` is the region's last word, and no other thread writes what this one uses.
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
        let values = self.spread(value);
        let run = memory.writable_run(access, address, self.count);
        match (run.filter(|_| mask.count == self.count), values.words()) {
            (Some(first), Some(words)) if memory.sharing == Sharing::Contested => {
                // SAFETY: as in `Words::cells`.
                let cells = unsafe { std::slice::from_raw_parts(first.cast::<AtomicU32>(), self.count) };
                cells.iter().zip(words).for_each(|(cell, &word)| cell.store(word, Ordering::Relaxed));
            }
            (Some(first), Some(words)) => {
                self.prefetcher.expect_after(first, self.count);
                // SAFETY: the words are inside and the launch may write them, so they are no slab and no view.
                unsafe { first.copy_from_nonoverlapping(words.as_ptr(), self.count) }
            }
            (_, words) => {
                let addresses = self.spread(address);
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

    /// Stores the result of `op`, which is not wide. Into a whole run of words, it is computed in place.
    pub fn apply_and_store(
        &mut self,
        op: &LaneOp,
        arguments: [&Value; 3],
        memory: Words,
        access: &Access,
        address: &Value,
        mask: &Mask,
    ) {
        if mask.count == self.count
            && self.count.is_multiple_of(CHUNK)
            && memory.sharing != Sharing::Contested
            && let Some(first) = memory.writable_run(access, address, self.count)
            && let [Some(a), Some(b), Some(c)] = [arguments[0].source(), arguments[1].source(), arguments[2].source()]
        {
            self.prefetcher.expect_after(first, self.count);
            let ahead = self.prefetcher.next(first);
            // SAFETY: the run holds exactly this many chunks, and slabs and views no fewer.
            return unsafe { (op.many)(self.isa, first, &[a, b, c], self.chunks(), ahead) };
        }
        let value = self.apply(op, arguments);
        self.store(memory, access, address, &value, mask);
        self.recycle(value);
    }
}

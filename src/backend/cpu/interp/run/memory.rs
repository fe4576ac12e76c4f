//! Loads, stores and atomics for a batch of lanes. Outside its region a load gives some value, and a store is dropped.

use std::sync::atomic::{AtomicU32, Ordering};

use super::mask::Mask;
use super::value::{Lanes, SLAB_WORDS, Value};
use crate::backend::cpu::interp::lane_op::{CHUNK, LaneOp};
use crate::backend::cpu::interp::program::Access;

/// The memory of one region.
#[derive(Clone, Copy)]
pub(crate) struct Words {
    first: *mut u32,
    len: usize,
    read_only: bool,
}

// SAFETY: threads reach the words only through raw pointers and atomics, under the promise of `Words::new`.
unsafe impl Sync for Words {}

impl Words {
    /// # Safety
    /// `len` words, and at least 2, must be valid while this is in use. If they are `read_only` nothing may write them,
    /// and otherwise only the launch may reach them, with no race among its invocations.
    pub unsafe fn new(first: *mut u32, len: usize, read_only: bool) -> Self {
        Self { first, len, read_only }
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
        self.range(access.run_start(address)?, count).filter(|_| !self.read_only)
    }

    #[inline]
    fn read(self, at: u32, wide: bool) -> u64 {
        match self.range(at, 1 + usize::from(wide)) {
            // SAFETY: the words are inside.
            Some(word) if wide => unsafe { word.cast::<u64>().read_unaligned() },
            // SAFETY: as above.
            Some(word) => unsafe { word.read() }.into(),
            None => 0,
        }
    }

    #[inline]
    fn write(self, at: u32, wide: bool, bits: u64) {
        match self.range(at, 1 + usize::from(wide)).filter(|_| !self.read_only) {
            // SAFETY: the words are inside, and the launch may write them.
            Some(word) if wide => unsafe { word.cast::<u64>().write_unaligned(bits) },
            // SAFETY: as above.
            Some(word) => unsafe { word.write(bits as u32) },
            None => {}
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
    pub fn load(&mut self, memory: Words, access: &Access, address: &Value) -> Value {
        if let Value::Uniform(_) = address {
            return Value::Uniform(memory.read(access.word(address, 0), access.wide));
        }
        if let Some(start) = access.run_start(address) {
            if let Some(first) = memory.range(start, SLAB_WORDS).filter(|_| memory.read_only) {
                self.prefetcher.expect_after(first, self.count);
                return Value::View(first);
            }
            if let Some(first) = memory.range(start, 0) {
                let count = (self.count << usize::from(access.wide)).min(memory.len - start as usize);
                // SAFETY: `count` words are inside the region, and fit a slab.
                return self.fill(|words| unsafe { first.copy_to_nonoverlapping(words.as_mut_ptr(), count) });
            }
        }
        if access.wide {
            return self.collect(true, |lane| memory.read(access.word(address, lane), true));
        }
        let addresses = self.spread(address);
        let (isa, count, offset) = (self.isa, self.chunks() * CHUNK, access.offset);
        let last = u32::try_from(memory.len - 1).unwrap_or(u32::MAX);
        let loaded = self.fill(|words| {
            let Some(addresses) = addresses.words() else {
                return;
            };
            isa.vectorize(
                #[inline(always)]
                || {
                    for (word, at) in words[..count].iter_mut().zip(&addresses[..count]) {
                        // SAFETY: the position is clamped to the region.
                        *word = unsafe { memory.first.add(at.wrapping_add(offset).min(last) as usize).read() };
                    }
                },
            );
        });
        self.recycle(addresses);
        loaded
    }

    pub fn store(&mut self, memory: Words, access: &Access, address: &Value, value: &Value, mask: &Mask) {
        if access.wide {
            return mask
                .iter(self.count)
                .for_each(|lane| memory.write(access.word(address, lane), true, value.lane(lane, true)));
        }
        let values = self.spread(value);
        let run = memory.writable_run(access, address, self.count);
        match (run, values.words()) {
            (Some(first), Some(words)) if mask.count == self.count => {
                self.prefetcher.expect_after(first, self.count);
                // SAFETY: the words are inside and the launch may write them, so they are no slab and no view.
                unsafe { first.copy_from_nonoverlapping(words.as_ptr(), self.count) }
            }
            (_, words) => {
                let addresses = self.spread(address);
                if let Some((words, at)) = words.zip(addresses.words()) {
                    mask.iter(self.count)
                        .for_each(|lane| memory.write(at[lane].wrapping_add(access.offset), false, words[lane].into()));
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

    /// Replaces each lane's word by `update(lane, word)`, and gives the old words.
    pub fn update(
        &mut self,
        memory: Words,
        access: &Access,
        address: &Value,
        mask: &Mask,
        update: impl Fn(usize, u32) -> u32,
    ) -> Value {
        let count = self.count;
        self.fill(|old| {
            for lane in mask.iter(count) {
                let Some(word) = memory.range(access.word(address, lane), 1).filter(|_| !memory.read_only) else {
                    continue;
                };
                // SAFETY: the word is inside and aligned, and the launch may write it.
                let word = unsafe { AtomicU32::from_ptr(word) };
                let (Ok(before) | Err(before)) =
                    word.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |old| Some(update(lane, old)));
                old[lane] = before;
            }
        })
    }
}

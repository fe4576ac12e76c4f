//! Runs an atomic instruction for a batch. The active lanes take effect in order.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use naga::AtomicFunction::{Add, And, Exchange, ExclusiveOr, InclusiveOr, Max, Min, Subtract};

use super::mask::Mask;
use super::memory::{Sharing, Words};
use super::value::{LaneExecutor, SLAB_WORDS, Value};
use crate::backend::cpu::interp::program::Access;
use crate::backend::cpu::interp::program::Atomic::{self, Wgsl};

type Row = [u32; SLAB_WORDS];

/// The memory, addresses and first operands of one atomic instruction.
#[derive(Clone, Copy)]
struct Update<'a> {
    cells: &'a [AtomicU32],
    /// Whether no other thread reaches the memory, so that a plain load and store can replace a locked instruction.
    is_own: bool,
    addresses: &'a Row,
    offset: u32,
    operands: &'a Row,
    mask: &'a Mask,
}

impl Update<'_> {
    /// Calls `change` with each active lane's word, operand and lane number, and stores the results in `old`.
    #[inline(never)]
    fn each(self, old: &mut Row, change: impl Fn(&AtomicU32, u32, usize) -> u32) {
        let Self { cells, addresses, offset, operands, mask, .. } = self;
        mask.for_each(
            #[inline(always)]
            |lane| {
                let cell = cells.get(addresses[lane].wrapping_add(offset) as usize);
                old[lane] = cell.map_or(0, |cell| change(cell, operands[lane], lane));
            },
        );
    }

    /// Replaces each active lane's word by `new(word, operand, lane)`.
    fn replace(self, old: &mut Row, new: impl Fn(u32, u32, usize) -> u32) {
        if self.is_own {
            return self.each(old, |cell, operand, lane| {
                let was = cell.load(Relaxed);
                cell.store(new(was, operand, lane), Relaxed);
                was
            });
        }
        self.each(old, |cell, operand, lane| {
            let (Ok(was) | Err(was)) = cell.fetch_update(Relaxed, Relaxed, |was| Some(new(was, operand, lane)));
            was
        });
    }

    /// Adds every lane's operand to the same word, such as the length of a queue, with one atomic addition. Each lane's
    /// old value follows from a prefix sum.
    fn add_at_once(self, old: &mut Row) {
        let mut sum = 0_u32;
        self.mask.for_each(|lane| (old[lane], sum) = (sum, sum.wrapping_add(self.operands[lane])));
        let cell = self.cells.get(self.addresses[0].wrapping_add(self.offset) as usize);
        let first = cell.map_or(0, |cell| cell.fetch_add(sum, Relaxed));
        self.mask.for_each(|lane| old[lane] = old[lane].wrapping_add(first));
    }
}

impl LaneExecutor {
    /// Runs the atomic, and returns the words' old values. `arguments` are the address and the two operands.
    pub fn update(
        &mut self,
        function: Atomic,
        memory: Words,
        access: &Access,
        arguments: [&Value; 3],
        mask: &Mask,
    ) -> Value {
        let arrays = [0, 1].map(|k| self.materialize(arguments[k]));
        let second = |lane| arguments[2].lane(lane, false) as u32;
        let old = self.fill(|old| {
            let Some((addresses, operands)) = arrays[0].words().zip(arrays[1].words()) else { return };
            let (cells, is_own) = (memory.writable_cells(), memory.sharing == Sharing::Own);
            let update = Update { cells, is_own, addresses, offset: access.offset, operands, mask };
            match function {
                Wgsl(Add) if matches!(arguments[0], Value::Uniform(_)) => update.add_at_once(old),
                Wgsl(Add) if !is_own => update.each(old, |cell, x, _| cell.fetch_add(x, Relaxed)),
                Wgsl(Add) => update.replace(old, |word, x, _| word.wrapping_add(x)),
                Wgsl(Subtract) => update.replace(old, |word, x, _| word.wrapping_sub(x)),
                Wgsl(And) => update.replace(old, |word, x, _| word & x),
                Wgsl(InclusiveOr) => update.replace(old, |word, x, _| word | x),
                Wgsl(ExclusiveOr) => update.replace(old, |word, x, _| word ^ x),
                Wgsl(Min) => update.replace(old, |word, x, _| word.min(x)),
                Wgsl(Max) => update.replace(old, |word, x, _| word.max(x)),
                Atomic::SignedMin => update.replace(old, |word, x, _| (word as i32).min(x as i32) as u32),
                Atomic::SignedMax => update.replace(old, |word, x, _| (word as i32).max(x as i32) as u32),
                Wgsl(Exchange { compare: None }) => update.replace(old, |_, x, _| x),
                Wgsl(Exchange { .. }) => update.replace(old, |was, x, at| if was == second(at) { x } else { was }),
                Atomic::Blend => update.replace(old, |word, x, at| word & !second(at) | x),
            }
        });
        arrays.into_iter().for_each(|value| self.recycle(value));
        old
    }
}

//! Atomics for a batch of lanes, which take effect in the lanes' order.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::mask::Mask;
use super::memory::{Sharing, Words};
use super::value::{Lanes, SLAB_WORDS, Value};
use crate::backend::cpu::interp::program::{Access, Atomic};

type Row = [u32; SLAB_WORDS];

/// One atomic instruction's words and first operands.
#[derive(Clone, Copy)]
struct Update<'a> {
    cells: &'a [AtomicU32],
    is_own: bool,
    addresses: &'a Row,
    offset: u32,
    operands: &'a Row,
    mask: &'a Mask,
}

impl Update<'_> {
    /// Notes in `old` what `change` makes of each lane's word, operand and number.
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

    /// To one counter, as a queue has. A single addition reserves room for the whole batch.
    fn add_at_once(self, old: &mut Row) {
        let mut sum = 0_u32;
        self.mask.for_each(|lane| (old[lane], sum) = (sum, sum.wrapping_add(self.operands[lane])));
        let cell = self.cells.get(self.addresses[0].wrapping_add(self.offset) as usize);
        let first = cell.map_or(0, |cell| cell.fetch_add(sum, Relaxed));
        self.mask.for_each(|lane| old[lane] = old[lane].wrapping_add(first));
    }
}

impl Lanes {
    /// Gives the old words. `arguments` are the address and the two operands.
    pub fn update(
        &mut self,
        function: Atomic,
        memory: Words,
        access: &Access,
        arguments: [&Value; 3],
        mask: &Mask,
    ) -> Value {
        let spread = [0, 1].map(|k| self.spread(arguments[k]));
        let second = |lane| arguments[2].lane(lane, false) as u32;
        let old = self.fill(|old| {
            let Some((addresses, operands)) = spread[0].words().zip(spread[1].words()) else { return };
            let (cells, is_own) = (memory.writable_cells(), memory.sharing == Sharing::Own);
            let update = Update { cells, is_own, addresses, offset: access.offset, operands, mask };
            match function {
                Atomic::Add if matches!(arguments[0], Value::Uniform(_)) => update.add_at_once(old),
                Atomic::Add if !is_own => update.each(old, |cell, x, _| cell.fetch_add(x, Relaxed)),
                Atomic::Add => update.replace(old, |word, x, _| word.wrapping_add(x)),
                Atomic::Subtract => update.replace(old, |word, x, _| word.wrapping_sub(x)),
                Atomic::And => update.replace(old, |word, x, _| word & x),
                Atomic::Or => update.replace(old, |word, x, _| word | x),
                Atomic::Xor => update.replace(old, |word, x, _| word ^ x),
                Atomic::Min => update.replace(old, |word, x, _| word.min(x)),
                Atomic::Max => update.replace(old, |word, x, _| word.max(x)),
                Atomic::SignedMin => update.replace(old, |word, x, _| (word as i32).min(x as i32) as u32),
                Atomic::SignedMax => update.replace(old, |word, x, _| (word as i32).max(x as i32) as u32),
                Atomic::Exchange => update.replace(old, |_, x, _| x),
                Atomic::CompareExchange => update.replace(old, |word, x, at| if word == second(at) { x } else { word }),
                Atomic::Blend => update.replace(old, |word, x, at| word & !second(at) | x),
            }
        });
        spread.into_iter().for_each(|value| self.recycle(value));
        old
    }
}

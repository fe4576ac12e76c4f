//! Atomics for a batch of lanes, which take effect in the lanes' order.

use std::sync::atomic::Ordering::Relaxed;

use super::mask::Mask;
use super::memory::{Sharing, Words};
use super::value::{Lanes, Value};
use crate::backend::cpu::interp::program::{Access, Atomic};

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
        let (count, [addresses, operands]) = (self.count, [0, 1].map(|k| self.spread(arguments[k])));
        let second = |lane| arguments[2].lane(lane, false) as u32;
        let old = self.fill(|old| {
            let Some((at, operands)) = addresses.words().zip(operands.words()) else { return };
            let word = |lane: usize| memory.writable(at[lane].wrapping_add(access.offset));
            macro_rules! each_lane {
                (|$word:ident, $operand:ident, $lane:pat_param| $new:expr) => {
                    mask.for_each(count, |lane| {
                        let (Some(word), $operand, $lane) = (word(lane), operands[lane], lane) else { return };
                        let new = |$word: u32| $new;
                        if memory.sharing == Sharing::Own {
                            old[lane] = word.load(Relaxed);
                            word.store(new(old[lane]), Relaxed);
                        } else {
                            let (Ok(was) | Err(was)) = word.fetch_update(Relaxed, Relaxed, |was| Some(new(was)));
                            old[lane] = was;
                        }
                    })
                };
            }
            match function {
                // One counter, as a queue has: a single addition reserves room for the whole batch.
                Atomic::Add if matches!(arguments[0], Value::Uniform(_)) => {
                    let mut sum = 0_u32;
                    mask.for_each(count, |lane| (old[lane], sum) = (sum, sum.wrapping_add(operands[lane])));
                    let first = word(0).map_or(0, |word| word.fetch_add(sum, Relaxed));
                    old[..count].iter_mut().for_each(|old| *old = old.wrapping_add(first));
                }
                Atomic::Add if memory.sharing != Sharing::Own => mask.for_each(count, |lane| {
                    old[lane] = word(lane).map_or(0, |word| word.fetch_add(operands[lane], Relaxed));
                }),
                Atomic::Add => each_lane!(|word, x, _| word.wrapping_add(x)),
                Atomic::Subtract => each_lane!(|word, x, _| word.wrapping_sub(x)),
                Atomic::And => each_lane!(|word, x, _| word & x),
                Atomic::Or => each_lane!(|word, x, _| word | x),
                Atomic::Xor => each_lane!(|word, x, _| word ^ x),
                Atomic::Min => each_lane!(|word, x, _| word.min(x)),
                Atomic::Max => each_lane!(|word, x, _| word.max(x)),
                Atomic::SignedMin => each_lane!(|word, x, _| (word as i32).min(x as i32) as u32),
                Atomic::SignedMax => each_lane!(|word, x, _| (word as i32).max(x as i32) as u32),
                Atomic::Exchange => each_lane!(|_word, x, _| x),
                Atomic::CompareExchange => each_lane!(|word, x, lane| if word == second(lane) { x } else { word }),
                Atomic::Blend => each_lane!(|word, x, lane| word & !second(lane) | x),
            }
        });
        self.recycle(addresses);
        self.recycle(operands);
        old
    }
}

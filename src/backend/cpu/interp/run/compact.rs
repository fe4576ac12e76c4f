//! Loops whose lanes end at different times. Those that are left move together, so that the rest cost nothing.

use naga::Span;

use super::mask::Mask;
use super::value::{Lanes, Value};
use super::{Machine, Outcome, ScopeState};
use crate::backend::cpu::interp::lane_op::CHUNK;
use crate::backend::cpu::interp::program::{Carried, Instr};

/// Moving the lanes costs about as much as a short body does. A loop that has run this often will likely go on.
const PATIENCE: u32 = 4;
/// The share of lanes left at which it may pay.
const THIN_EIGHTHS: usize = 5;

impl Machine<'_> {
    /// Runs `body` until no lane is left on.
    pub(super) fn repeat(&mut self, body: &[Instr], carried: Option<&Carried>, span: Span) -> Outcome {
        let mut thin_iterations = 0;
        while self.mask.count > 0 {
            if let Some(checker) = &mut self.checker {
                checker.iteration(&self.mask, span)?;
            }
            if let Some(carried) = carried
                && self.lanes.count > CHUNK
                && 8 * self.mask.count <= THIN_EIGHTHS * self.lanes.count
            {
                thin_iterations += 1;
                if thin_iterations > PATIENCE {
                    return self.repeat_compacted(body, carried, span);
                }
            }
            self.run(body)?;
        }
        Ok(())
    }

    /// Runs the rest of a loop as a batch of only the lanes that are on.
    #[inline(never)]
    fn repeat_compacted(&mut self, body: &[Instr], carried: &Carried, span: Span) -> Outcome {
        let (whole, mut kept) = (self.lanes.count, Vec::with_capacity(self.mask.count));
        self.mask.for_each(|lane| kept.push(lane as u16));
        let mut originals = Vec::with_capacity(carried.registers.len());
        for &register in &carried.registers {
            let compacted = self.lanes.compact(&self.registers[register as usize], &kept);
            originals.push(std::mem::replace(&mut self.registers[register as usize], compacted));
        }
        let fresh = ScopeState { entered: kept.len(), exited: Mask::NONE };
        let scopes = carried.scopes.iter().map(|&id| std::mem::replace(&mut self.scopes[id as usize], fresh.clone()));
        let outer: Vec<ScopeState> = scopes.collect();
        let before = std::mem::replace(&mut self.mask, Mask::all(kept.len()));
        self.lanes.recycle(before.lanes);

        self.lanes.count = kept.len();
        self.repeat(body, Some(carried), span)?;
        self.lanes.count = whole;

        for (position, (&register, original)) in carried.registers.iter().zip(originals).enumerate() {
            let restored = match position < carried.variables {
                true => self.lanes.expand(&self.registers[register as usize], &kept, original),
                false => original,
            };
            self.set(register, restored);
        }
        for (&id, outer) in carried.scopes.iter().zip(outer) {
            let Mask { count, lanes } = std::mem::replace(&mut self.scopes[id as usize].exited, Mask::NONE);
            let exited = match count {
                0 => Mask::NONE,
                _ => Mask { count, lanes: self.lanes.expand(&lanes, &kept, Value::Uniform(0)) },
            };
            self.lanes.recycle(lanes);
            self.scopes[id as usize] = ScopeState { exited: self.lanes.join(outer.exited, exited), ..outer };
        }
        Ok(())
    }
}

impl Lanes {
    /// The `kept` lanes of a 32-bit value. A loop's counter is the same in all of them, and so is uniform again.
    fn compact(&mut self, value: &Value, kept: &[u16]) -> Value {
        if let Value::Uniform(_) = value {
            return value.clone();
        }
        let (all, first, mut differences) = (self.spread(value), value.lane(kept[0].into(), false), 0);
        let compacted = self.fill(|words| {
            let Some(all) = all.words() else { return };
            for (word, &lane) in words.iter_mut().zip(kept) {
                *word = all[usize::from(lane)];
                differences |= *word ^ first as u32;
            }
        });
        self.recycle(all);
        if differences != 0 {
            return compacted;
        }
        self.recycle(compacted);
        Value::Uniform(first)
    }

    /// `others`, with the lanes of `compacted` back in their places.
    fn expand(&mut self, compacted: &Value, kept: &[u16], others: Value) -> Value {
        let (count, new, old) = (self.count, self.spread(compacted), self.spread(&others));
        let expanded = self.fill(|words| {
            let Some((new, old)) = new.words().zip(old.words()) else { return };
            words[..count].copy_from_slice(&old[..count]);
            kept.iter().zip(new).for_each(|(&lane, &word)| words[usize::from(lane)] = word);
        });
        [new, old, others].into_iter().for_each(|value| self.recycle(value));
        expanded
    }
}

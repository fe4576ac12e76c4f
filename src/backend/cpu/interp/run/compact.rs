//! Runs loops. When few of a loop's lanes remain active, they are *compacted*: copied to the front of a smaller batch,
//! so that the lanes that have left cost nothing. When the loop ends, their variables are scattered back.

use naga::Span;

use super::mask::Mask;
use super::value::{LaneExecutor, Value};
use super::{Machine, Outcome, ScopeState};
use crate::backend::cpu::interp::lane_op::CHUNK;
use crate::backend::cpu::interp::program::{Instr, LoopCarried};

/// How many sparse iterations run before a loop is compacted. Compaction costs about as much as a short loop body, and
/// a loop that has gone on this long will probably go on. The value is an estimate.
const SPARSE_ITERATIONS: u32 = 4;
/// An iteration is sparse if at most this many eighths of the lanes are active. This is an estimate too.
const SPARSE_EIGHTHS: usize = 5;

impl Machine<'_> {
    /// Runs `body` until no lane is active.
    pub(super) fn run_loop(&mut self, body: &[Instr], carried: Option<&LoopCarried>, span: Span) -> Outcome {
        let mut sparse_iterations = 0;
        while self.mask.active > 0 {
            if let Some(checker) = &mut self.checker {
                checker.iteration(&self.mask, span)?;
            }
            if let Some(carried) = carried
                && self.lanes.count > CHUNK
                && 8 * self.mask.active <= SPARSE_EIGHTHS * self.lanes.count
            {
                sparse_iterations += 1;
                if sparse_iterations > SPARSE_ITERATIONS {
                    return self.run_loop_compacted(body, carried, span);
                }
            }
            self.run(body)?;
        }
        Ok(())
    }

    /// Runs the rest of a loop as a batch of only the active lanes.
    #[inline(never)]
    fn run_loop_compacted(&mut self, body: &[Instr], carried: &LoopCarried, span: Span) -> Outcome {
        let (whole, mut kept) = (self.lanes.count, Vec::with_capacity(self.mask.active));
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
        self.run_loop(body, Some(carried), span)?;
        self.lanes.count = whole;

        for (position, (&register, original)) in carried.registers.iter().zip(originals).enumerate() {
            let restored = match position < carried.variables {
                true => self.lanes.expand(&self.registers[register as usize], &kept, original),
                false => original,
            };
            self.set(register, restored);
        }
        for (&id, outer) in carried.scopes.iter().zip(outer) {
            let Mask { active, lanes } = std::mem::replace(&mut self.scopes[id as usize].exited, Mask::NONE);
            let exited = match active {
                0 => Mask::NONE,
                _ => Mask { active, lanes: self.lanes.expand(&lanes, &kept, Value::Uniform(0)) },
            };
            self.lanes.recycle(lanes);
            self.scopes[id as usize] = ScopeState { exited: self.lanes.join(outer.exited, exited), ..outer };
        }
        Ok(())
    }
}

impl LaneExecutor {
    /// Gathers the `kept` lanes of a 32-bit value. If they all agree, as a loop counter does, the result is uniform.
    fn compact(&mut self, value: &Value, kept: &[u16]) -> Value {
        if let Value::Uniform(_) = value {
            return value.clone();
        }
        let (all, first, mut differences) = (self.materialize(value), value.lane(kept[0].into(), false), 0);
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

    /// Scatters the lanes of `compacted` to the positions `kept`, and takes the remaining lanes from `others`.
    fn expand(&mut self, compacted: &Value, kept: &[u16], others: Value) -> Value {
        let (count, new, old) = (self.count, self.materialize(compacted), self.materialize(&others));
        let expanded = self.fill(|words| {
            let Some((new, old)) = new.words().zip(old.words()) else { return };
            words[..count].copy_from_slice(&old[..count]);
            kept.iter().zip(new).for_each(|(&lane, &word)| words[usize::from(lane)] = word);
        });
        [new, old, others].into_iter().for_each(|value| self.recycle(value));
        expanded
    }
}

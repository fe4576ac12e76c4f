//! Gives a loop its own copies of the variables that it assigns to, which lanes write back as they leave the loop.
//!
//! Without this, once some lanes have left, every assignment is a `select` over the batch that preserves their values.
//! Lanes that have left do not need the copies, so an assignment to a copy only replaces the register, and a loop
//! counter stays uniform.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::backend::cpu::interp::program::{Instr, LaneProgram, Masking, Reg, ScopeId, rewrite, walk};

/// The most write-backs (variables times exits) for one loop. With more, they would cost more than the selects that
/// they save. The value is an estimate.
const MAX_WRITE_BACKS: usize = 64;

pub(super) fn copy_variables(program: &mut LaneProgram) {
    let (mut uses, mut now) = (vec![(usize::MAX, 0); program.registers], 0);
    walk(&mut program.body, &mut |instr| {
        now += 1;
        instr.registers(|&mut register, written| {
            let (first, last_read) = &mut uses[register as usize];
            (*first, *last_read) = (now.min(*first), if written { *last_read } else { now });
        });
    });
    let mut pass = Pass { uses, now: 0, registers: &mut program.registers };
    pass.block(&mut program.body, 0);
}

struct Pass<'a> {
    /// For each register, the instructions at which it first appears and is last read, numbered before this pass.
    uses: Vec<(usize, usize)>,
    /// The number of the instruction that is being visited.
    now: usize,
    registers: &'a mut usize,
}

impl Pass<'_> {
    /// Rewrites the block's loops, the inner ones first. `outer_loop` is where the innermost loop around the block
    /// starts.
    fn block(&mut self, block: &mut Vec<Instr>, outer_loop: usize) {
        for mut instr in std::mem::take(block) {
            self.now += 1;
            let inner_loop = if matches!(instr, Instr::Loop { .. }) { self.now } else { outer_loop };
            instr.blocks().for_each(|inner| self.block(inner, inner_loop));
            if let Instr::Scope { id, body } = &mut instr
                && let [Instr::Loop { body, .. }] = &mut body[..]
            {
                block.extend(self.copy_for(*id, body, outer_loop));
            }
            block.push(instr);
        }
    }

    /// Rewrites the loop that has just been visited and is the whole of `scope`. Returns the instructions that
    /// initialise its copies.
    fn copy_for(&mut self, scope: ScopeId, body: &mut Vec<Instr>, outer_loop: usize) -> Vec<Instr> {
        let (mut variables, mut own_variables) = (FxHashMap::default(), FxHashSet::default());
        let (mut own_scopes, mut exits) = (FxHashSet::default(), 0);
        walk(body, &mut |instr| match *instr {
            Instr::Move { to, .. } => own_variables.extend([to]),
            Instr::Assign { to, masking, .. } => variables.extend([(to, masking)]),
            Instr::Insert { ref choices, masking, .. } => variables.extend(choices.iter().map(|&to| (to, masking))),
            Instr::Scope { id, .. } => own_scopes.extend([id]),
            Instr::Exit { scope } => exits += usize::from(!own_scopes.contains(&scope)),
            _ => {}
        });
        variables.retain(|variable, _| !own_variables.contains(variable));
        let is_needed_later = |&(&variable, _): &(&Reg, &Masking)| {
            let (first, last_read) = self.uses[variable as usize];
            last_read > self.now || first < outer_loop
        };
        let needed: Vec<_> = variables.iter().filter(is_needed_later).collect();
        if needed.len() * exits > MAX_WRITE_BACKS {
            return Vec::new();
        }
        let copies: FxHashMap<Reg, Reg> = variables.keys().copied().zip(*self.registers as Reg..).collect();
        *self.registers += copies.len();
        walk(body, &mut |instr| {
            let mut writes_copy = false;
            instr.registers(|register, written| {
                writes_copy |= written && copies.contains_key(register);
                *register = *copies.get(register).unwrap_or(register);
            });
            if let (true, Instr::Assign { masking, .. } | Instr::Insert { masking, .. }) = (writes_copy, instr) {
                masking.owner = Some(scope);
            }
        });
        // Before every exit from the loop, each copy that is needed later is written back to its variable.
        rewrite(body, &mut |instr, block| {
            if matches!(instr, Instr::Exit { scope } if !own_scopes.contains(&scope)) {
                block.extend(needed.iter().map(|&(&to, &masking)| Instr::Assign { to, from: copies[&to], masking }));
            }
            block.push(instr);
        });
        copies.into_iter().map(|(from, to)| Instr::Move { to, from }).collect()
    }
}

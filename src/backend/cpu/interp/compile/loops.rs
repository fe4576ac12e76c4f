//! Gives a loop its own copies of the variables that it assigns to, which lanes hand back as they leave.
//!
//! Lanes that have left need not keep their copies. So an assignment is no pass over the lanes, and a counter stays
//! uniform, however many have left.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::backend::cpu::interp::program::{Instr, Keep, Program, Reg, ScopeId, walk};

/// With more variables and ways out, handing them back costs more than keeping them did.
const MAX_HANDOVERS: usize = 64;

pub(super) fn copy_variables(program: &mut Program) {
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
    /// Where each register first appears and is last read, counting the instructions as they were.
    uses: Vec<(usize, usize)>,
    now: usize,
    registers: &'a mut usize,
}

impl Pass<'_> {
    /// `outer_loop` is where the innermost loop around the block starts. Inner loops come first.
    fn block(&mut self, block: &mut Vec<Instr>, outer_loop: usize) {
        for mut instr in std::mem::take(block) {
            self.now += 1;
            let inner_loop = if matches!(instr, Instr::Repeat { .. }) { self.now } else { outer_loop };
            instr.blocks().for_each(|inner| self.block(inner, inner_loop));
            if let Instr::Scope { id, body } = &mut instr
                && let [Instr::Repeat { body, .. }] = &mut body[..]
            {
                block.extend(self.copy_for(*id, body, outer_loop));
            }
            block.push(instr);
        }
    }

    /// Rewrites the loop that is all of `scope` and has just ended, and gives the instructions that make its copies.
    fn copy_for(&mut self, scope: ScopeId, body: &mut Vec<Instr>, outer_loop: usize) -> Vec<Instr> {
        let (mut variables, mut own_variables) = (FxHashMap::default(), FxHashSet::default());
        let (mut own_scopes, mut exits) = (FxHashSet::default(), 0);
        walk(body, &mut |instr| match *instr {
            Instr::Move { to, .. } => own_variables.extend([to]),
            Instr::Assign { to, keep, .. } => variables.extend([(to, keep)]),
            Instr::Place { ref choices, keep, .. } => variables.extend(choices.iter().map(|&to| (to, keep))),
            Instr::Scope { id, .. } => own_scopes.extend([id]),
            Instr::Exit { scope } => exits += usize::from(!own_scopes.contains(&scope)),
            _ => {}
        });
        variables.retain(|variable, _| !own_variables.contains(variable));
        let is_needed_later = |&(&variable, _): &(&Reg, &Keep)| {
            let (first, last_read) = self.uses[variable as usize];
            last_read > self.now || first < outer_loop
        };
        let needed: Vec<_> = variables.iter().filter(is_needed_later).collect();
        if needed.len() * exits > MAX_HANDOVERS {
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
            if let (true, Instr::Assign { keep, .. } | Instr::Place { keep, .. }) = (writes_copy, instr) {
                keep.owner = Some(scope);
            }
        });
        let handovers: Vec<_> = needed.into_iter().map(|(&to, &keep)| (to, copies[&to], keep)).collect();
        hand_back(body, &own_scopes, &handovers);
        copies.into_iter().map(|(from, to)| Instr::Move { to, from }).collect()
    }
}

/// Assigns each variable its copy, before every exit from the loop.
fn hand_back(block: &mut Vec<Instr>, own_scopes: &FxHashSet<ScopeId>, handovers: &[(Reg, Reg, Keep)]) {
    for mut instr in std::mem::take(block) {
        instr.blocks().for_each(|inner| hand_back(inner, own_scopes, handovers));
        if matches!(instr, Instr::Exit { scope } if !own_scopes.contains(&scope)) {
            block.extend(handovers.iter().map(|&(to, from, keep)| Instr::Assign { to, from, keep }));
        }
        block.push(instr);
    }
}

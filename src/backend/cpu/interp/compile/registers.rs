//! Passes over a finished program: dropping what nothing needs, and reusing registers so that lanes stay in the cache.

use crate::backend::cpu::interp::program::{Instr, Keep, Program, Reg};

/// Visits a block's instructions, and those of the blocks in it.
pub(super) fn walk(block: &mut [Instr], visit: &mut impl FnMut(&mut Instr)) {
    for instr in block {
        visit(instr);
        instr.blocks().for_each(|inner| walk(inner, visit));
    }
}

/// In checked mode loads stay, as each may be a fault.
pub(super) fn remove_dead_code(program: &mut Program, checked: bool) {
    let mut live = vec![false; program.registers];
    // A loop's variable may be read above the instruction that writes it, so repeat until nothing is added.
    while mark(&mut program.body, &mut live, checked) {}
    mark(&mut program.setup, &mut live, false);
    sweep(&mut program.body, &live, checked);
    sweep(&mut program.setup, &live, false);
    let mut used = vec![false; program.scopes];
    unwrap_unused_scopes(&mut program.body, &mut used);
    program.constants.retain(|&(register, _)| live[register as usize]);
    program.builtins.retain(|&(register, _)| live[register as usize]);
}

fn is_needed(instr: &mut Instr, live: &[bool], checked: bool) -> bool {
    let mut needed = !instr.is_pure() || checked && matches!(instr, Instr::Load { .. });
    instr.registers(|register, written| needed |= written && live[*register as usize]);
    needed
}

fn mark(block: &mut [Instr], live: &mut [bool], checked: bool) -> bool {
    let mut added = false;
    for instr in block.iter_mut().rev() {
        for inner in instr.blocks() {
            added |= mark(inner, live, checked);
        }
        if is_needed(instr, live, checked) {
            instr.registers(|register, written| {
                added |= !written && !std::mem::replace(&mut live[*register as usize], true)
            });
        }
    }
    added
}

fn sweep(block: &mut Vec<Instr>, live: &[bool], checked: bool) {
    block.retain_mut(|instr| {
        instr.blocks().for_each(|inner| sweep(inner, live, checked));
        is_needed(instr, live, checked)
    });
}

/// A scope is unused once nothing in it exits it, or assigns to a variable that it owns.
fn unwrap_unused_scopes(block: &mut Vec<Instr>, used: &mut [bool]) {
    for mut instr in std::mem::take(block) {
        instr.blocks().for_each(|inner| unwrap_unused_scopes(inner, used));
        if let Instr::Exit { scope }
        | Instr::Assign { keep: Keep { owner: Some(scope), .. }, .. }
        | Instr::Place { keep: Keep { owner: Some(scope), .. }, .. } = instr
        {
            used[scope as usize] = true;
        }
        match instr {
            Instr::Scope { id, body } if !used[id as usize] => block.extend(body),
            other => block.push(other),
        }
    }
}

/// How many instructions of the body read each register.
pub(super) fn reads(program: &mut Program) -> Vec<u32> {
    let mut reads = vec![0; program.registers];
    walk(&mut program.body, &mut |instr| {
        instr.registers(|register, written| reads[*register as usize] += u32::from(!written));
    });
    reads
}

/// Joins each op to the store just after it, where nothing else reads its result.
pub(super) fn join_stores(program: &mut Program) {
    fn join(block: &mut Vec<Instr>, reads: &[u32]) {
        for mut instr in std::mem::take(block) {
            instr.blocks().for_each(|inner| join(inner, reads));
            if let (Some(&Instr::Apply { op, to, arguments }), Instr::Store { from, access }) = (block.last(), &instr)
                && (to, reads[to as usize], access.wide) == (*from, 1, false)
            {
                instr = Instr::ApplyAndStore { op, arguments, access: access.clone() };
                block.pop();
            }
            block.push(instr);
        }
    }
    let reads = reads(program);
    join(&mut program.body, &reads);
}

/// Linear scan. Constants, built-ins and the setup's results keep their registers.
pub(super) fn allocate(program: &mut Program) {
    let mut lifetimes = Lifetimes { spans: vec![None; program.registers], now: 0, loops: Vec::new() };
    lifetimes.measure(&mut program.body);
    let mut allocator = Allocator {
        physical: vec![None; program.registers],
        ending: vec![Vec::new(); lifetimes.now + 1],
        spans: lifetimes.spans,
        free: Vec::new(),
        count: 0,
        now: 0,
    };
    let fixed = program
        .constants
        .iter_mut()
        .map(|(register, _)| register)
        .chain(program.builtins.iter_mut().map(|(register, _)| register));
    fixed.for_each(|register| allocator.rename(register, true));
    program.setup.iter_mut().for_each(|instr| instr.registers(|register, _| allocator.rename(register, true)));
    allocator.rename_block(&mut program.body);
    program.registers = allocator.count as usize;
}

struct Lifetimes {
    /// For each register, the first and the last instruction that needs it, counted in program order.
    spans: Vec<Option<(usize, usize)>>,
    now: usize,
    /// The loops around the instruction, outermost first: where each starts, and what it uses from before that.
    loops: Vec<(usize, Vec<Reg>)>,
}

impl Lifetimes {
    fn measure(&mut self, block: &mut [Instr]) {
        for instr in block {
            self.now += 1;
            instr.registers(|&mut register, _| {
                let span = self.spans[register as usize].get_or_insert((self.now, self.now));
                span.1 = self.now;
                if let Some((_, carried)) = self.loops.iter_mut().find(|(start, _)| span.0 < *start) {
                    carried.push(register);
                }
            });
            let is_loop = matches!(instr, Instr::Repeat { .. });
            if is_loop {
                self.loops.push((self.now, Vec::new()));
            }
            instr.blocks().for_each(|inner| self.measure(inner));
            if is_loop && let Some((_, carried)) = self.loops.pop() {
                for register in carried {
                    self.spans[register as usize] = self.spans[register as usize].map(|(first, _)| (first, self.now));
                }
            }
        }
    }
}

struct Allocator {
    spans: Vec<Option<(usize, usize)>>,
    physical: Vec<Option<Reg>>,
    /// For each instruction, the registers that are free after it.
    ending: Vec<Vec<Reg>>,
    free: Vec<Reg>,
    count: Reg,
    now: usize,
}

impl Allocator {
    fn rename(&mut self, register: &mut Reg, for_good: bool) {
        let old = *register as usize;
        *register = *self.physical[old].get_or_insert_with(|| {
            let new = self.free.pop().unwrap_or_else(|| {
                self.count += 1;
                self.count - 1
            });
            if let Some((_, last)) = self.spans[old].filter(|_| !for_good) {
                self.ending[last].push(new);
            }
            new
        });
    }

    fn rename_block(&mut self, block: &mut [Instr]) {
        for instr in block {
            self.now += 1;
            instr.registers(|register, _| self.rename(register, false));
            self.free.append(&mut self.ending[self.now]);
            instr.blocks().for_each(|inner| self.rename_block(inner));
        }
    }
}

//! Register allocation. The compiler gives each value a new register, and this pass reuses those that are dead, so that
//! the live ones fit the cache.

use crate::backend::cpu::interp::program::{Instr, LaneProgram, Reg};

/// Renumbers the registers by linear scan. Those of constants, built-ins and the setup's results are never reused.
pub(super) fn allocate(program: &mut LaneProgram) {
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
    /// The loops around the instruction, outermost first. Each has its start and the registers that it uses from before
    /// that, which must live until the loop ends.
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
            let is_loop = matches!(instr, Instr::Loop { .. });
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
    fn rename(&mut self, register: &mut Reg, is_permanent: bool) {
        let old = *register as usize;
        *register = *self.physical[old].get_or_insert_with(|| {
            let new = self.free.pop().unwrap_or_else(|| {
                self.count += 1;
                self.count - 1
            });
            if let Some((_, last)) = self.spans[old].filter(|_| !is_permanent) {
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

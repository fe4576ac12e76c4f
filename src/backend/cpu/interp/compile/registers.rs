//! Register allocation. The compiler gives each value a new register, and this pass reuses those that are dead, so that
//! the live ones fit the cache.

use crate::backend::cpu::interp::program::{Instr, LaneProgram, Reg, walk};

/// Renumbers the registers by linear scan. Those of constants, built-ins and the setup's results are never reused.
pub(super) fn allocate(program: &mut LaneProgram) {
    let mut lifetimes = Lifetimes { spans: vec![(usize::MAX, 0); program.registers], now: 0, loops: Vec::new() };
    lifetimes.measure(&mut program.body);
    let (mut physical, mut count) = (vec![None; program.registers], 0);
    let mut fresh = || {
        count += 1;
        count - 1
    };

    let mut reserve = |register: &mut Reg| *register = *physical[*register as usize].get_or_insert_with(&mut fresh);
    program.constants.iter_mut().for_each(|(register, _)| reserve(register));
    program.builtins.iter_mut().for_each(|(register, _)| reserve(register));
    program.setup.iter_mut().for_each(|instr| instr.registers(|register, _| reserve(register)));

    // `ending` has, for each instruction, the registers that are free after it.
    let (mut free, mut ending, mut now) = (Vec::new(), vec![Vec::new(); lifetimes.now + 1], 0);
    walk(&mut program.body, &mut |instr| {
        now += 1;
        instr.registers(|register, _| {
            let (_, last) = lifetimes.spans[*register as usize];
            *register = *physical[*register as usize].get_or_insert_with(|| {
                let new = free.pop().unwrap_or_else(&mut fresh);
                ending[last].push(new);
                new
            });
        });
        free.append(&mut ending[now]);
    });
    program.registers = count as usize;
}

struct Lifetimes {
    /// For each register, the first and the last instruction that needs it, counted in program order.
    spans: Vec<(usize, usize)>,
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
                let span = &mut self.spans[register as usize];
                *span = (span.0.min(self.now), self.now);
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
                carried.into_iter().for_each(|register| self.spans[register as usize].1 = self.now);
            }
        }
    }
}

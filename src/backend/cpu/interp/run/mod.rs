//! The machine that runs a [`Program`] for one batch of lanes after another, all lanes in step.

mod atomic;
mod check;
mod compact;
mod findings;
mod gather;
mod mask;
mod memory;
mod prefetch;
mod scratch;
mod subgroup;
mod value;
mod visit;

pub(crate) use check::{Checker, Written};
pub(crate) use memory::{Sharing, Words};

use super::operators;
use super::program::{Atomic, Builtin, Instr, Keep, Program, Reg};
use crate::Error;
use crate::backend::cpu::isa::Isa;
use check::Touch;
use mask::Mask;
use scratch::Scratch;
use value::{Lanes, Value};

/// Only checked mode fails, once a machine has its memory. The box keeps every instruction's result in a register.
type Outcome = Result<(), Box<Error>>;

#[derive(Clone)]
struct ScopeState {
    entered: usize,
    exited: Mask,
}

pub(super) struct Machine<'a> {
    program: &'a Program,
    grid: [u32; 3],
    memory: Scratch,
    lanes: Lanes,
    registers: Vec<Value>,
    scopes: Vec<ScopeState>,
    mask: Mask,
    checker: Option<Checker<'a>>,
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        self.memory.add_up_tallies();
        self.registers.drain(..).for_each(|value| self.lanes.recycle(value));
    }
}

impl<'a> Machine<'a> {
    /// `buffers` are the uniform and the storage buffers.
    pub fn new(
        program: &'a Program,
        isa: Isa,
        buffers: &[Words],
        grid: [u32; 3],
        checker: Option<Checker<'a>>,
    ) -> Result<Self, Box<Error>> {
        // The setup is for the longest batch. What it leaves holds for the first lanes of that too.
        let lanes = program.groups_in_batch().min(grid[0] as usize) * program.group_lanes();
        let mut machine = Self {
            program,
            grid,
            memory: Scratch::new(program, buffers, grid)?,
            lanes: Lanes::new(isa, lanes),
            registers: vec![Value::Uniform(0); program.registers],
            scopes: vec![ScopeState { entered: 0, exited: Mask::NONE }; program.scopes],
            mask: Mask::all(lanes),
            checker: None,
        };
        for &(register, bits) in &program.constants {
            machine.set(register, Value::Uniform(bits));
        }
        machine.provide_builtins([0; 3], false);
        machine.run(&program.setup)?;
        machine.checker = checker;
        Ok(machine)
    }

    /// Runs `count` workgroups along x, from `group`.
    pub fn run_groups(&mut self, group: [u32; 3], count: usize) -> Outcome {
        self.lanes.count = count * self.program.group_lanes();
        self.mask = Mask::all(self.lanes.count);
        self.memory.clear_workgroup();
        self.lanes.prefetcher.start_batch();
        self.provide_builtins(group, true);
        if let Some(checker) = &mut self.checker {
            checker.start_batch(group, self.lanes.count);
        }
        self.run(&self.program.body)
    }

    /// In checked mode, fails with what the batches have found.
    pub fn finish(&self) -> crate::Result<()> {
        self.checker.as_ref().map_or(Ok(()), Checker::finish)
    }

    fn provide_builtins(&mut self, group: [u32; 3], those_that_change: bool) {
        for &(register, builtin) in
            self.program.builtins.iter().filter(|(_, builtin)| builtin.changes_with_group() == those_that_change)
        {
            let value = match builtin {
                Builtin::Lane => Value::affine(0, 1),
                Builtin::FirstGroup(axis) => Value::affine(group[axis], 0),
                Builtin::GroupCount(axis) => Value::affine(self.grid[axis], 0),
                Builtin::RegionWords(region) => {
                    Value::affine(u32::try_from(self.memory.regions[region].len()).unwrap_or(u32::MAX), 0)
                }
            };
            self.set(register, value);
        }
    }

    #[inline(always)]
    fn set(&mut self, register: Reg, value: Value) {
        let old = std::mem::replace(&mut self.registers[register as usize], value);
        self.lanes.recycle(old);
    }

    /// Runs a block until it ends or no lane is left on.
    fn run(&mut self, block: &[Instr]) -> Outcome {
        for instr in block {
            let registers = &self.registers;
            let get = |register: Reg| &registers[register as usize];
            match *instr {
                Instr::Apply { op, to, arguments: [a, b, c] } => {
                    let value = self.lanes.apply_inline(op, [get(a), get(b), get(c)]);
                    self.set(to, value);
                }
                Instr::ApplyAndStore { op, arguments: [a, b, c], ref access } => {
                    self.lanes.apply_and_store(
                        op,
                        [get(a), get(b), get(c)],
                        self.memory.regions[access.region],
                        access,
                        get(access.address),
                        &self.mask,
                    );
                }
                Instr::Move { to, from } => self.set(to, get(from).clone()),
                Instr::Assign { to, from, keep } => self.assign(to, from, keep),
                Instr::Load { to, ref access } => {
                    if let Some(checker) = &mut self.checker {
                        checker.access(access, get(access.address), &self.mask, Touch::Read)?;
                    }
                    let value =
                        self.lanes.load(self.memory.regions[access.region], access, get(access.address), &self.mask);
                    self.set(to, value);
                }
                Instr::Store { from, ref access } => {
                    if let Some(checker) = &mut self.checker {
                        checker.access(access, get(access.address), &self.mask, Touch::Write)?;
                    }
                    self.lanes.store(
                        self.memory.regions[access.region],
                        access,
                        get(access.address),
                        get(from),
                        &self.mask,
                    );
                }
                Instr::If { condition, ref accept, ref reject } => match *get(condition) {
                    Value::Uniform(0) => self.run(reject)?,
                    Value::Uniform(_) => self.run(accept)?,
                    _ => self.diverge(condition, accept, reject)?,
                },
                Instr::Scope { id, ref body } => {
                    self.scopes[id as usize].entered = self.mask.count;
                    self.run(body)?;
                    let exited = std::mem::replace(&mut self.scopes[id as usize].exited, Mask::NONE);
                    self.mask = self.lanes.join(std::mem::replace(&mut self.mask, Mask::NONE), exited);
                }
                Instr::Exit { scope } => {
                    let exited = &mut self.scopes[scope as usize].exited;
                    *exited = self
                        .lanes
                        .join(std::mem::replace(exited, Mask::NONE), std::mem::replace(&mut self.mask, Mask::NONE));
                }
                Instr::Repeat { ref body, ref carried, span } => self.repeat(body, carried.as_deref(), span)?,
                _ => self.run_rare(instr)?,
            }
            if self.mask.count == 0 {
                break;
            }
        }
        Ok(())
    }

    /// The instructions that would only make the main loop larger.
    #[inline(never)]
    fn run_rare(&mut self, instr: &Instr) -> Outcome {
        let registers = &self.registers;
        let get = |register: Reg| &registers[register as usize];
        match (instr, &mut self.checker) {
            (&Instr::Native { function, to, argument }, _) => {
                let value = self.lanes.call(function, get(argument));
                self.set(to, value);
            }
            (&Instr::Pick { to, index, ref choices, wide }, _) => {
                let choice = |lane| {
                    choices.get(get(index).lane(lane, false) as usize).map_or(&Value::Uniform(0), |&choice| get(choice))
                };
                let value = match get(index) {
                    Value::Uniform(_) => choice(0).clone(),
                    _ => self.lanes.collect(wide, |lane| choice(lane).lane(lane, wide)),
                };
                self.set(to, value);
            }
            (&Instr::Place { from, index, ref choices, keep }, _) => self.place(from, index, choices, keep),
            (&Instr::Atomic { to, operands: [operand, second], function, ref access }, checker) => {
                if let Some(checker) = checker {
                    let touch = match function {
                        Atomic::And => Touch::Clear(get(operand)),
                        Atomic::CompareExchange => Touch::Attempt,
                        _ => Touch::Update,
                    };
                    checker.access(access, get(access.address), &self.mask, touch)?;
                }
                let arguments = [access.address, operand, second].map(get);
                let old =
                    self.lanes.update(function, self.memory.regions[access.region], access, arguments, &self.mask);
                self.set(to, old);
            }
            (&Instr::Combine { op, extent, to, from, nothing, wide }, _) => {
                let value = self.lanes.combine(op, extent, [get(from), get(nothing)], &self.mask, wide);
                self.set(to, value);
            }
            (&Instr::Shuffle { to, from, lane, wide }, _) => {
                let value = self.lanes.shuffle(get(from), get(lane), &self.mask, wide);
                self.set(to, value);
            }
            (&Instr::Touch { ref access, writes }, Some(checker)) => {
                let touch = if writes { Touch::Write } else { Touch::Read };
                checker.access_units(access, get(access.address), &self.mask, touch)?
            }
            (&Instr::Barrier { barrier, span }, Some(checker)) => checker.barrier(barrier, &self.mask, span)?,
            (&Instr::Bound { index, len, span }, Some(checker)) => {
                checker.bound(get(index), get(len), &self.mask, span)?
            }
            (&Instr::ShuffleSource { lane, may_leave, span }, Some(checker)) => {
                checker.shuffle(get(lane), may_leave, &self.mask, span)?
            }
            _ => {}
        }
        Ok(())
    }

    fn diverge(&mut self, condition: Reg, accept: &[Instr], reject: &[Instr]) -> Outcome {
        let taken = self.lanes.restrict(&self.mask, &self.registers[condition as usize]);
        if taken.count == 0 || taken.count == self.mask.count {
            let side = if taken.count == 0 { reject } else { accept };
            self.lanes.recycle(taken.lanes);
            return self.run(side);
        }
        let passed = self.lanes.without(&self.mask, &taken);
        let whole = std::mem::replace(&mut self.mask, taken);
        self.lanes.recycle(whole.lanes);
        self.run(accept)?;
        let after_accept = std::mem::replace(&mut self.mask, passed);
        self.run(reject)?;
        self.mask = self.lanes.join(after_accept, std::mem::replace(&mut self.mask, Mask::NONE));
        Ok(())
    }

    #[inline]
    fn assign(&mut self, to: Reg, from: Reg, keep: Keep) {
        let in_owner = |owner| {
            let scope: &ScopeState = &self.scopes[owner as usize];
            scope.entered - scope.exited.count
        };
        let (old, new) = (&self.registers[to as usize], &self.registers[from as usize]);
        let value = if self.mask.count == keep.owner.map_or(self.lanes.count, in_owner) {
            new.clone()
        } else {
            self.lanes.apply(operators::select(keep.wide), [old, new, &self.mask.lanes])
        };
        self.set(to, value);
    }

    fn place(&mut self, from: Reg, index: Reg, choices: &[Reg], keep: Keep) {
        if let Value::Uniform(index) = self.registers[index as usize] {
            return choices.get(index as usize).into_iter().for_each(|&to| self.assign(to, from, keep));
        }
        let whole = self.mask.clone();
        for (position, &to) in choices.iter().enumerate() {
            let position = Value::Uniform(position as u64);
            let chosen = self.lanes.apply(operators::EQUAL, [&self.registers[index as usize], &position, &position]);
            let part = self.lanes.restrict(&whole, &chosen);
            self.lanes.recycle(chosen);
            let last = std::mem::replace(&mut self.mask, part);
            self.lanes.recycle(last.lanes);
            self.assign(to, from, keep);
        }
        let last = std::mem::replace(&mut self.mask, whole);
        self.lanes.recycle(last.lanes);
    }
}

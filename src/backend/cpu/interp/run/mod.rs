//! The machine that runs a [`LaneProgram`] on one thread, for one batch after another, with all lanes in lockstep.
//!
//! This file has the dispatch loop and control flow. The work on lanes is done by methods of [`LaneExecutor`].

mod atomic;
mod check;
mod compact;
mod cooperative;
mod findings;
mod gather;
mod mask;
mod memory;
mod prefetch;
mod races;
mod scratch;
mod subgroup;
mod value;

use naga::AtomicFunction;

pub(crate) use check::{Checker, Written};
pub(crate) use memory::{Sharing, Words};

use super::operators;
use super::program::{Atomic, Instr, LaneProgram, MachineValue, Masking, Reg};
use crate::Error;
use crate::backend::cpu::isa::Isa;
use check::AccessKind;
use mask::Mask;
use scratch::Scratch;
use value::{LaneExecutor, Value};

/// Once a machine has its memory, only checked mode can fail. The error is boxed so that the result fits a CPU
/// register.
type Outcome = Result<(), Box<Error>>;

#[derive(Clone)]
struct ScopeState {
    /// How many lanes were active when the scope began.
    entered: usize,
    /// The lanes that have exited the scope, and wait for its end.
    exited: Mask,
}

pub(super) struct Machine<'a> {
    program: &'a LaneProgram,
    grid: [u32; 3],
    memory: Scratch,
    lanes: LaneExecutor,
    registers: Vec<Value>,
    scopes: Vec<ScopeState>,
    mask: Mask,
    checker: Option<Checker<'a>>,
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        self.memory.flush_accumulators();
        self.registers.drain(..).for_each(|value| self.lanes.recycle(value));
    }
}

impl<'a> Machine<'a> {
    /// `buffers` are the uniform and the storage buffers.
    pub fn new(
        program: &'a LaneProgram,
        isa: Isa,
        buffers: &[Words],
        grid: [u32; 3],
        checker: Option<Checker<'a>>,
    ) -> Result<Self, Box<Error>> {
        // The setup runs for the longest batch. A shorter batch uses the first lanes of its results.
        let lanes = program.groups_in_batch().min(grid[0] as usize) * program.group_lanes();
        let mut machine = Self {
            program,
            grid,
            memory: Scratch::new(program, buffers, grid)?,
            lanes: LaneExecutor::new(isa, lanes),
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

    /// Runs one of the grid's [batches](LaneProgram::batches), which are numbered along x first.
    pub fn run_batch(&mut self, index: usize) -> Outcome {
        let ([width, height, _], groups) = (self.grid.map(|size| size as usize), self.program.groups_in_batch());
        let (row, x) = (index / width.div_ceil(groups), index % width.div_ceil(groups) * groups);
        let group = [x, row % height, row / height].map(|id| id as u32);
        self.lanes.count = groups.min(width - x) * self.program.group_lanes();
        self.mask = Mask::all(self.lanes.count);
        self.memory.clear_workgroup();
        self.lanes.prefetcher.start_batch();
        self.provide_builtins(group, true);
        if let Some(checker) = &mut self.checker {
            checker.start_batch(group, self.lanes.count);
        }
        self.run(&self.program.body)
    }

    /// In checked mode, returns an error that lists the findings of all batches, if there are any.
    pub fn finish(&self) -> crate::Result<()> {
        self.checker.as_ref().map_or(Ok(()), |checker| checker.findings.finish())
    }

    /// Sets the built-in values that change with each batch, or else the others.
    fn provide_builtins(&mut self, group: [u32; 3], per_batch: bool) {
        for &(register, builtin) in self.program.builtins.iter().filter(|it| it.1.changes_with_group() == per_batch) {
            let value = match builtin {
                MachineValue::Lane => Value::affine(0, 1),
                MachineValue::FirstGroup(axis) => Value::affine(group[axis], 0),
                MachineValue::GroupCount(axis) => Value::affine(self.grid[axis], 0),
                MachineValue::RegionWords(region) => {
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

    /// Runs a block until it ends or no lane is active.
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
                    let (memory, address) = (self.memory.regions[access.region], get(access.address));
                    self.lanes.apply_and_store(op, [get(a), get(b), get(c)], memory, access, address, &self.mask);
                }
                Instr::Move { to, from } => self.set(to, get(from).clone()),
                Instr::Assign { to, from, masking } => self.assign(to, from, masking),
                Instr::Load { to, ref access } => {
                    let address = get(access.address);
                    if let Some(checker) = &mut self.checker {
                        checker.access(access, address, &self.mask, AccessKind::Read)?;
                    }
                    let value = self.lanes.load(self.memory.regions[access.region], access, address, &self.mask);
                    self.set(to, value);
                }
                Instr::Store { from, ref access } => {
                    let address = get(access.address);
                    if let Some(checker) = &mut self.checker {
                        checker.access(access, address, &self.mask, AccessKind::Write)?;
                    }
                    self.lanes.store(self.memory.regions[access.region], access, address, get(from), &self.mask);
                }
                Instr::If { condition, ref accept, ref reject } => match *get(condition) {
                    Value::Uniform(0) => self.run(reject)?,
                    Value::Uniform(_) => self.run(accept)?,
                    _ => self.diverge(condition, accept, reject)?,
                },
                Instr::Scope { id, ref body } => {
                    self.scopes[id as usize].entered = self.mask.active;
                    self.run(body)?;
                    self.mask = self.lanes.join(self.mask.take(), self.scopes[id as usize].exited.take());
                }
                Instr::Exit { scope } => {
                    let exited = &mut self.scopes[scope as usize].exited;
                    *exited = self.lanes.join(exited.take(), self.mask.take());
                }
                Instr::Loop { ref body, ref carried, span } => self.run_loop(body, carried.as_deref(), span)?,
                _ => self.run_rare(instr)?,
            }
            if self.mask.active == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Runs the less common instructions, which are kept out of the dispatch loop so that it stays small.
    #[inline(never)]
    fn run_rare(&mut self, instr: &Instr) -> Outcome {
        let registers = &self.registers;
        let get = |register: Reg| &registers[register as usize];
        match (instr, &mut self.checker) {
            (&Instr::Native { function, to, argument }, _) => {
                let value = self.lanes.call(function, get(argument));
                self.set(to, value);
            }
            (&Instr::Extract { to, index, ref choices, wide }, _) => {
                let choice = |lane| {
                    choices.get(get(index).lane(lane, false) as usize).map_or(&Value::Uniform(0), |&choice| get(choice))
                };
                let value = match get(index) {
                    Value::Uniform(_) => choice(0).clone(),
                    _ => self.lanes.collect(wide, |lane| choice(lane).lane(lane, wide)),
                };
                self.set(to, value);
            }
            (&Instr::Insert { from, index, ref choices, masking }, _) => self.insert(from, index, choices, masking),
            (&Instr::Atomic { to, operands: [operand, second], function, ref access }, checker) => {
                if let Some(checker) = checker {
                    let how = match function {
                        Atomic::Wgsl(AtomicFunction::And) => AccessKind::Clear(get(operand)),
                        Atomic::Wgsl(AtomicFunction::Exchange { compare: Some(_) }) => AccessKind::CompareExchange,
                        _ => AccessKind::Update,
                    };
                    checker.access(access, get(access.address), &self.mask, how)?;
                }
                let arguments = [access.address, operand, second].map(get);
                let old =
                    self.lanes.update(function, self.memory.regions[access.region], access, arguments, &self.mask);
                self.set(to, old);
            }
            (&Instr::SubgroupFold { op, extent, to, from, identity, wide }, _) => {
                let value = self.lanes.subgroup_fold(op, extent, [get(from), get(identity)], &self.mask, wide);
                self.set(to, value);
            }
            (&Instr::Shuffle { to, from, lane, wide }, _) => {
                let value = self.lanes.shuffle(get(from), get(lane), &self.mask, wide);
                self.set(to, value);
            }
            (&Instr::MultiplyMatrices { ref to, ref operands, truncates }, _) => {
                let operands = Vec::from_iter(operands.iter().map(|&register| get(register)));
                let fragments = self.lanes.multiply_matrices(&operands, &self.mask, truncates);
                to.iter().zip(fragments).for_each(|(&to, fragment)| self.set(to, fragment));
            }
            (&Instr::CheckMatrix { start_and_stride, span }, Some(checker)) => {
                checker.matrix(start_and_stride.map(get), &self.mask, span)?
            }
            (&Instr::CheckHalfWords { ref access, writes }, Some(checker)) => {
                let how = if writes { AccessKind::Write } else { AccessKind::Read };
                checker.access_units(access, get(access.address), &self.mask, how)?
            }
            (&Instr::Barrier { barrier, span }, Some(checker)) => checker.barrier(barrier, &self.mask, span)?,
            (&Instr::CheckBound { index, len, span }, Some(checker)) => {
                checker.bound(get(index), get(len), &self.mask, span)?
            }
            (&Instr::CheckShuffle { lane, may_leave, span }, Some(checker)) => {
                checker.shuffle(get(lane), may_leave, &self.mask, span)?
            }
            _ => {}
        }
        Ok(())
    }

    /// Runs a branch whose condition is not uniform. If the active lanes disagree, each side runs under its own mask.
    fn diverge(&mut self, condition: Reg, accept: &[Instr], reject: &[Instr]) -> Outcome {
        let taken = self.lanes.restrict(&self.mask, &self.registers[condition as usize]);
        if taken.active == 0 || taken.active == self.mask.active {
            let side = if taken.active == 0 { reject } else { accept };
            self.lanes.recycle(taken.lanes);
            return self.run(side);
        }
        let passed = self.lanes.without(&self.mask, &taken);
        self.set_mask(taken);
        self.run(accept)?;
        let after_accept = std::mem::replace(&mut self.mask, passed);
        self.run(reject)?;
        self.mask = self.lanes.join(after_accept, self.mask.take());
        Ok(())
    }

    #[inline(always)]
    fn set_mask(&mut self, mask: Mask) {
        let old = std::mem::replace(&mut self.mask, mask);
        self.lanes.recycle(old.lanes);
    }

    /// Assigns in the active lanes. If no other lane needs the variable any more, the whole register is replaced.
    #[inline]
    fn assign(&mut self, to: Reg, from: Reg, masking: Masking) {
        let in_owner = |owner| {
            let scope: &ScopeState = &self.scopes[owner as usize];
            scope.entered - scope.exited.active
        };
        let (old, new) = (&self.registers[to as usize], &self.registers[from as usize]);
        let value = if self.mask.active == masking.owner.map_or(self.lanes.count, in_owner) {
            new.clone()
        } else {
            self.lanes.apply(operators::select(masking.wide), [old, new, &self.mask.lanes])
        };
        self.set(to, value);
    }

    /// Runs `choices[index] = from`. If the index varies, each choice is assigned under the mask of the lanes that name
    /// it.
    fn insert(&mut self, from: Reg, index: Reg, choices: &[Reg], masking: Masking) {
        if let Value::Uniform(index) = self.registers[index as usize] {
            return choices.get(index as usize).into_iter().for_each(|&to| self.assign(to, from, masking));
        }
        let whole = self.mask.clone();
        for (position, &to) in choices.iter().enumerate() {
            let position = Value::Uniform(position as u64);
            let chosen = self.lanes.apply(operators::EQUAL, [&self.registers[index as usize], &position, &position]);
            let part = self.lanes.restrict(&whole, &chosen);
            self.lanes.recycle(chosen);
            self.set_mask(part);
            self.assign(to, from, masking);
        }
        self.set_mask(whole);
    }
}

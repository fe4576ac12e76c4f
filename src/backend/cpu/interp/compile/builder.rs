//! Emits instructions. As it goes it folds constants, simplifies identities such as `x + 0`, fuses pairs of ops, and
//! hoists what is the same for every workgroup into the setup block.

use rustc_hash::{FxHashMap, FxHashSet};

use super::fusion::{self, Applied};
use crate::backend::cpu::interp::lane_op::{LaneOp, Rule};
use crate::backend::cpu::interp::operators;
use crate::backend::cpu::interp::program::{Access, Instr, LaneProgram, MachineValue, Masking, Reg, Region, ScopeId};
use crate::kernel::Shader;

/// What is known at compile time about a register's value.
#[derive(Clone, Copy, PartialEq)]
enum Class {
    Constant(u64),
    /// The same for every workgroup of a launch.
    Invariant,
    Dynamic,
}

/// For each variable whose value in the active lanes is known, the register that has that value. Reading such a
/// variable takes no instruction.
pub(super) type Known = FxHashMap<Reg, Reg>;

#[derive(Default)]
pub(super) struct Builder {
    /// For each register.
    classes: Vec<Class>,
    constants: FxHashMap<u64, Reg>,
    builtins: Vec<(Reg, MachineValue)>,
    setup: Vec<Instr>,
    /// What `setup` has computed already, by op and arguments.
    hoisted: FxHashMap<(*const LaneOp, [Reg; 3]), Reg>,
    /// The op that computed each register of the body, for fusion.
    origins: FxHashMap<Reg, Applied>,
    /// The block that is being emitted.
    block: Vec<Instr>,
    /// The number of scopes so far.
    scopes: ScopeId,
    /// The scopes that some instruction exits.
    exited: FxHashSet<ScopeId>,
    pub known: Known,
    /// Whether float arithmetic is [loose](crate::backend::cpu::interp::loose).
    pub is_loose: bool,
}

impl Builder {
    pub fn new(is_loose: bool) -> Self {
        Self { is_loose, ..Self::default() }
    }

    /// Emits the instruction that `instr` makes for a new register, and returns that register.
    pub fn emit(&mut self, instr: impl FnOnce(Reg) -> Instr) -> Reg {
        let to = self.register();
        self.push(instr(to));
        to
    }

    /// A new register, for the result of an instruction that is about to be pushed.
    pub fn register(&mut self) -> Reg {
        self.classed(Class::Dynamic)
    }

    fn classed(&mut self, class: Class) -> Reg {
        self.classes.push(class);
        self.classes.len() as Reg - 1
    }

    pub fn constant(&mut self, bits: u64) -> Reg {
        if let Some(&register) = self.constants.get(&bits) {
            return register;
        }
        let register = self.classed(Class::Constant(bits));
        self.constants.insert(bits, register);
        register
    }

    pub fn constant_value(&self, register: Reg) -> Option<u64> {
        match self.classes[register as usize] {
            Class::Constant(bits) => Some(bits),
            _ => None,
        }
    }

    fn is_invariant(&self, register: Reg) -> bool {
        self.classes[register as usize] != Class::Dynamic
    }

    pub fn builtin(&mut self, builtin: MachineValue) -> Reg {
        if let Some(&(register, _)) = self.builtins.iter().find(|(_, known)| *known == builtin) {
            return register;
        }
        let register = self.classed(if builtin.changes_with_group() { Class::Dynamic } else { Class::Invariant });
        self.builtins.push((register, builtin));
        register
    }

    pub fn push(&mut self, instr: Instr) {
        self.block.push(instr);
    }

    /// Returns a register that holds `op` of the one to three `given` arguments.
    pub fn apply(&mut self, op: &'static LaneOp, given: &[Reg]) -> Reg {
        let arguments: [Reg; 3] = std::array::from_fn(|k| given.get(k).copied().unwrap_or(given[0]));
        let [a, b, c] = arguments;
        match (op.rule, arguments.map(|register| self.constant_value(register))) {
            (_, [Some(a), Some(b), Some(c)]) => return self.constant((op.one)([a, b, c])),
            (Rule::Select, [_, _, Some(condition)]) => return if condition == 0 { a } else { b },
            (Rule::Add | Rule::Subtract | Rule::ShiftLeft | Rule::ShiftRight, [_, Some(0), _])
            | (Rule::Multiply | Rule::Divide, [_, Some(1), _]) => return a,
            (Rule::Add, [Some(0), _, _]) | (Rule::Multiply, [Some(1), _, _]) => return b,
            (Rule::Multiply | Rule::BitAnd, [Some(0), _, _] | [_, Some(0), _]) => {
                return self.constant(0);
            }
            (Rule::DecidedBy(decisive), [Some(value), _, _]) => {
                return if value == decisive { a } else { b };
            }
            (Rule::DecidedBy(decisive), [_, Some(value), _]) => {
                return if value == decisive { b } else { a };
            }
            (Rule::Divide, [_, Some(divisor), _]) if divisor.is_power_of_two() => {
                return self.apply_const(operators::SHIFT_RIGHT, a, divisor.ilog2());
            }
            (Rule::Remainder, [_, Some(divisor), _]) if divisor.is_power_of_two() => {
                return self.apply_const(operators::BIT_AND, a, divisor as u32 - 1);
            }
            _ => {}
        }
        if ![a, b, c].iter().all(|&register| self.is_invariant(register)) {
            let to = self.classed(Class::Dynamic);
            self.origins.insert(to, (op, arguments));
            let origin = |register| self.origins.get(&register).copied();
            let (op, arguments) = fusion::fuse((op, arguments), origin).unwrap_or((op, arguments));
            self.push(Instr::Apply { op, to, arguments });
            return to;
        }
        if let Some(&to) = self.hoisted.get(&(op, arguments)) {
            return to;
        }
        let to = self.classed(Class::Invariant);
        self.setup.push(Instr::Apply { op, to, arguments });
        self.hoisted.insert((op, arguments), to);
        to
    }

    /// [`Self::apply`] with a constant as the second argument.
    pub fn apply_const(&mut self, op: &'static LaneOp, argument: Reg, constant: u32) -> Reg {
        let constant = self.constant(constant.into());
        self.apply(op, &[argument, constant])
    }

    /// `unchanging` says that the region is constant for the whole launch and is not checked, so the load may be
    /// hoisted.
    pub fn load(&mut self, access: Access, unchanging: bool) -> Reg {
        let hoist = unchanging && self.is_invariant(access.address);
        let to = self.classed(if hoist { Class::Invariant } else { Class::Dynamic });
        if hoist { &mut self.setup } else { &mut self.block }.push(Instr::Load { to, access });
        to
    }

    /// A register that may be assigned to, which starts as `initial` in every lane.
    pub fn variable(&mut self, initial: Reg) -> Reg {
        let to = self.emit(|to| Instr::Move { to, from: initial });
        self.known.insert(to, initial);
        to
    }

    /// Returns a register with the variable's present value, which later assignments do not change.
    pub fn read(&mut self, variable: Reg) -> Reg {
        if let Some(&value) = self.known.get(&variable) {
            return value;
        }
        let to = self.emit(|to| Instr::Move { to, from: variable });
        self.known.insert(variable, to);
        to
    }

    pub fn assign(&mut self, to: Reg, from: Reg, masking: Masking) {
        self.push(Instr::Assign { to, from, masking });
        self.known.insert(to, from);
    }

    /// Starts an inner block, and returns the outer one, which must be passed to [`Self::close_block`].
    pub fn open_block(&mut self) -> Vec<Instr> {
        std::mem::take(&mut self.block)
    }

    pub fn close_block(&mut self, outer: Vec<Instr>) -> Vec<Instr> {
        std::mem::replace(&mut self.block, outer)
    }

    pub fn scope(&mut self) -> ScopeId {
        self.scopes += 1;
        self.scopes - 1
    }

    pub fn exit(&mut self, scope: ScopeId) {
        self.exited.insert(scope);
        self.push(Instr::Exit { scope });
    }

    pub fn has_exit(&self, scope: ScopeId) -> bool {
        self.exited.contains(&scope)
    }

    pub fn push_scope(&mut self, id: ScopeId, body: Vec<Instr>) {
        if self.has_exit(id) {
            // Lanes that exited early rejoin here, and their variables may hold other values.
            self.known.clear();
        }
        self.push(Instr::Scope { id, body });
    }

    pub fn finish(self, regions: Vec<Region>, shader: &Shader, merges_groups: bool) -> LaneProgram {
        LaneProgram {
            registers: self.classes.len(),
            scopes: self.scopes as usize,
            constants: self.constants.into_iter().map(|(bits, register)| (register, bits)).collect(),
            builtins: self.builtins,
            setup: self.setup,
            body: self.block,
            regions,
            workgroup_size: shader.entry().workgroup_size,
            merges_groups,
            is_users: shader.is_users,
        }
    }
}

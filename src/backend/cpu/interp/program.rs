//! The interpreter's program: scalar instructions on registers, in structured blocks, each run for many lanes at once.

use naga::Span;

use super::lane_op::LaneOp;

/// Holds one scalar for each lane.
pub(super) type Reg = u32;
/// Names an [`Instr::Scope`].
pub(super) type ScopeId = u32;
/// Computes `len` values, a multiple of 16, from as many.
pub(super) type Native = unsafe fn(input: *const f32, output: *mut f32, len: usize);

pub(crate) struct Program {
    pub(super) registers: usize,
    pub(super) scopes: usize,
    pub(super) constants: Vec<(Reg, u64)>,
    pub(super) builtins: Vec<(Reg, Builtin)>,
    /// What is the same for every workgroup. A thread runs it once for a launch.
    pub(super) setup: Vec<Instr>,
    pub(super) body: Vec<Instr>,
    /// The uniform, the storage buffers in binding order, and then the workgroup variables.
    pub(super) regions: Vec<Region>,
    pub(super) workgroup_size: [u32; 3],
    /// Nothing ties an invocation to its workgroup, so several workgroups can run as one batch of lanes.
    pub(super) merges_groups: bool,
}

/// A variable in memory, addressed in 32-bit words.
#[derive(Clone)]
pub(super) struct Region {
    pub name: String,
    pub kind: RegionKind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RegionKind {
    ReadOnly,
    ReadWrite,
    Workgroup { words: usize },
}

/// A value that the machine provides. Those of a vector carry their axis.
#[derive(Clone, Copy)]
pub(super) enum Builtin {
    GlobalId(usize),
    GroupId(usize),
    LocalId(usize),
    LocalIndex,
    GroupCount(usize),
    RegionWords(usize),
}

impl Builtin {
    pub fn changes_with_group(self) -> bool {
        matches!(self, Self::GlobalId(_) | Self::GroupId(_))
    }
}

/// The scalar at word `address + offset` of a region.
#[derive(Clone)]
pub(super) struct Access {
    pub region: usize,
    pub address: Reg,
    pub offset: u32,
    /// Two words, an `f64`.
    pub wide: bool,
    pub atomic: bool,
    pub span: Span,
}

/// How an assignment treats the lanes that are switched off.
#[derive(Clone, Copy)]
pub(super) struct Keep {
    pub wide: bool,
    /// The function that the variable dies with. Lanes that are not in it need not keep their value.
    pub owner: Option<ScopeId>,
}

/// Instructions without a side effect run for all lanes, switched off or not. None of them can trap.
pub(super) enum Instr {
    /// Arguments beyond the op's own repeat the first.
    Apply {
        op: &'static LaneOp,
        to: Reg,
        arguments: [Reg; 3],
    },
    /// An `Apply` whose result is only stored. Never in checked mode.
    ApplyAndStore {
        op: &'static LaneOp,
        arguments: [Reg; 3],
        access: Access,
    },
    Native {
        function: Native,
        to: Reg,
        argument: Reg,
    },
    Move {
        to: Reg,
        from: Reg,
    },
    Assign {
        to: Reg,
        from: Reg,
        keep: Keep,
    },
    /// `to = choices[index]`.
    Pick {
        to: Reg,
        index: Reg,
        choices: Vec<Reg>,
        wide: bool,
    },
    /// `choices[index] = from`.
    Place {
        from: Reg,
        index: Reg,
        choices: Vec<Reg>,
        keep: Keep,
    },
    Load {
        to: Reg,
        access: Access,
    },
    Store {
        from: Reg,
        access: Access,
    },
    /// Replaces a word by `update(word, operands)`, and gives the old one.
    Atomic {
        to: Reg,
        operands: [Reg; 2],
        update: fn(u32, u32, u32) -> u32,
        clears_bits: bool,
        access: Access,
    },
    If {
        condition: Reg,
        accept: Vec<Instr>,
        reject: Vec<Instr>,
    },
    /// The lanes that exit it wait at its end. `break`, `continue` and `return` are all this.
    Scope {
        id: ScopeId,
        body: Vec<Instr>,
    },
    Exit {
        scope: ScopeId,
    },
    /// Runs until every lane has exited a scope around it.
    Repeat {
        body: Vec<Instr>,
        span: Span,
    },
    /// Only in checked mode: lanes run in step, so a barrier has nothing to wait for.
    Barrier {
        barrier: naga::Barrier,
        span: Span,
    },
    /// Only in checked mode.
    Bound {
        index: Reg,
        len: Reg,
        span: Span,
    },
}

impl Instr {
    /// Visits each register of this instruction, but not of its blocks, with whether it is written.
    pub fn registers(&mut self, mut visit: impl FnMut(&mut Reg, bool)) {
        let mut read = |registers: &mut [Reg]| registers.iter_mut().for_each(|register| visit(register, false));
        let one = std::slice::from_mut;
        let written: &mut [Reg] = match self {
            Self::Apply { to, arguments, .. } => {
                read(arguments);
                one(to)
            }
            Self::ApplyAndStore { arguments, access, .. } => {
                read(arguments);
                read(one(&mut access.address));
                &mut []
            }
            Self::Native { to, argument: from, .. }
            | Self::Move { to, from }
            | Self::Assign { to, from, .. }
            | Self::Load { to, access: Access { address: from, .. } } => {
                read(one(from));
                one(to)
            }
            Self::Pick { to, index, choices, .. } => {
                read(one(index));
                read(choices);
                one(to)
            }
            Self::Place { from, index, choices, .. } => {
                read(one(from));
                read(one(index));
                choices
            }
            Self::Atomic { to, operands, access, .. } => {
                read(operands);
                read(one(&mut access.address));
                one(to)
            }
            Self::Store { from: first, access: Access { address: second, .. } }
            | Self::Bound { index: first, len: second, .. } => {
                read(one(first));
                read(one(second));
                &mut []
            }
            Self::If { condition, .. } => {
                read(one(condition));
                &mut []
            }
            Self::Scope { .. } | Self::Exit { .. } | Self::Repeat { .. } | Self::Barrier { .. } => &mut [],
        };
        written.iter_mut().for_each(|register| visit(register, true));
    }

    pub fn blocks(&mut self) -> impl Iterator<Item = &mut Vec<Instr>> {
        let blocks = match self {
            Self::If { accept, reject, .. } => [Some(accept), Some(reject)],
            Self::Scope { body, .. } | Self::Repeat { body, .. } => [Some(body), None],
            _ => [None, None],
        };
        blocks.into_iter().flatten()
    }

    /// Whether writing its registers is all that it does.
    pub fn is_pure(&self) -> bool {
        matches!(
            self,
            Self::Apply { .. }
                | Self::Native { .. }
                | Self::Move { .. }
                | Self::Assign { .. }
                | Self::Pick { .. }
                | Self::Place { .. }
                | Self::Load { .. }
        )
    }
}

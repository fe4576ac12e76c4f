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
    /// The uniform, the storage buffers in binding order, and then the other variables in memory.
    pub(super) regions: Vec<Region>,
    pub(super) workgroup_size: [u32; 3],
    /// Nothing ties an invocation to its workgroup, so several workgroups can run as one batch of lanes.
    pub(super) merges_groups: bool,
    /// See [`Shader::is_users`](crate::kernel::Shader::is_users).
    pub(super) is_users: bool,
}

/// A variable in memory, addressed in 32-bit words.
#[derive(Clone)]
pub(super) struct Region {
    pub name: String,
    pub kind: RegionKind,
    /// It is a buffer with f16s in it, which checked mode follows by half words.
    pub has_halves: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RegionKind {
    ReadOnly,
    ReadWrite,
    /// A buffer that is only added to, so each thread may count on its own. Never in checked mode.
    Tally,
    Workgroup {
        words: usize,
    },
    /// A variable of each invocation: a row for each of its scalars, with that scalar of every lane.
    Private {
        rows: usize,
        row_words: u32,
    },
}

/// A value that the machine provides. Those of a vector carry their axis.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Builtin {
    /// The lane's number in its batch.
    Lane,
    /// The id of the batch's first workgroup.
    FirstGroup(usize),
    GroupCount(usize),
    RegionWords(usize),
}

impl Builtin {
    pub fn changes_with_group(self) -> bool {
        matches!(self, Self::FirstGroup(_))
    }
}

/// How an atomic changes a word, given its first operand.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Atomic {
    Add,
    Subtract,
    And,
    Or,
    Xor,
    Min,
    Max,
    SignedMin,
    SignedMax,
    Exchange,
    /// If the word equals the second operand.
    CompareExchange,
    /// Replaces the bits that the second operand has.
    Blend,
}

/// What a loop shares with the code around it.
pub(super) struct Carried {
    /// The first `variables` of them are those that it assigns to.
    pub registers: Vec<Reg>,
    pub variables: usize,
    pub scopes: Vec<ScopeId>,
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
    /// The function or loop that the variable dies with. Lanes that are not in it need not keep their value.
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
    /// Changes a word, and gives the old one.
    Atomic {
        to: Reg,
        operands: [Reg; 2],
        function: Atomic,
        access: Access,
    },
    /// Folds `op` over each subgroup's lanes that are on. An exclusive scan starts with `nothing`.
    Combine {
        op: &'static LaneOp,
        extent: naga::CollectiveOperation,
        to: Reg,
        from: Reg,
        nothing: Reg,
        wide: bool,
    },
    /// `from`, as that lane of the subgroup has it.
    Shuffle {
        to: Reg,
        from: Reg,
        lane: Reg,
        wide: bool,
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
        /// Only if the lanes that are left may be moved together.
        carried: Option<Box<Carried>>,
        span: Span,
    },
    /// Only in checked mode: lanes run in step, so a barrier has nothing to wait for.
    Barrier {
        barrier: naga::Barrier,
        span: Span,
    },
    /// Only in checked mode: an access to a region with halves, whose address counts those.
    Touch {
        access: Access,
        writes: bool,
    },
    /// Only in checked mode.
    Bound {
        index: Reg,
        len: Reg,
        span: Span,
    },
    /// Only in checked mode: the lane that a shuffle reads must be active.
    ShuffleSource {
        lane: Reg,
        /// The lane may lie outside the subgroup, as it does at one end of every shuffle up or down.
        may_leave: bool,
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
            Self::Combine { to, from, nothing: other, .. } | Self::Shuffle { to, from, lane: other, .. } => {
                read(one(from));
                read(one(other));
                one(to)
            }
            Self::Repeat { carried, .. } => {
                carried.iter_mut().for_each(|carried| read(&mut carried.registers));
                &mut []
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
            Self::If { condition: only, .. }
            | Self::ShuffleSource { lane: only, .. }
            | Self::Touch { access: Access { address: only, .. }, .. } => {
                read(one(only));
                &mut []
            }
            Self::Scope { .. } | Self::Exit { .. } | Self::Barrier { .. } => &mut [],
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
                | Self::Combine { .. }
                | Self::Shuffle { .. }
        )
    }
}

/// Visits a block's instructions, and those of the blocks in it.
pub(super) fn walk(block: &mut [Instr], visit: &mut impl FnMut(&mut Instr)) {
    for instr in block {
        visit(instr);
        instr.blocks().for_each(|inner| walk(inner, visit));
    }
}

//! The interpreter's program: scalar instructions on registers, in structured blocks, each run for many lanes at once.

use naga::Span;

use super::lane_op::LaneOp;

/// The number of a register, which holds one scalar for each lane.
pub(super) type Reg = u32;
/// Names an [`Instr::Scope`].
pub(super) type ScopeId = u32;
/// A tuned function of one `f32`, applied to `len` values, which must be a multiple of 16.
pub(super) type Native = unsafe fn(input: *const f32, output: *mut f32, len: usize);

/// A compiled shader.
pub(crate) struct LaneProgram {
    /// The number of registers.
    pub(super) registers: usize,
    /// The number of scopes.
    pub(super) scopes: usize,
    pub(super) constants: Vec<(Reg, u64)>,
    pub(super) builtins: Vec<(Reg, MachineValue)>,
    /// The instructions whose results are the same for every workgroup. A thread runs them once for each launch.
    pub(super) setup: Vec<Instr>,
    /// The instructions that run for each batch.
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
    /// Whether it is a buffer that holds f16s, whose accesses checked mode tracks by half words.
    pub has_halves: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RegionKind {
    ReadOnly,
    ReadWrite,
    /// A buffer that atomics only add to, so each thread may add to a copy of its own. Not used in checked mode.
    Accumulator,
    Workgroup {
        words: usize,
    },
    /// A large variable that each invocation has. It is stored as one row for each of its scalars, which holds that
    /// scalar for every lane.
    Private {
        rows: usize,
        row_words: u32,
    },
}

/// A value that the machine provides, from which WGSL's built-in values are computed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MachineValue {
    /// The lane's number in its batch.
    Lane,
    /// The id of the batch's first workgroup, along this axis.
    FirstGroup(usize),
    /// The number of workgroups along this axis.
    GroupCount(usize),
    /// The length of this region, for `arrayLength`.
    RegionWords(usize),
}

impl MachineValue {
    pub fn changes_with_group(self) -> bool {
        matches!(self, Self::FirstGroup(_))
    }
}

/// How an atomic changes a word, given its first operand.
#[derive(Clone, Copy)]
pub(super) enum Atomic {
    /// One of WGSL's, on unsigned words. A compare-exchange expects the second operand.
    Wgsl(naga::AtomicFunction),
    SignedMin,
    SignedMax,
    /// Clears the bits of the second operand and sets those of the first. This is how an f16 is stored.
    Blend,
}

/// The registers and scopes that a loop shares with the code around it, which must move when its lanes are compacted.
pub(super) struct LoopCarried {
    /// The `variables` that the loop assigns to, followed by the values that it only reads.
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
    /// Whether the scalar is an `f64`, which takes two words.
    pub wide: bool,
    pub atomic: bool,
    pub span: Span,
}

/// How an assignment preserves the variable's value in inactive lanes.
#[derive(Clone, Copy)]
pub(super) struct Masking {
    /// Whether the variable is an `f64`.
    pub wide: bool,
    /// The function or loop at whose end the variable dies. Lanes that are outside it need not keep their value.
    pub owner: Option<ScopeId>,
}

/// An instruction. Those without a side effect run for all lanes, active or not, which is safe since none can trap.
pub(super) enum Instr {
    /// `to = op(arguments)`. An op with fewer than three arguments has the first repeated in the unused places.
    Apply {
        op: &'static LaneOp,
        to: Reg,
        arguments: [Reg; 3],
    },
    /// An `Apply` fused with the store that is the only use of its result. Not used in checked mode.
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
    /// `to = from`, in every lane.
    Move {
        to: Reg,
        from: Reg,
    },
    /// `to = from`, in the active lanes.
    Assign {
        to: Reg,
        from: Reg,
        masking: Masking,
    },
    /// `to = choices[index]`.
    Extract {
        to: Reg,
        index: Reg,
        choices: Vec<Reg>,
        wide: bool,
    },
    /// `choices[index] = from`.
    Insert {
        from: Reg,
        index: Reg,
        choices: Vec<Reg>,
        masking: Masking,
    },
    Load {
        to: Reg,
        access: Access,
    },
    Store {
        from: Reg,
        access: Access,
    },
    /// Changes a word atomically, and puts its old value in `to`.
    Atomic {
        to: Reg,
        operands: [Reg; 2],
        function: Atomic,
        access: Access,
    },
    /// Reduces or scans `from` with `op`, over the active lanes of each subgroup. An exclusive scan starts with
    /// `identity`.
    SubgroupFold {
        op: &'static LaneOp,
        extent: naga::CollectiveOperation,
        to: Reg,
        from: Reg,
        identity: Reg,
        wide: bool,
    },
    /// Gives each lane the value that `from` has in the lane of its subgroup that `lane` names.
    Shuffle {
        to: Reg,
        from: Reg,
        lane: Reg,
        wide: bool,
    },
    /// `to = a * b + c` in each subgroup, for cooperative matrices. `operands` has the fragments of `a`, `b` and `c`.
    MultiplyMatrices {
        to: Vec<Reg>,
        operands: Vec<Reg>,
        /// Whether the sums are rounded toward zero, as in loose mode.
        truncates: bool,
    },
    If {
        condition: Reg,
        accept: Vec<Instr>,
        reject: Vec<Instr>,
    },
    /// Runs `body`, and then reactivates the lanes that exited this scope. A function, a loop, one iteration of a loop
    /// and a `switch` are each a scope.
    Scope {
        id: ScopeId,
        body: Vec<Instr>,
    },
    /// Deactivates the active lanes until `scope` ends. `break`, `continue` and `return` all compile to this.
    Exit {
        scope: ScopeId,
    },
    /// Runs until every lane has exited a scope around it.
    Loop {
        body: Vec<Instr>,
        /// Present if the lanes that remain active may be compacted.
        carried: Option<Box<LoopCarried>>,
        span: Span,
    },
    /// Only in checked mode, which tracks what it orders. Lanes run in lockstep, so a barrier has nothing to wait for.
    Barrier {
        barrier: naga::Barrier,
        span: Span,
    },
    /// Only in checked mode: reports an access to a region with f16s. The address counts half words.
    CheckHalfWords {
        access: Access,
        writes: bool,
    },
    /// Only in checked mode: `index` must be below `len`.
    CheckBound {
        index: Reg,
        len: Reg,
        span: Span,
    },
    /// Only in checked mode: the lane that a shuffle reads must be active.
    CheckShuffle {
        lane: Reg,
        /// The lane may lie outside the subgroup, as it does at one end of every shuffle up or down.
        may_leave: bool,
        span: Span,
    },
    /// Only in checked mode: whole subgroups must take part in an operation on a cooperative matrix.
    CheckMatrix {
        /// For a load or a store, its start and its stride in bytes. A subgroup must agree on them, and align them.
        start_and_stride: [Reg; 2],
        span: Span,
    },
}

impl Instr {
    /// Visits each register of this instruction, but not of its blocks, with whether it is written.
    pub fn registers(&mut self, mut visit: impl FnMut(&mut Reg, bool)) {
        let one = std::slice::from_mut;
        // Each instruction reads up to two lists of registers, and writes up to one.
        let [first, second, written]: [&mut [Reg]; 3] = match self {
            Self::Apply { to, arguments, .. } => [arguments, &mut [], one(to)],
            Self::ApplyAndStore { arguments, access, .. } => [arguments, one(&mut access.address), &mut []],
            Self::Native { to, argument, .. } => [one(argument), &mut [], one(to)],
            Self::Move { to, from } | Self::Assign { to, from, .. } => [one(from), &mut [], one(to)],
            Self::Extract { to, index, choices, .. } => [one(index), choices, one(to)],
            Self::Insert { from, index, choices, .. } => [one(from), one(index), choices],
            Self::Load { to, access } => [one(&mut access.address), &mut [], one(to)],
            Self::Store { from, access } => [one(from), one(&mut access.address), &mut []],
            Self::Atomic { to, operands, access, .. } => [operands, one(&mut access.address), one(to)],
            Self::SubgroupFold { to, from, identity, .. } => [one(from), one(identity), one(to)],
            Self::Shuffle { to, from, lane, .. } => [one(from), one(lane), one(to)],
            Self::MultiplyMatrices { to, operands, .. } => [operands, &mut [], to],
            Self::If { condition, .. } => [one(condition), &mut [], &mut []],
            Self::Loop { carried: Some(carried), .. } => [&mut carried.registers, &mut [], &mut []],
            Self::CheckHalfWords { access, .. } => [one(&mut access.address), &mut [], &mut []],
            Self::CheckBound { index, len, .. } => [one(index), one(len), &mut []],
            Self::CheckShuffle { lane, .. } => [one(lane), &mut [], &mut []],
            Self::CheckMatrix { start_and_stride, .. } => [start_and_stride, &mut [], &mut []],
            Self::Loop { carried: None, .. } | Self::Scope { .. } | Self::Exit { .. } | Self::Barrier { .. } => return,
        };
        first.iter_mut().chain(second).for_each(|register| visit(register, false));
        written.iter_mut().for_each(|register| visit(register, true));
    }

    pub fn blocks(&mut self) -> impl Iterator<Item = &mut Vec<Instr>> {
        let blocks = match self {
            Self::If { accept, reject, .. } => [Some(accept), Some(reject)],
            Self::Scope { body, .. } | Self::Loop { body, .. } => [Some(body), None],
            _ => [None, None],
        };
        blocks.into_iter().flatten()
    }

    /// Whether the instruction has no effect other than writing its registers.
    pub fn is_pure(&self) -> bool {
        matches!(
            self,
            Self::Apply { .. }
                | Self::Native { .. }
                | Self::Move { .. }
                | Self::Assign { .. }
                | Self::Extract { .. }
                | Self::Insert { .. }
                | Self::Load { .. }
                | Self::SubgroupFold { .. }
                | Self::Shuffle { .. }
                | Self::MultiplyMatrices { .. }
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

/// Rebuilds a block and the blocks in it, the inner ones first. `emit` gets each instruction, and appends whatever
/// replaces it to the new block.
pub(super) fn rewrite(block: &mut Vec<Instr>, emit: &mut impl FnMut(Instr, &mut Vec<Instr>)) {
    for mut instr in std::mem::take(block) {
        instr.blocks().for_each(|inner| rewrite(inner, emit));
        emit(instr, block);
    }
}

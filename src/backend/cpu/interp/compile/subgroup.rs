//! Compiles subgroup operations to the two instructions that read other lanes: a fold and a shuffle.

use naga::CollectiveOperation::{self as Extent, Reduce};
use naga::{BinaryOperator, Direction, Expression, GatherMode, Handle, MathFunction, Span, SubgroupOperation};

use super::math::Algebra;
use super::operators::{self, OpRef};
use super::{Compiler, Frame};
use crate::Result;
use crate::backend::cpu::interp::functions;
use crate::backend::cpu::interp::program::{Instr, Reg};
use crate::kernel::ScalarType;

type Argument = Handle<Expression>;

impl Compiler<'_> {
    /// Emits a reduction or a scan. `identity` is what an exclusive scan gives its first lane.
    fn subgroup_fold(&mut self, op: OpRef, extent: Extent, from: Reg, identity: Reg, kind: ScalarType) -> Reg {
        self.tie_to_subgroups();
        self.code.emit(|to| Instr::SubgroupFold { op, extent, to, from, identity, wide: kind == ScalarType::F64 })
    }

    /// A subgroup is a run of adjacent lanes, so the batch must be one workgroup and its lanes must stay in place.
    pub(super) fn tie_to_subgroups(&mut self) {
        self.merges_groups = false;
        self.may_compact.set(false);
    }

    pub(super) fn ballot(&mut self, frame: &mut Frame, predicate: Option<Argument>) -> Result<Vec<Reg>> {
        let vote = match predicate {
            Some(predicate) => self.scalar(frame, predicate)?,
            None => self.code.constant(1),
        };
        let (lane, zero) = (self.subgroup_lane(), self.code.constant(0));
        let bit = self.code.apply(operators::SHIFT_LEFT, &[vote, lane]);
        Ok(vec![self.subgroup_fold(operators::BIT_OR, Reduce, bit, zero, ScalarType::U32), zero, zero, zero])
    }

    pub(super) fn gather(
        &mut self,
        frame: &mut Frame,
        mode: GatherMode,
        argument: Argument,
        span: Span,
    ) -> Result<Vec<Reg>> {
        self.tie_to_subgroups();
        let own = self.subgroup_lane();
        let mut relative = |op, start, operand| self.scalar(frame, operand).map(|by| self.code.apply(op, &[start, by]));
        let lane = match mode {
            GatherMode::ShuffleDown(distance) => relative(operators::ADD, own, distance)?,
            GatherMode::ShuffleUp(distance) => relative(operators::SUBTRACT, own, distance)?,
            GatherMode::ShuffleXor(mask) => relative(operators::BIT_XOR, own, mask)?,
            GatherMode::Broadcast(lane) | GatherMode::Shuffle(lane) => self.scalar(frame, lane)?,
            GatherMode::BroadcastFirst => self.subgroup_fold(operators::FIRST, Reduce, own, own, ScalarType::U32),
            GatherMode::QuadBroadcast(corner) => {
                let (quad, corner) = (self.code.apply_const(operators::BIT_AND, own, !3), self.scalar(frame, corner)?);
                self.code.apply(operators::ADD, &[quad, corner])
            }
            GatherMode::QuadSwap(Direction::X) => self.code.apply_const(operators::BIT_XOR, own, 1),
            GatherMode::QuadSwap(Direction::Y) => self.code.apply_const(operators::BIT_XOR, own, 2),
            GatherMode::QuadSwap(Direction::Diagonal) => self.code.apply_const(operators::BIT_XOR, own, 3),
        };
        if self.checked {
            let may_leave = matches!(mode, GatherMode::ShuffleDown(_) | GatherMode::ShuffleUp(_));
            self.code.push(Instr::CheckShuffle { lane, may_leave, span });
        }
        let (wide, scalars) = (self.kind_of(frame, argument)? == ScalarType::F64, self.scalars(frame, argument)?);
        Ok(scalars.into_iter().map(|from| self.code.emit(|to| Instr::Shuffle { to, from, lane, wide })).collect())
    }

    pub(super) fn collective(
        &mut self,
        frame: &mut Frame,
        (operation, extent): (SubgroupOperation, Extent),
        argument: Argument,
    ) -> Result<Vec<Reg>> {
        let kind = self.kind_of(frame, argument)?;
        let op = match operation {
            SubgroupOperation::All | SubgroupOperation::And => Some(operators::BIT_AND),
            SubgroupOperation::Any | SubgroupOperation::Or => Some(operators::BIT_OR),
            SubgroupOperation::Xor => Some(operators::BIT_XOR),
            SubgroupOperation::Add => operators::binary(BinaryOperator::Add, kind),
            SubgroupOperation::Mul => operators::binary(BinaryOperator::Multiply, kind),
            SubgroupOperation::Min => functions::math(MathFunction::Min, kind),
            SubgroupOperation::Max => functions::math(MathFunction::Max, kind),
        };
        let op = op.ok_or_else(|| self.unsupported(format!("the subgroup operation {operation:?} of {kind:?}")))?;
        let [identity] = Algebra { code: &mut self.code, kind }.number((operation == SubgroupOperation::Mul).into());
        let scalars = self.scalars(frame, argument)?;
        let combined = scalars.into_iter().map(|from| self.subgroup_fold(op, extent, from, identity, kind)).collect();
        Ok(self.rounded(frame, argument, combined))
    }
}

//! Calls the kernels that only move elements: copies and casts, gathers, and sorting.

use super::call::{TunedOp, View};
use crate::Result;
use crate::backend::cpu::tuned::block::can_move;
use crate::backend::cpu::tuned::copy::copy;
use crate::backend::cpu::tuned::gather::Gather;
use crate::backend::cpu::tuned::sort::Sort;
use crate::op::{self, Chain, Step};

impl TunedOp<'_> {
    /// Runs a chain that is only a copy, or a cast that a copy can make on the way. It declines one that works in
    /// place.
    pub fn copy(&self, chain: &Chain) -> Option<Result<()>> {
        let is_move = match chain.steps[..] {
            [Step::Load { .. }] => true,
            [Step::Load { dtype: from, .. }, Step::Cast { dtype: to, .. }] => from != to && can_move(from, to),
            _ => false,
        };
        let from = *self.inputs.first().filter(|from| is_move && from.buffer != self.output.buffer)?;
        // SAFETY: the views have one shape, lie within different buffers, and have dtypes that `can_move` accepts. The
        // output has no other user.
        Some(unsafe { copy(self.engine, self.name, from, self.output) })
    }

    /// If an index is out of range this declines, so that the shader runs and reports it.
    pub fn gather(&self, family: &op::Gather) -> Option<Result<()>> {
        let (x, indices) = (self.inputs[0], self.inputs[1]);
        let axis = x.layout.axes().nth(family.axis).filter(|&(size, _)| size == family.size)?;
        let layout = &family.source(x.layout, &self.output.layout.shape);
        let gather = Gather { op: self.name, x: View { layout, ..x }, axis, indices, output: self.output };
        // SAFETY: `x` lies within its buffer with the whole indexed axis, whose size was compared above. The indices
        // have the output's shape, and the output has no other user.
        unsafe { gather.compute(self.engine) }.map(|in_range| in_range.then_some(())).transpose()
    }

    pub fn sort(&self, family: &op::Sort, positions: View) -> Result<()> {
        let (x, outputs) = (self.inputs[0], [self.output, positions]);
        let (axis, descending, sign_and_infinity) =
            (family.axis, family.descending, op::Sort::sign_and_infinity(x.dtype));
        let sort = Sort { op: self.name, x, axis, descending, sign_and_infinity, outputs };
        // SAFETY: all three views lie within their buffers, and the op's constructor has given both outputs one layout.
        // They have no other user.
        unsafe { sort.compute(self.engine, &|bytes| self.temporary(bytes)) }
    }
}

//! Lets a kernel that writes F32 produce an F16 or BF16 output: it writes a temporary, which is then rounded once.

use super::call::TunedOp;
use crate::backend::cpu::tuned::block::move_block;
use crate::backend::cpu::tuned::engine::{Workload, part};
use crate::backend::cpu::tuned::matrix::Target;
use crate::{DType, Result};

const UNIT_LEN: usize = 4096;
/// Rounding an element takes about as long as this many multiply-adds.
const ROUNDING_COST: usize = 16;

impl TunedOp<'_> {
    /// Calls `compute` with F32 rows of `row_len` that stand for the output, which is contiguous F32, F16 or BF16.
    pub fn in_f32(&self, row_len: usize, compute: impl FnOnce(Target) -> Result<()>) -> Result<()> {
        if self.output.dtype == DType::F32 {
            return compute(self.target(row_len));
        }
        let len = self.output.layout.len();
        let wide = Target::new(self.temporary(len * size_of::<f32>())?.cast(), row_len);
        compute(wide)?;
        let load =
            Workload { op: self.name, units: len.div_ceil(UNIT_LEN), unit_cost: UNIT_LEN * ROUNDING_COST, scratch: 0 };
        self.engine.spread(load, &|units, _| {
            for range in units.flatten().map(|unit| part(unit, UNIT_LEN, len)) {
                let from = wide.at(0, range.start).matrix();
                let to = self.output.matrix(self.output.layout.offset + range.start, [0, 1]);
                // SAFETY: the temporary and the contiguous output both have `len` elements, and no other unit has this
                // range.
                unsafe { move_block(self.engine.isa, from, to, [1, range.len()]) };
            }
        })
    }
}

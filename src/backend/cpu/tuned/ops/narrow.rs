//! Results of a half type, which are computed in F32 and rounded once.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::call::Call;
use crate::backend::cpu::tuned::engine::{Workload, part};
use crate::backend::cpu::tuned::matrix::Target;
use crate::{DType, Result};

const UNIT_LEN: usize = 4096;
/// Rounding an element takes about as long as this many multiply-adds.
const ROUNDING_COST: usize = 16;

impl Call<'_> {
    /// Lets `compute` write an F32, F16 or BF16 output that has no gaps, as F32 rows of this length.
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
                let to = self.output.address(self.output.layout.offset + range.start).cast_mut();
                // SAFETY: see `Call`. Both have these elements, and no other unit does.
                unsafe {
                    let from = std::slice::from_raw_parts(wide.at(0, range.start).start, range.len());
                    match self.output.dtype {
                        DType::F16 => {
                            std::slice::from_raw_parts_mut(to.cast::<f16>(), from.len()).convert_from_f32_slice(from)
                        }
                        _ => self.engine.isa.vectorize(
                            #[inline(always)]
                            || {
                                let to = std::slice::from_raw_parts_mut(to.cast::<bf16>(), from.len());
                                to.iter_mut().zip(from).for_each(|(to, &from)| *to = bf16::from_f32(from));
                            },
                        ),
                    }
                }
            }
        })
    }
}

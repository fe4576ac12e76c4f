//! Running sums. Each is carried in more digits than its terms have, so a long line loses none.

use super::{Batch, Lines, Sweeps};
use crate::backend::cpu::isa::Isa;
use crate::{DType, Result};

/// The floats that hold the widest [`Term::Total`].
const TOTAL_FLOATS: usize = 4;

trait Term: Copy {
    type Total: Copy;
    /// For floats that is -0: adding +0 would turn a sum of -0 into +0.
    const NOTHING: Self::Total;
    fn add_to(self, total: Self::Total) -> Self::Total;
    fn rounded(total: Self::Total) -> Self;
}

impl Term for f32 {
    type Total = f64;
    const NOTHING: f64 = -0.0;

    #[inline(always)]
    fn add_to(self, total: f64) -> f64 {
        total + f64::from(self)
    }

    #[inline(always)]
    fn rounded(total: f64) -> f32 {
        total as f32
    }
}

impl Term for f64 {
    /// The sum, and what rounding has added to it.
    type Total = [f64; 2];
    const NOTHING: [f64; 2] = [-0.0, 0.0];

    #[inline(always)]
    fn add_to(self, [before, excess]: [f64; 2]) -> [f64; 2] {
        let after = before + self;
        let taken = after - before;
        [after, excess + ((after - taken - before) + (taken - self))]
    }

    #[inline(always)]
    fn rounded([sum, excess]: [f64; 2]) -> f64 {
        if excess.is_finite() { sum - excess } else { sum }
    }
}

impl Term for i64 {
    type Total = i64;
    const NOTHING: i64 = 0;

    #[inline(always)]
    fn add_to(self, total: i64) -> i64 {
        total.wrapping_add(self)
    }

    #[inline(always)]
    fn rounded(total: i64) -> i64 {
        total
    }
}

impl Lines<'_> {
    /// # Safety
    /// See [`Lines`]. The output has the dtype of the input's sum.
    pub unsafe fn cumsum(&self) -> Option<Result<()>> {
        // SAFETY: the contract is the same.
        unsafe {
            match self.x.dtype.widened() {
                DType::F32 => self.running_sums::<f32>(DType::F32),
                DType::F64 => self.running_sums::<f64>(DType::F64),
                _ => self.running_sums::<i64>(DType::I64),
            }
        }
    }

    unsafe fn running_sums<T: Term>(&self, dtype: DType) -> Option<Result<()>> {
        let isa = self.engine.isa;
        // SAFETY: `sweep` gives each kernel its kind of batch.
        unsafe {
            let (along, across) = (|batch| along::<T>(batch), |batch| across::<T>(isa, batch));
            self.sweep(Sweeps { dtype, along: Some(&along), across: Some(&across), cost: 48, scratch: TOTAL_FLOATS })
        }
    }
}

/// Two lines at a time, since each addition waits for the one before. An odd last line is both.
unsafe fn along<T: Term>(batch: Batch) {
    for first in (0..batch.lines).step_by(2) {
        let mut lines = [first, (first + 1).min(batch.lines - 1)]
            .map(|line| (batch.input.row::<T>(line), batch.output.row::<T>(line), T::NOTHING));
        for at in 0..batch.len {
            for (input, output, total) in &mut lines {
                // SAFETY: both lines have the element.
                unsafe {
                    *total = (*input.add(at)).add_to(*total);
                    *output.add(at) = T::rounded(*total);
                }
            }
        }
    }
}

unsafe fn across<T: Term>(isa: Isa, batch: Batch) {
    // SAFETY: the scratch has a total for each line.
    let totals = unsafe { std::slice::from_raw_parts_mut(batch.scratch.cast::<T::Total>(), batch.lines) };
    totals.fill(T::NOTHING);
    isa.vectorize(
        #[inline(always)]
        move || {
            for row in 0..batch.len {
                let (input, output) = (batch.input.row::<T>(row), batch.output.row::<T>(row));
                for (line, total) in totals.iter_mut().enumerate() {
                    // SAFETY: both rows have the element.
                    unsafe {
                        *total = (*input.add(line)).add_to(*total);
                        *output.add(line) = T::rounded(*total);
                    }
                }
            }
        },
    )
}

//! Running sums, for `cumsum`. A float total has more digits than its terms, so that a long line loses none: F32 is
//! summed in `f64`, and F64 with a compensation term.

use super::{Batch, LineKernels, Lines};
use crate::backend::cpu::isa::Isa;
use crate::{DType, Result};

/// The floats that hold the widest [`Term::Total`].
const TOTAL_FLOATS: usize = 4;

trait Term: Copy {
    type Total: Copy;
    /// The empty sum. For floats it is -0, because starting from +0 would turn a sum of -0 into +0.
    const ZERO: Self::Total;
    fn add_to(self, total: Self::Total) -> Self::Total;
    fn rounded(total: Self::Total) -> Self;
}

impl Term for f32 {
    type Total = f64;
    const ZERO: f64 = -0.0;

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
    /// The sum, and the error that rounding has added to it, which Knuth's two-sum gives.
    type Total = [f64; 2];
    const ZERO: [f64; 2] = [-0.0, 0.0];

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
    const ZERO: i64 = 0;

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
    /// The output has the dtype of the input's sum. Nothing else uses the output or writes the input meanwhile.
    pub unsafe fn cumsum(&self) -> Option<Result<()>> {
        // SAFETY: the caller guarantees the views, and each arm pairs a type with its own dtype, which the input casts
        // to.
        unsafe {
            match self.x.dtype.widened() {
                DType::F32 => self.running_sums::<f32>(DType::F32),
                DType::F64 => self.running_sums::<f64>(DType::F64),
                _ => self.running_sums::<i64>(DType::I64),
            }
        }
    }

    /// # Safety
    /// The contract of [`Self::cumsum`] holds, and `T` is the type of `dtype`, which the sums are computed in.
    unsafe fn running_sums<T: Term>(&self, dtype: DType) -> Option<Result<()>> {
        let isa = self.engine.isa;
        // SAFETY: `run_batches` gives `along` batches of `dtype` whose rows are lines, and `across` batches whose
        // columns are, with `TOTAL_FLOATS` of scratch for each line.
        unsafe {
            let (along, across) = (|batch| along::<T>(batch), |batch| across::<T>(isa, batch));
            self.run_batches(LineKernels {
                dtype,
                along: Some(&along),
                across: Some(&across),
                cost: 48,
                scratch: TOTAL_FLOATS,
            })
        }
    }
}

/// Sums two lines at a time, since each addition waits for the one before. An odd last line is summed twice.
///
/// # Safety
/// The batch's matrices have `lines` rows of `len` elements of `T`. They do not overlap, and nothing else uses the
/// output.
unsafe fn along<T: Term>(batch: Batch) {
    for first in (0..batch.lines).step_by(2) {
        let mut lines = [first, (first + 1).min(batch.lines - 1)]
            .map(|line| (batch.input.row::<T>(line), batch.output.row_mut::<T>(line), T::ZERO));
        for at in 0..batch.len {
            for (input, output, total) in &mut lines {
                // SAFETY: the line was clamped to the batch, and `at` is below its length.
                unsafe {
                    *total = (*input.add(at)).add_to(*total);
                    *output.add(at) = T::rounded(*total);
                }
            }
        }
    }
}

/// # Safety
/// The batch's matrices have `len` rows of `lines` elements of `T`, and its scratch has [`TOTAL_FLOATS`] for each line.
/// Nothing else uses the output or the scratch.
unsafe fn across<T: Term>(isa: Isa, batch: Batch) {
    // SAFETY: the scratch is aligned to a cache line and has `TOTAL_FLOATS` for each line, which hold any total.
    let totals = unsafe { std::slice::from_raw_parts_mut(batch.scratch.cast::<T::Total>(), batch.lines) };
    totals.fill(T::ZERO);
    isa.vectorize(
        #[inline(always)]
        move || {
            for row in 0..batch.len {
                let (input, output) = (batch.input.row::<T>(row), batch.output.row_mut::<T>(row));
                for (line, total) in totals.iter_mut().enumerate() {
                    // SAFETY: `row` is below `batch.len` and `line` below `batch.lines`, so both matrices have the
                    // element.
                    unsafe {
                        *total = (*input.add(line)).add_to(*total);
                        *output.add(line) = T::rounded(*total);
                    }
                }
            }
        },
    )
}

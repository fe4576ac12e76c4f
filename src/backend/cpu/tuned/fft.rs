//! Fourier transforms through RustFFT, one line for each thread at a time.

use std::any::Any;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use num_complex::Complex;
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::{FftDirection, FftNum, FftPlanner};

use super::engine::{Engine, Workload};
use super::view::View;
use crate::cache::Cache;
use crate::op::{Fft, Op};
use crate::{DType, Result};

/// A longer line runs as the shader, since RustFFT's tables and scratch memory are outside the device's memory limit.
const MAX_LEN: usize = 1 << 22;
/// The plans of lines up to this length are kept. Each takes a few megabytes at most.
const MAX_KEPT_LEN: usize = 1 << 16;

static PLANS: Cache<(Fft, DType), Arc<dyn Any + Send + Sync>> = Cache::new(16);

enum FftPlan<T> {
    Complex(Arc<dyn rustfft::Fft<T>>),
    FromReal(Arc<dyn RealToComplex<T>>),
    ToReal(Arc<dyn ComplexToReal<T>>),
}

impl<T: FftNum> FftPlan<T> {
    fn of(family: Fft, dtype: DType) -> Arc<Self> {
        if let Some(plan) = PLANS.get(&(family, dtype)).and_then(|plan| plan.downcast().ok()) {
            return plan;
        }
        let direction = if family.is_inverse { FftDirection::Inverse } else { FftDirection::Forward };
        let plan = Arc::new(match (family.is_real, family.is_inverse) {
            (false, _) => Self::Complex(FftPlanner::new().plan_fft(family.len, direction)),
            (true, false) => Self::FromReal(RealFftPlanner::new().plan_fft_forward(family.len)),
            (true, true) => Self::ToReal(RealFftPlanner::new().plan_fft_inverse(family.len)),
        });
        if family.len <= MAX_KEPT_LEN {
            PLANS.insert((family, dtype), plan.clone());
        }
        plan
    }

    fn scratch_len(&self) -> usize {
        match self {
            Self::Complex(plan) => plan.get_outofplace_scratch_len(),
            Self::FromReal(plan) => plan.get_scratch_len(),
            Self::ToReal(plan) => plan.get_scratch_len(),
        }
    }
}

/// Computes the op, or declines with `None`.
///
/// # Safety
/// `x` and `output` must be the op's views, and the output must have no other user.
pub(super) unsafe fn transform(engine: Engine, op: &Op, family: Fft, [x, output]: [View; 2]) -> Option<Result<()>> {
    // SAFETY: the caller guarantees the views, and each arm names the type of their elements.
    (family.len <= MAX_LEN).then(|| unsafe {
        match x.dtype {
            DType::F64 => transform_lines::<f64>(engine, op, family, [x, output], (family.len as f64).recip()),
            _ => transform_lines::<f32>(engine, op, family, [x, output], (family.len as f32).recip()),
        }
    })
}

/// # Safety
/// As for [`transform`], and the elements of both views must be `T`.
unsafe fn transform_lines<T: FftNum + bytemuck::Pod>(
    engine: Engine,
    op: &Op,
    family: Fft,
    [x, output]: [View; 2],
    inverse_scale: T,
) -> Result<()> {
    let (plan, (lines, [stride, part_stride])) = (FftPlan::<T>::of(family, x.dtype), family.lines(&op.inputs[0]));
    let [input_len, output_len] = family.line_shapes().map(|shape| shape.iter().product::<usize>());
    let parts = family.line_shapes()[0].len();
    let is_dense = stride == parts as isize && (parts == 1 || part_stride == 1);
    let unit_cost = 32 * family.len * (1 + family.len.ilog2() as usize);
    engine.spread(Workload { op: op.name, units: lines.len(), unit_cost, scratch: 0 }, &|units, _| {
        let (x, output) = (&x, &output);
        // The transform overwrites its input, so each line is copied.
        let (mut input, mut scratch) = (vec![T::zero(); input_len], vec![Complex::from(T::zero()); plan.scratch_len()]);
        for line in units.flatten() {
            let start = x.address(lines.locate(line)[0]).cast::<T>();
            // SAFETY: these are the elements of one line of `x`. The output is dense, and this thread alone has the line.
            let result = unsafe {
                if is_dense {
                    input.copy_from_slice(std::slice::from_raw_parts(start, input_len));
                } else {
                    let offset = |at: usize| (at / parts) as isize * stride + (at % parts) as isize * part_stride;
                    input.iter_mut().enumerate().for_each(|(at, element)| *element = *start.offset(offset(at)));
                }
                std::slice::from_raw_parts_mut(output.address(line * output_len).cast_mut().cast::<T>(), output_len)
            };
            // RealFFT fails only for a wrong length, or for an imaginary part that is cleared here.
            match &*plan {
                FftPlan::Complex(plan) => {
                    plan.process_outofplace_with_scratch(
                        cast_slice_mut(&mut input),
                        cast_slice_mut(result),
                        &mut scratch,
                    );
                }
                FftPlan::FromReal(plan) => {
                    _ = plan.process_with_scratch(&mut input, cast_slice_mut(result), &mut scratch)
                }
                FftPlan::ToReal(plan) => {
                    input[1] = T::zero();
                    if family.len.is_multiple_of(2) {
                        input[input_len - 1] = T::zero();
                    }
                    _ = plan.process_with_scratch(cast_slice_mut(&mut input), result, &mut scratch);
                }
            }
            if family.is_inverse {
                result.iter_mut().for_each(|element| *element = *element * inverse_scale);
            }
        }
    })
}

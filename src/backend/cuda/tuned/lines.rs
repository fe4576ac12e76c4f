//! A matrix as lines along an inner axis, and when its loads can be wide.

use super::call::{Words, words};
use crate::DType;
use crate::layout::Walk;
use crate::op::Spec;

/// The elements in 128 bits.
pub(super) fn wide(dtype: DType) -> usize {
    16 / dtype.size()
}

/// Whether every position of a walk's `view` is a multiple of `width`.
pub(super) fn starts_aligned(walk: &Walk, view: usize, width: usize) -> bool {
    let mut steps = walk.axes.iter().map(|(_, steps)| steps[view].unsigned_abs());
    walk.origin[view].is_multiple_of(width) && steps.all(|step| step.is_multiple_of(width))
}

#[derive(Clone, Copy)]
pub(super) struct Lines {
    pub dtype: DType,
    pub count: usize,
    pub len: usize,
    pub line_step: isize,
    pub inner_step: isize,
    /// Its place among the views of the walk over matrices.
    pub view: usize,
}

impl Lines {
    pub fn new(spec: &Spec, line_axis: usize, inner_axis: usize, view: usize) -> Self {
        let (shape, strides) = (spec.shape(), &spec.layout.strides);
        Self {
            dtype: spec.dtype,
            count: shape[line_axis],
            len: shape[inner_axis],
            // The stride of an axis of size 1 is arbitrary.
            line_step: if shape[line_axis] == 1 { 0 } else { strides[line_axis] },
            inner_step: if shape[inner_axis] == 1 { 0 } else { strides[inner_axis] },
            view,
        }
    }

    /// Whether neighbours along a line are nearer in memory than neighbours across lines.
    pub fn runs_along_inner(&self) -> bool {
        self.line_step == 0 || (self.inner_step != 0 && self.inner_step.abs() <= self.line_step.abs())
    }

    /// `Lines` of `common.cuh`, for loads of `width` elements.
    pub fn words(&self, matrices: &Walk, width: usize) -> Words {
        let (along_inner, width) = (self.runs_along_inner(), width.min(wide(self.dtype)));
        let (near, far) = match along_inner {
            true => (self.inner_step, self.line_step),
            false => (self.line_step, self.inner_step),
        };
        let aligned = near == 1 && far % width as isize == 0 && starts_aligned(matrices, self.view, width);
        let (count, len) = (self.count as isize, self.len as isize);
        words(&[], &[count, len, self.line_step, self.inner_step, along_inner.into(), aligned.into()])
    }
}

//! Describes a matrix as lines along its inner axis, and decides whether the kernels may load it in aligned vectors.

use super::launch::{Words, words};
use crate::DType;
use crate::layout::Walk;
use crate::op::Spec;

/// The number of elements in a 128-bit load.
pub(super) fn vector_len(dtype: DType) -> usize {
    16 / dtype.size()
}

/// Whether every position of a walk's `view` is a multiple of `width`.
pub(super) fn starts_aligned(walk: &Walk, view: usize, width: usize) -> bool {
    let mut strides = walk.axes.iter().map(|(_, strides)| strides[view].unsigned_abs());
    walk.origin[view].is_multiple_of(width) && strides.all(|stride| stride.is_multiple_of(width))
}

/// A matrix as `count` lines of `len` elements. A line runs along the axis that is summed over.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    pub dtype: DType,
    pub count: usize,
    pub len: usize,
    pub line_stride: isize,
    pub inner_stride: isize,
    /// The operand's position among the op's inputs, and among the views of the [`Walk`] over the batch.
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
            line_stride: if shape[line_axis] == 1 { 0 } else { strides[line_axis] },
            inner_stride: if shape[inner_axis] == 1 { 0 } else { strides[inner_axis] },
            view,
        }
    }

    /// Whether the elements of a line are closer together in memory than the lines are.
    pub fn runs_along_inner(&self) -> bool {
        self.line_stride == 0 || (self.inner_stride != 0 && self.inner_stride.abs() <= self.line_stride.abs())
    }

    /// Whether each load of `width` elements is from adjacent ones, and starts at a multiple of `width`.
    pub fn is_aligned(&self, matrices: &Walk, width: usize) -> bool {
        let (near, far) = match self.runs_along_inner() {
            true => (self.inner_stride, self.line_stride),
            false => (self.line_stride, self.inner_stride),
        };
        near == 1 && far % width as isize == 0 && starts_aligned(matrices, self.view, width)
    }

    /// The `Lines` of `common.cuh`, for loads of `width` elements.
    pub fn words(&self, matrices: &Walk, width: usize) -> Words {
        let (along_inner, aligned) =
            (self.runs_along_inner(), self.is_aligned(matrices, width.min(vector_len(self.dtype))));
        let (count, len) = (self.count as isize, self.len as isize);
        words(&[], &[count, len, self.line_stride, self.inner_stride, along_inner.into(), aligned.into()])
    }
}

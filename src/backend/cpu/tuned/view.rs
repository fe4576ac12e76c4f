//! An operand in host memory, and the choice of the axes that a kernel loops over itself.

use std::cmp::Reverse;

use super::matrix::Matrix;
use crate::DType;
use crate::backend::Binding;
use crate::layout::{Layout, Shape, Walk};
use crate::op::Spec;

/// An operand that is not empty, and lies within its buffer.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub dtype: DType,
    pub layout: &'a Layout,
    pub buffer: *mut u8,
}

// SAFETY: a view never dereferences its pointer. Each unsafe kernel that does requires its caller to rule out data
// races.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// Gives `None` if the operand is empty, is not in host memory, or reaches past the end of its buffer.
    pub fn new(spec: &'a Spec, binding: &Binding) -> Option<Self> {
        let (Spec { dtype, layout }, (buffer, bytes)) = (spec, binding.host_bytes().ok()?);
        let fits = !layout.is_empty() && layout.span().end <= bytes / dtype.size();
        fits.then_some(Self { dtype: *dtype, layout, buffer })
    }

    /// The address of an element, counted from the start of the buffer.
    pub fn address(self, element: usize) -> *const u8 {
        self.buffer.wrapping_add(element * self.dtype.size())
    }

    /// The matrix with these strides that starts at an element of the buffer.
    pub fn matrix(self, element: usize, [row_stride, column_stride]: [isize; 2]) -> Matrix {
        Matrix { start: self.address(element), dtype: self.dtype, row_stride, column_stride }
    }
}

/// An axis of a [`Walk`]: its size, and each view's stride.
pub(super) type Axis = (usize, [isize; Walk::VIEWS]);

/// A walk over views of one shape, with the axes ordered so that it follows the first view through memory.
pub(super) fn walk_in_memory_order<const N: usize>(views: [&Layout; N]) -> Walk {
    let mut order: Shape = (0..views[0].rank()).collect();
    // A broadcast axis goes outside, where it does not break up a run.
    order.sort_by_key(|&axis| Reverse(views[0].strides[axis].unsigned_abs().wrapping_sub(1)));
    Walk::new(&views.map(|view| view.select(order.iter().copied())).each_ref())
}

/// Removes from a walk the axis that a kernel will loop over itself, and returns it.
///
/// That is the innermost axis, unless a block of it by `other_size` is too small to be worth a kernel's call. The
/// longest axis is then taken instead.
pub(super) fn take_block_axis(walk: &mut Walk, other_size: usize) -> Axis {
    const LEAST_ELEMENTS: usize = 512;
    let taken = match walk.axes.last() {
        None => return (1, [0; Walk::VIEWS]),
        Some(&(size, _)) if size.saturating_mul(other_size) >= LEAST_ELEMENTS => None,
        Some(_) => (0..walk.axes.len()).max_by_key(|&axis| walk.axes[axis].0),
    };
    walk.axes.remove(taken.unwrap_or(walk.axes.len() - 1))
}

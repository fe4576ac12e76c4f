//! An operand in host memory, and the choice of the axes that a kernel loops over itself.

use std::cmp::Reverse;

use super::block::Grid;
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

// SAFETY: it only hands out addresses.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    pub fn new(spec: &'a Spec, binding: &Binding) -> Option<Self> {
        let (Spec { dtype, layout }, (buffer, bytes)) = (spec, binding.host_bytes().ok()?);
        let fits = !layout.is_empty() && layout.span().end <= bytes / dtype.size();
        fits.then_some(Self { dtype: *dtype, layout, buffer })
    }

    pub fn address(self, element: usize) -> *const u8 {
        self.buffer.wrapping_add(element * self.dtype.size())
    }

    /// The grid with these steps that starts at an element of the buffer.
    pub fn grid(self, element: usize, steps: [isize; 2]) -> Grid {
        Grid { start: self.address(element).cast_mut(), dtype: self.dtype, steps }
    }
}

/// An axis of a [`Walk`]: its size, and each view's stride.
pub(super) type Axis = (usize, [isize; Walk::VIEWS]);

/// The walk that goes through the first view as it lies in memory.
pub(super) fn walk_in_memory_order<const N: usize>(views: [&Layout; N]) -> Walk {
    let mut order: Shape = (0..views[0].rank()).collect();
    // A broadcast axis goes outside, where it does not break up a run.
    order.sort_by_key(|&axis| Reverse(views[0].strides[axis].unsigned_abs().wrapping_sub(1)));
    Walk::new(&views.map(|view| view.select(order.iter().copied())).each_ref())
}

/// Takes the innermost axis out of a walk. A block of it by `other_size` should be worth a kernel's call, and if it is
/// not, the longest axis is taken instead.
pub(super) fn take_block_axis(walk: &mut Walk, other_size: usize) -> Axis {
    const LEAST_ELEMENTS: usize = 512;
    let taken = match walk.axes.last() {
        None => return (1, [0; Walk::VIEWS]),
        Some(&(size, _)) if size.saturating_mul(other_size) >= LEAST_ELEMENTS => None,
        Some(_) => (0..walk.axes.len()).max_by_key(|&axis| walk.axes[axis].0),
    };
    walk.axes.remove(taken.unwrap_or(walk.axes.len() - 1))
}

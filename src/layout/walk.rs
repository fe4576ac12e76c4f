//! Iterates over up to four views of one shape together, with their axes coalesced into as few as possible.

use arrayvec::ArrayVec;

use super::{Layout, MAX_RANK};

/// Maps a row-major position to an element of each view. `locate` in `shaders/common.wgsl` does the same in shaders.
#[derive(Clone, Debug)]
pub(crate) struct Walk {
    /// Each view's first element.
    pub origin: [usize; Self::VIEWS],
    /// Each axis's size and its stride in each view, outermost first. There is always at least one axis.
    pub axes: ArrayVec<(usize, [isize; Self::VIEWS]), MAX_RANK>,
}

impl Walk {
    pub const VIEWS: usize = 4;

    /// Drops the axes of size 1, and merges adjacent axes that are contiguous with each other in every view.
    pub fn new(views: &[&Layout]) -> Self {
        debug_assert!(views.iter().all(|view| view.shape == views[0].shape));
        Self::along(views, 0..views.first().map_or(0, |view| view.rank()))
    }

    /// As [`Self::new`], over only these axes, in this order.
    pub fn along(views: &[&Layout], axes: impl IntoIterator<Item = usize>) -> Self {
        debug_assert!(views.len() <= Self::VIEWS);
        let origin = std::array::from_fn(|slot| views.get(slot).map_or(0, |view| view.offset));
        let strides = |axis: usize| std::array::from_fn(|slot| views.get(slot).map_or(0, |view| view.strides[axis]));
        Self { origin, ..Self::from_axes(axes.into_iter().map(|axis| (views[0].shape[axis], strides(axis)))) }
    }

    /// As [`Self::new`], from each axis's size and strides, for views that start at 0.
    pub fn from_axes(axes: impl IntoIterator<Item = (usize, [isize; Self::VIEWS])>) -> Self {
        let mut walk = Self { origin: [0; Self::VIEWS], axes: ArrayVec::from_iter([(1, [0; Self::VIEWS])]) };
        axes.into_iter().for_each(|(size, strides)| walk.push(size, strides));
        walk
    }

    /// Adds an innermost axis, and merges it with the previous one if possible.
    pub fn push(&mut self, size: usize, strides: [isize; Self::VIEWS]) {
        match self.axes.last_mut() {
            _ if size == 1 => {}
            Some(outer) if outer.0 == 1 || outer.1 == strides.map(|stride| stride * size as isize) => {
                *outer = (outer.0 * size, strides)
            }
            _ => self.axes.push((size, strides)),
        }
    }

    /// The number of positions.
    pub fn len(&self) -> usize {
        self.axes.iter().map(|&(size, _)| size).product()
    }

    /// Whether a view's innermost axis is contiguous, and each run of it starts at a multiple of `width`.
    pub fn has_vectors(&self, view: usize, width: usize) -> bool {
        let mut strides = self.axes.iter().rev().map(|(_, strides)| strides[view]);
        strides.next() == Some(1)
            && self.origin[view].is_multiple_of(width)
            && strides.all(|stride| stride.unsigned_abs().is_multiple_of(width))
    }

    /// Each view's element at a position below [`Self::len`].
    pub fn locate(&self, mut position: usize) -> [usize; Self::VIEWS] {
        let mut at = self.origin;
        for &(size, strides) in self.axes.iter().rev() {
            for (at, stride) in at.iter_mut().zip(strides) {
                *at = at.wrapping_add_signed((position % size) as isize * stride);
            }
            position /= size;
        }
        at
    }
}

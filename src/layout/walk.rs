//! Stepping through up to four views of one shape together, with as few axes as possible.

use arrayvec::ArrayVec;

use super::{Layout, MAX_RANK};

/// Maps a row-major position to an element of each view. `locate` in `shaders/common.wgsl` is its twin.
#[derive(Clone, Debug)]
pub(crate) struct Walk {
    /// Each view's first element.
    pub origin: [usize; Self::VIEWS],
    /// Outermost first, and never empty: the size, and each view's stride.
    pub axes: ArrayVec<(usize, [isize; Self::VIEWS]), MAX_RANK>,
}

impl Walk {
    pub const VIEWS: usize = 4;

    /// Drops the axes of size 1, and merges neighbours that every view steps through evenly.
    pub fn new(views: &[&Layout]) -> Self {
        debug_assert!(views.len() <= Self::VIEWS && views.iter().all(|view| view.shape == views[0].shape));
        let origin = std::array::from_fn(|slot| views.get(slot).map_or(0, |view| view.offset));
        let mut walk = Self { origin, axes: ArrayVec::new() };
        let shape = views.first().map_or(&[][..], |view| &view.shape);
        for (axis, &size) in shape.iter().enumerate().filter(|&(_, &size)| size != 1) {
            let strides = std::array::from_fn(|slot| views.get(slot).map_or(0, |view| view.strides[axis]));
            match walk.axes.last_mut() {
                Some(outer) if outer.1 == strides.map(|stride| stride * size as isize) => {
                    *outer = (outer.0 * size, strides)
                }
                _ => walk.axes.push((size, strides)),
            }
        }
        if walk.axes.is_empty() {
            walk.axes.push((1, [0; Self::VIEWS]));
        }
        walk
    }

    /// The number of positions.
    pub fn len(&self) -> usize {
        self.axes.iter().map(|&(size, _)| size).product()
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

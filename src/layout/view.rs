//! The views that strides can express without a copy.

use ndarray::SliceInfoElem;

use super::{Layout, Shape, Strides, checked_shape, collect_shape};
use crate::Result;
use crate::error::{ensure, error};

/// In a reshape, the size of the one axis that takes whatever is left.
pub const INFER: usize = usize::MAX;

impl Layout {
    /// Resolves [`INFER`] in `requested`, and checks that the shape has as many elements as this view.
    pub fn infer_shape(&self, op: &str, requested: &[usize]) -> Result<Shape> {
        let known = requested.iter().map(|&size| if size == INFER { 1 } else { size });
        let product = known.clone().fold(1, usize::saturating_mul);
        let inferred = requested.iter().filter(|&&size| size == INFER).count();
        let fits = match inferred {
            0 => product == self.len(),
            1 => product > 0 && self.len().is_multiple_of(product),
            _ => false,
        };
        ensure!(
            fits,
            Shape,
            "{op}: cannot arrange the {} elements of {:?} as {}{}",
            self.len(),
            self.shape,
            format!("{requested:?}").replace(&INFER.to_string(), "INFER"),
            if inferred > 1 { "; only one size can be INFER" } else { "" }
        );
        let mut shape = collect_shape(op, known)?;
        if let Some(axis) = requested.iter().position(|&size| size == INFER) {
            shape[axis] = self.len() / product;
        }
        Ok(shape)
    }

    /// The same elements in the same order under `shape`, or `None` if no strides can express that.
    pub fn reshape(&self, shape: &Shape) -> Option<Self> {
        let mut reshaped = Self { offset: self.offset, ..Self::dense(shape.clone()) };
        if self.is_contiguous() {
            return Some(reshaped);
        }
        // Work from the innermost axis outwards. `run` counts the evenly spaced elements, `stride` apart, that no new
        // axis has taken yet. When a new axis does not divide it, the next old axis must extend it with the same
        // spacing.
        let mut old = self.axes().rev().filter(|&(size, _)| size != 1);
        let (mut run, mut stride) = (1, 1);
        for (slot, &size) in reshaped.strides.iter_mut().zip(shape).rev() {
            while run % size != 0 {
                let (outer_size, outer_stride) = old.next()?;
                if run == 1 {
                    stride = outer_stride;
                } else if outer_stride != stride * run as isize {
                    return None;
                }
                run *= outer_size;
            }
            *slot = stride;
            run /= size;
            stride *= size as isize;
        }
        Some(reshaped)
    }

    pub fn broadcast_to(&self, op: &str, shape: &Shape) -> Result<Self> {
        let refuse =
            || error!(Shape, "{op}: cannot broadcast {:?} to {shape:?}; only an axis of size 1 can grow", self.shape);
        let added = shape.len().checked_sub(self.rank()).ok_or_else(refuse)?;
        let mut strides: Strides = std::iter::repeat_n(0, added).collect();
        for ((size, stride), &wanted) in self.axes().zip(&shape[added..]) {
            if size != wanted && size != 1 {
                return Err(refuse());
            }
            strides.push(if size == wanted { stride } else { 0 });
        }
        Ok(Self { shape: shape.clone(), strides, offset: self.offset })
    }

    /// The view of `len` positions from `start` along `axis`. The caller has checked the range.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        let mut narrowed = self.clone();
        narrowed.shape[axis] = len;
        if !narrowed.is_empty() {
            narrowed.offset = self.offset.wrapping_add_signed(start as isize * self.strides[axis]);
        }
        narrowed
    }

    pub fn flip(&self, axis: usize) -> Self {
        let size = self.shape[axis];
        let mut flipped = self.narrow(axis, size.saturating_sub(1), size);
        flipped.strides[axis] *= -1;
        flipped
    }

    /// The view that `ndarray::s![..]` describes.
    pub fn slice(&self, op: &str, items: &[SliceInfoElem]) -> Result<Self> {
        let named = items.iter().filter(|item| !item.is_new_axis()).count();
        ensure!(
            named == self.rank(),
            Shape,
            "{op}: the slice names {named} axes, and {:?} has {}; write `..` for an axis to keep whole",
            self.shape,
            self.rank()
        );
        let mut sliced = self.clone();
        for (axis, item) in items.iter().filter(|item| !item.is_new_axis()).enumerate() {
            if !matches!(item, SliceInfoElem::Slice { start: 0, end: None, step: 1 }) {
                sliced = sliced.slice_axis(op, axis, item, &self.shape)?;
            }
        }
        if items.iter().all(SliceInfoElem::is_slice) {
            return Ok(sliced);
        }
        let mut axes = sliced.axes();
        let kept = |item: &SliceInfoElem| match item {
            SliceInfoElem::NewAxis => Some((1, 0)),
            _ => axes.next().filter(|_| item.is_slice()),
        };
        let (shape, strides): (Vec<_>, Vec<_>) = items.iter().filter_map(kept).unzip();
        Ok(Self { shape: checked_shape(op, &shape)?, strides: strides.into_iter().collect(), offset: sliced.offset })
    }

    fn slice_axis(&self, op: &str, axis: usize, item: &SliceInfoElem, whole: &Shape) -> Result<Self> {
        let size = self.shape[axis];
        let position = |index: isize, greatest: isize| {
            let from_start = if index < 0 { index + size as isize } else { index };
            ensure!(
                (0..=greatest).contains(&from_start),
                Index,
                "{op}: {item} is out of range for axis {axis} of {whole:?}, whose size is {size}"
            );
            Ok(from_start as usize)
        };
        match *item {
            SliceInfoElem::NewAxis => Ok(self.clone()),
            SliceInfoElem::Index(index) => Ok(self.narrow(axis, position(index, size as isize - 1)?, 1)),
            SliceInfoElem::Slice { start, end, step } => {
                ensure!(
                    step != 0,
                    InvalidArgument,
                    "{op}: the step of axis {axis} is 0; it must be positive or negative"
                );
                let start = position(start, size as isize)?;
                let end = position(end.unwrap_or(size as isize), size as isize)?;
                let range = self.narrow(axis, start, end.saturating_sub(start));
                let mut stepped = if step < 0 { range.flip(axis) } else { range };
                stepped.shape[axis] = stepped.shape[axis].div_ceil(step.unsigned_abs());
                if stepped.shape[axis] > 1 {
                    stepped.strides[axis] *= step.abs();
                }
                Ok(stepped)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::Walk;

    fn shape(sizes: &[usize]) -> Shape {
        checked_shape("test", sizes).unwrap()
    }

    fn positions(layout: &Layout) -> Vec<usize> {
        let walk = Walk::new(&[layout]);
        (0..layout.len()).map(|index| walk.locate(index)[0]).collect()
    }

    #[test]
    fn reshape_is_a_view_whenever_strides_allow() {
        let view = Layout::dense(shape(&[4, 6, 5])).narrow(2, 1, 4).flip(2);
        for sizes in [&[24, 4][..], &[2, 12, 2, 2], &[3, 8, 1, 4], &[1, 24, 4, 1]] {
            let reshaped = view.reshape(&shape(sizes)).unwrap();
            assert_eq!(positions(&reshaped), positions(&view), "{sizes:?}");
        }
        for sizes in [&[96][..], &[4, 24], &[32, 3]] {
            assert_eq!(view.reshape(&shape(sizes)), None, "{sizes:?}");
        }
    }
}

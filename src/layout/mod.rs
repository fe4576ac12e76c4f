//! Shapes, and the [`Layout`] that maps a view's positions to the elements of its buffer.

mod axes;
mod view;
mod walk;

use std::cmp::Reverse;
use std::ops::Range;

use arrayvec::ArrayVec;

pub use axes::Axes;
pub(crate) use axes::{AxisSet, resolve_axis};
pub use view::INFER;
pub(crate) use walk::Walk;

use crate::Result;
use crate::error::{ensure, error};

pub(crate) const MAX_RANK: usize = 8;
/// Shaders index with 32 bits, and a negative stride needs the sign.
pub(crate) const MAX_ELEMENTS: usize = i32::MAX as usize;

pub(crate) type Shape = ArrayVec<usize, MAX_RANK>;
pub(crate) type Strides = ArrayVec<isize, MAX_RANK>;

/// Checks the rank and the number of elements of a shape. No product of the sizes of an accepted shape overflows.
pub(crate) fn checked_shape(op: &str, sizes: &[usize]) -> Result<Shape> {
    let shape = Shape::try_from(sizes).map_err(|_| {
        error!(Shape, "{op}: the shape {sizes:?} has rank {}, and the most is {MAX_RANK}; merge some axes", sizes.len())
    })?;
    let elements = sizes.iter().try_fold(1_usize, |product, &size| product.checked_mul(size.max(1)));
    ensure!(
        elements.is_some_and(|count| count <= MAX_ELEMENTS),
        Unsupported,
        "{op}: the shape {sizes:?} is past the {MAX_ELEMENTS} elements that a tensor can hold; split the work"
    );
    Ok(shape)
}

/// As [`checked_shape`], for an iterator. It allocates only to report a rank that is too high.
pub(crate) fn collect_shape(op: &str, sizes: impl Iterator<Item = usize> + Clone) -> Result<Shape> {
    match sizes.clone().count() {
        0..=MAX_RANK => checked_shape(op, &sizes.collect::<Shape>()),
        _ => checked_shape(op, &sizes.collect::<Vec<_>>()),
    }
}

/// The shape that both broadcast to, by NumPy's rule.
pub(crate) fn broadcast_shapes(op: &str, left: &[usize], right: &[usize]) -> Result<Shape> {
    let (long, short) = if left.len() >= right.len() { (left, right) } else { (right, left) };
    let mut shape = checked_shape(op, long)?;
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        ensure!(
            *size == other || *size == 1 || other == 1,
            Shape,
            "{op}: cannot broadcast {left:?} with {right:?}: the sizes {size} and {other} differ, and neither is 1"
        );
        if *size == 1 {
            *size = other;
        }
    }
    checked_shape(op, &shape)
}

/// The axes of `[batch, channels, spatial..]` in the order `[batch, spatial.., channels]`.
pub(crate) fn channels_last(rank: usize) -> ArrayVec<usize, MAX_RANK> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// The index along each axis of the element at a row-major position of `shape`.
pub(crate) fn index_of(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = shape.to_vec();
    for size in index.iter_mut().rev() {
        (*size, position) = (position % *size, position / *size);
    }
    index
}

/// A view of a buffer. Strides and the offset count elements.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub shape: Shape,
    pub strides: Strides,
    pub offset: usize,
}

/// Written by hand, because the derived `Clone` took a fifth of a small op's time.
impl Clone for Layout {
    #[inline(always)]
    fn clone(&self) -> Self {
        let mut copy = Self::SCALAR;
        copy.clone_from(self);
        copy
    }

    #[inline(always)]
    fn clone_from(&mut self, source: &Self) {
        self.shape.clear();
        self.strides.clear();
        for (&size, &stride) in source.shape.iter().zip(&source.strides) {
            self.shape.push(size);
            self.strides.push(stride);
        }
        self.offset = source.offset;
    }
}

impl Layout {
    pub const SCALAR: Self = Self { shape: Shape::new_const(), strides: Strides::new_const(), offset: 0 };

    /// The row-major layout of `shape`, at offset 0.
    #[inline]
    pub fn dense(shape: Shape) -> Self {
        let mut layout = Self::SCALAR;
        layout.set_dense(&shape);
        layout
    }

    /// As [`Self::dense`], in place.
    #[inline]
    pub fn set_dense(&mut self, shape: &[usize]) {
        self.shape.clear();
        self.strides.clear();
        for &size in shape {
            self.shape.push(size);
            self.strides.push(0);
        }
        let mut stride = 1;
        for (slot, &size) in self.strides.iter_mut().zip(shape).rev() {
            *slot = stride;
            stride *= size.max(1) as isize;
        }
        self.offset = 0;
    }

    /// A layout with no gaps, at offset 0, whose axes lie in memory in `order`, outermost first.
    pub fn dense_in_order(shape: Shape, order: &[usize]) -> Self {
        let mut layout = Self::dense(shape);
        let mut stride = 1;
        for &axis in order.iter().rev() {
            layout.strides[axis] = stride;
            stride *= layout.shape[axis].max(1) as isize;
        }
        layout
    }

    /// Whether two views of the same shape map every position to the same element.
    #[inline]
    pub fn coincides_with(&self, other: &Self) -> bool {
        self.offset == other.offset && self.axes().zip(&other.strides).all(|((size, a), &b)| size == 1 || a == b)
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Whether the elements are adjacent and in row-major order, from any offset.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        let in_order = self.axes().rev().all(|(size, stride)| {
            let fits = size == 1 || stride == expected;
            expected *= size as isize;
            fits
        });
        in_order || self.is_empty()
    }

    /// The axes, from the largest absolute stride to the smallest. Axes of size 1 keep their places.
    #[inline]
    pub fn memory_order(&self) -> ArrayVec<usize, MAX_RANK> {
        if self.strides.is_sorted_by(|outer, inner| outer.unsigned_abs() >= inner.unsigned_abs()) {
            return (0..self.rank()).collect();
        }
        let mut moving: ArrayVec<usize, MAX_RANK> = (0..self.rank()).filter(|&axis| self.shape[axis] != 1).collect();
        moving.sort_unstable_by_key(|&axis| (Reverse(self.strides[axis].unsigned_abs()), axis));
        let mut moving = moving.into_iter();
        (0..self.rank()).map(|axis| if self.shape[axis] == 1 { axis } else { moving.next().unwrap_or(axis) }).collect()
    }

    /// Whether several positions share one element.
    #[inline]
    pub fn is_broadcast(&self) -> bool {
        self.axes().any(|(size, stride)| size > 1 && stride == 0)
    }

    /// The smallest range of the buffer's elements that contains the whole view.
    #[inline]
    pub fn span(&self) -> Range<usize> {
        if self.is_empty() {
            return 0..0;
        }
        let (mut first, mut last) = (self.offset as isize, self.offset as isize);
        for (size, stride) in self.axes() {
            let reach = (size as isize - 1) * stride;
            first += reach.min(0);
            last += reach.max(0);
        }
        first as usize..last as usize + 1
    }

    /// The size and stride of each axis.
    #[inline]
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + ExactSizeIterator {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The view that has only these axes, in this order. The other axes are fixed at index 0.
    pub fn select(&self, axes: impl IntoIterator<Item = usize>) -> Self {
        let (shape, strides) = axes.into_iter().map(|axis| (self.shape[axis], self.strides[axis])).unzip();
        Self { shape, strides, offset: self.offset }
    }

    /// The view along every axis but this one.
    pub fn without(&self, axis: usize) -> Self {
        self.select((0..self.rank()).filter(|&other| other != axis))
    }
}

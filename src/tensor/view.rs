//! Views: other shapes and orders of the same memory.

use ndarray::SliceInfoElem;

use super::Tensor;
use super::pending_chain::PendingChain;
use crate::device::Waiting;
use crate::error::ensure;
use crate::layout::{Shape, checked_shape, collect_shape, resolve_axis};
use crate::{Axes, Result};

impl Tensor {
    /// The same elements in row-major order under another shape, where one size may be [`INFER`](crate::INFER).
    /// It copies only if strides cannot express that.
    ///
    /// ```
    /// use wgtensor::ndarray::s;
    /// use wgtensor::{DType, Device, INFER, Tensor};
    ///
    /// let x = Tensor::arange(0, 6, 1, DType::I32, &Device::auto()?)?.reshape([2, INFER])?;
    /// assert_eq!(x.transpose(0, 1)?.slice(s![1.., ..;-1])?.to_vec::<i32>()?, [4, 1, 5, 2]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        let shape = self.layout().infer_shape("reshape", shape.as_ref())?;
        match self.layout().reshape(&shape) {
            Some(layout) => Ok(self.viewed(layout)),
            None => self.copied("reshape")?.reshape(shape),
        }
    }

    /// The tensor with its elements adjacent in row-major order. It copies only if they are not.
    pub fn contiguous(&self) -> Result<Tensor> {
        if self.layout().is_contiguous() { Ok(self.clone()) } else { self.copied("contiguous") }
    }

    /// Whether the tensor is contiguous, and starts at the first byte of its buffer.
    pub(super) fn starts_its_buffer(&self) -> bool {
        self.layout().is_contiguous() && self.layout().span().start == 0
    }

    /// Copies the values into a new dense buffer.
    pub(super) fn copied(&self, op: &str) -> Result<Tensor> {
        PendingChain::copy(op, self, self.spec.shape(), Waiting::Allowed)?.run(self.device(), Waiting::Allowed)
    }

    /// Axis `k` of the result is axis `axes[k]` of this tensor.
    pub fn permute(&self, axes: impl AsRef<[isize]>) -> Result<Tensor> {
        let axes = axes.as_ref();
        let order = axes.iter().take(self.rank()).map(|&axis| resolve_axis("permute", axis, self.shape()));
        let order = order.collect::<Result<Shape>>()?;
        ensure!(
            axes.len() == self.rank() && (0..self.rank()).all(|axis| order.contains(&axis)),
            Shape,
            "permute: {axes:?} must name each of the {} axes of {:?} once",
            self.rank(),
            self.shape()
        );
        Ok(self.viewed(self.layout().select(order)))
    }

    /// The tensor with two axes swapped.
    pub fn transpose(&self, a: isize, b: isize) -> Result<Tensor> {
        let (a, b) = (resolve_axis("transpose", a, self.shape())?, resolve_axis("transpose", b, self.shape())?);
        let mut layout = self.layout().clone();
        layout.shape.swap(a, b);
        layout.strides.swap(a, b);
        Ok(self.viewed(layout))
    }

    /// The tensor without an axis of size 1.
    pub fn squeeze(&self, axis: isize) -> Result<Tensor> {
        let at = resolve_axis("squeeze", axis, self.shape())?;
        ensure!(
            self.shape()[at] == 1,
            Shape,
            "squeeze: axis {axis} of {:?} has size {}, not 1",
            self.shape(),
            self.shape()[at]
        );
        Ok(self.viewed(self.layout().without(at)))
    }

    /// The tensor with a new axis of size 1, which is `axis` of the result.
    pub fn unsqueeze(&self, axis: isize) -> Result<Tensor> {
        self.reshape(self.shape_with_axis("unsqueeze", axis, 1)?)
    }

    /// The shape with a new axis of `size`, which is `axis` of it.
    pub(super) fn shape_with_axis(&self, op: &str, axis: isize, size: usize) -> Result<Shape> {
        let rank = self.rank() as isize + 1;
        ensure!(
            (-rank..rank).contains(&axis),
            Shape,
            "{op}: a new axis of {:?} cannot be axis {axis}; use {} to {}",
            self.shape(),
            -rank,
            rank - 1
        );
        let (outer, inner) = self.shape().split_at(axis.rem_euclid(rank) as usize);
        collect_shape(op, outer.iter().chain([&size]).chain(inner).copied())
    }

    /// The tensor repeated along new leading axes and along its axes of size 1, with no copy.
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        let op = "broadcast_to";
        Ok(self.viewed(self.layout().broadcast_to(op, &checked_shape(op, shape.as_ref())?)?))
    }

    /// `len` positions of an axis, from `start`.
    pub fn narrow(&self, axis: isize, start: usize, len: usize) -> Result<Tensor> {
        let at = resolve_axis("narrow", axis, self.shape())?;
        ensure!(
            start.checked_add(len).is_some_and(|end| end <= self.shape()[at]),
            Index,
            "narrow: {len} positions from {start} do not fit axis {axis} of {:?}, whose size is {}",
            self.shape(),
            self.shape()[at]
        );
        Ok(self.viewed(self.layout().narrow(at, start, len)))
    }

    /// The part that [`ndarray::s!`] describes, with ndarray's meaning.
    pub fn slice(&self, slice: impl AsRef<[SliceInfoElem]>) -> Result<Tensor> {
        Ok(self.viewed(self.layout().slice("slice", slice.as_ref())?))
    }

    /// The tensor reversed along these axes.
    pub fn flip(&self, axes: impl Into<Axes>) -> Result<Tensor> {
        let axes = axes.into().resolve("flip", self.shape())?;
        let flipped = (0..self.rank()).filter(|&axis| axes.contains(axis));
        Ok(self.viewed(flipped.fold(self.layout().clone(), |layout, axis| layout.flip(axis))))
    }

    /// Consecutive parts of an axis, whose `sizes` add up to its own.
    pub fn split(&self, axis: isize, sizes: &[usize]) -> Result<Vec<Tensor>> {
        let at = resolve_axis("split", axis, self.shape())?;
        ensure!(
            sizes.iter().try_fold(0_usize, |sum, &size| sum.checked_add(size)) == Some(self.shape()[at]),
            Shape,
            "split: the sizes {sizes:?} must add up to {}, the size of axis {axis} of {:?}",
            self.shape()[at],
            self.shape()
        );
        let mut end = 0;
        let part = |&size: &usize| {
            end += size;
            self.viewed(self.layout().narrow(at, end - size, size))
        };
        Ok(sizes.iter().map(part).collect())
    }
}

//! Ops that build a tensor from others: concat, stack, repeat, pad, tril and triu.

use std::borrow::Borrow;

use super::pending_chain::PendingChain;
use super::{Tensor, expect_device};
use crate::device::Waiting;
use crate::error::{ensure, error};
use crate::layout::{Layout, Shape, channels_last, checked_shape, resolve_axis};
use crate::op::Spec;
use crate::{DType, Result, Scalar};

/// What [`Tensor::pad`] adds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum PadMode {
    /// One value; see [`PadMode::constant`].
    Constant(Scalar),
    /// The mirror image around the edge element, which is not repeated.
    Reflect,
    /// The edge element.
    Edge,
}

impl PadMode {
    /// Pads with this value.
    pub fn constant(value: impl Into<Scalar>) -> Self {
        Self::Constant(value.into())
    }
}

impl Tensor {
    /// Joins tensors along an existing axis. Their other sizes must agree.
    ///
    /// ```
    /// # use wgtensor::{Device, PadMode, Tensor};
    /// let x = Tensor::from_slice(&[1, 2], [2], &Device::auto()?)?;
    /// let joined = Tensor::concat(&[&x, &x.neg()?], 0)?;
    /// assert_eq!(joined.pad(&[(1, 0)], PadMode::constant(9))?.to_vec::<i32>()?, [9, 1, 2, -1, -2]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn concat(tensors: &[impl Borrow<Tensor>], axis: isize) -> Result<Tensor> {
        let op = "concat";
        let (first, parts) = Self::expect_alike(op, tensors)?;
        let at = resolve_axis(op, axis, first.shape())?;
        let mut shape = first.shape().to_vec();
        shape[at] = 0;
        for part in parts.clone() {
            ensure!(
                part.rank() == first.rank() && part.layout().without(at).shape == first.layout().without(at).shape,
                Shape,
                "{op}: cannot join {:?} and {:?} along axis {axis}; all their other sizes must agree",
                first.shape(),
                part.shape()
            );
            shape[at] = shape[at].saturating_add(part.shape()[at]);
        }
        let whole = Self::layout_like(parts.clone(), checked_shape(op, &shape)?);
        let mut end = 0;
        let place = |part: &Tensor| {
            end += part.shape()[at];
            whole.narrow(at, end - part.shape()[at], part.shape()[at])
        };
        first.assemble(op, &whole, parts.clone().map(place).zip(parts))
    }

    /// Joins tensors of one shape along a new axis, which is `axis` of the result.
    pub fn stack(tensors: &[impl Borrow<Tensor>], axis: isize) -> Result<Tensor> {
        let op = "stack";
        let (first, parts) = Self::expect_alike(op, tensors)?;
        for part in parts.clone() {
            ensure!(
                part.shape() == first.shape(),
                Shape,
                "{op}: the shapes {:?} and {:?} must be the same",
                first.shape(),
                part.shape()
            );
        }
        let whole = Layout::dense(first.shape_with_axis(op, axis, tensors.len())?);
        let at = resolve_axis(op, axis, &whole.shape)?;
        first.assemble(
            op,
            &whole,
            parts.enumerate().map(|(index, part)| (whole.narrow(at, index, 1).without(at), part)),
        )
    }

    /// Checks that there is at least one tensor and that all share a device and a dtype. Gives the first, and all of
    /// them.
    pub(super) fn expect_alike<'a>(
        op: &str,
        tensors: &'a [impl Borrow<Tensor>],
    ) -> Result<(&'a Tensor, impl Iterator<Item = &'a Tensor> + Clone)> {
        let all = tensors.iter().map(Borrow::borrow);
        let first = all
            .clone()
            .next()
            .ok_or_else(|| error!(InvalidArgument, "{op}: the list of tensors is empty; it needs at least one"))?;
        expect_device(op, first.device(), all.clone())?;
        all.clone().try_for_each(|tensor| tensor.spec.expect_dtype(op, first.dtype()))?;
        Ok((first, all))
    }

    /// A dense layout for `shape`, with the channels last if every part has them so and the device keeps that order.
    fn layout_like<'a>(mut parts: impl Iterator<Item = &'a Tensor>, shape: Shape) -> Layout {
        if !parts.all(|part| part.device().keeps_memory_order() && part.with_channels_last().is_some()) {
            return Layout::dense(shape);
        }
        let order = channels_last(shape.len());
        Layout::dense_in_order(shape, &order)
    }

    /// Makes a tensor with this one's dtype and device and the dense layout `whole`, by writing each part into its
    /// view. The views must cover `whole`. A part's deferred ops write their result directly into its view.
    pub(super) fn assemble<'a>(
        &self,
        op: &str,
        whole: &Layout,
        parts: impl IntoIterator<Item = (Layout, &'a Tensor)>,
    ) -> Result<Tensor> {
        let (device, spec) = (self.device(), Spec::dense(self.dtype(), whole.shape.clone()));
        let mut buffer = device.alloc(op, spec.bytes())?;
        for (view, part) in parts {
            PendingChain::copy(op, part, &view.shape, Waiting::Allowed)?.write_into(device, &mut buffer, view)?;
        }
        device.audit(op, &buffer)?;
        Ok(Self::from_buffer(buffer, spec.viewed(whole.clone()), device))
    }

    /// Repeats the whole tensor `counts[k]` times along each axis `k`, as NumPy's `tile` does. If the shape and
    /// `counts` differ in length, the shorter gains leading ones.
    pub fn repeat(&self, counts: impl AsRef<[usize]>) -> Result<Tensor> {
        let (op, counts) = ("repeat", counts.as_ref());
        let rank = self.rank().max(counts.len());
        let padded = |sizes: &[usize]| [&vec![1; rank - sizes.len()], sizes].concat();
        let (sizes, counts) = (padded(self.shape()), padded(counts));
        let shape: Vec<usize> = sizes.iter().zip(&counts).map(|(size, &count)| size.saturating_mul(count)).collect();
        if checked_shape(op, &shape)?.contains(&0) {
            return Self::zeros(shape, self.dtype(), self.device());
        }
        // One axis at a time, as `[outer, count, inner]`, so that the rank never passes its limit.
        let (mut result, mut inner) = (self.clone(), 1);
        for (&size, &count) in sizes.iter().zip(&counts).rev() {
            inner *= size;
            if count > 1 {
                let outer = result.len() / inner;
                result = result.reshape([outer, 1, inner])?.broadcast_to([outer, count, inner])?.contiguous()?;
                inner *= count;
            }
        }
        result.reshape(shape)
    }

    /// The tensor with `widths[k]` positions added before and after each axis `k`.
    pub fn pad(&self, widths: &[(usize, usize)], mode: PadMode) -> Result<Tensor> {
        let op = "pad";
        ensure!(
            widths.len() == self.rank(),
            Shape,
            "{op}: {:?} needs one pair of widths for each of its {} axes, not {widths:?}",
            self.shape(),
            self.rank()
        );
        let padded =
            |(&size, &(before, after)): (&usize, &(usize, usize))| size.saturating_add(before).saturating_add(after);
        let shape = checked_shape(op, &self.shape().iter().zip(widths).map(padded).collect::<Vec<_>>())?;
        let whole = Self::layout_like([self].into_iter(), shape);
        if let PadMode::Constant(value) = mode {
            let filler = Self::filled(op, &[], value, self.dtype(), self.device())?;
            let mut parts = Vec::new();
            let mut inside = whole.clone();
            for (axis, (&size, &(before, after))) in self.shape().iter().zip(widths).enumerate() {
                parts.extend(
                    [inside.narrow(axis, 0, before), inside.narrow(axis, before + size, after)]
                        .map(|side| (side, &filler)),
                );
                inside = inside.narrow(axis, before, size);
            }
            return self.assemble(op, &whole, parts.into_iter().chain([(inside, self)]));
        }
        let mut result = self.clone();
        for (axis, (&size, &(before, _))) in
            self.shape().iter().zip(widths).enumerate().filter(|(_, (_, widths))| **widths != (0, 0))
        {
            ensure!(size > 0, Shape, "{op}: axis {axis} of {:?} is empty, so only a constant can pad it", self.shape());
            let last = size as i64 - 1;
            let source = |position: i64| match mode {
                PadMode::Edge => position.clamp(0, last) as u32,
                _ => (last - (position.rem_euclid((2 * last).max(1)) - last).abs()) as u32,
            };
            let sources =
                Self::from_elements(op, &[whole.shape[axis]], self.device(), (-(before as i64)..).map(source))?;
            result = result.index_select(axis as isize, &sources)?;
        }
        Ok(result)
    }

    /// The lower triangle of the last two axes, with zeros above it. `diagonal` 0 is the main diagonal, and a positive
    /// one lies above that.
    pub fn tril(&self, diagonal: isize) -> Result<Tensor> {
        let [rows, columns] = self.diagonal_coordinates("tril", diagonal)?;
        columns.le(rows)?.where_cond(self, 0)
    }

    /// The upper triangle of the last two axes, with zeros below it. `diagonal` 0 is the main diagonal, and a positive
    /// one lies above that.
    pub fn triu(&self, diagonal: isize) -> Result<Tensor> {
        let [rows, columns] = self.diagonal_coordinates("triu", diagonal)?;
        columns.ge(rows)?.where_cond(self, 0)
    }

    /// For each element, the column where the diagonal crosses its row, and its own column.
    fn diagonal_coordinates(&self, op: &str, diagonal: isize) -> Result<[Tensor; 2]> {
        let &[.., rows, columns] = self.shape() else {
            return Err(error!(Shape, "{op}: needs at least 2 axes, and the shape is {:?}", self.shape()));
        };
        let first = diagonal.clamp(-(rows as isize), columns as isize);
        let positions =
            |start: isize, count: usize| Tensor::arange(start, start + count as isize, 1, DType::I32, self.device());
        Ok([positions(first, rows)?.unsqueeze(1)?, positions(0, columns)?.broadcast_to(self.shape())?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    #[test]
    fn joining_and_padding_keep_channels_last_and_the_values() -> Result<()> {
        let image = Tensor::rand([2, 5, 4, 3], 1, &Device::cpu())?.permute([0, 3, 1, 2])?;
        let works: [fn(&Tensor) -> Result<Tensor>; 3] = [
            |x| Tensor::concat(&[x, &x.neg()?], 1),
            |x| Tensor::concat(&[x, x], 3),
            |x| x.pad(&[(0, 0), (0, 1), (1, 2), (2, 1)], PadMode::constant(7)),
        ];
        for work in works {
            let result = work(&image)?;
            assert!(result.with_channels_last().is_some_and(|pixels| pixels.layout().is_contiguous()));
            assert_eq!(result.to_vec::<f32>()?, work(&image.contiguous()?)?.to_vec::<f32>()?);
        }
        Ok(())
    }
}

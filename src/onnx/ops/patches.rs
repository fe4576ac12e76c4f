//! `Col2Im` and `DeformConv`, which work on an image as the list of the patches under a sliding window.

use super::arguments::{dimensions, expect_shape, sizes_from};
use super::conv::Convolution;
use super::grid_sample::GridSample;
use super::tables::{along, table, volume};
use super::window::Window;
use super::{Operator, SAME, Schema};
use crate::error::ensure;
use crate::layout::checked_shape;
use crate::onnx::attributes::Attributes;
use crate::op::WindowAxis;
use crate::{Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[("Col2Im", 3..=3, SAME, col2im), ("DeformConv", 3..=5, SAME, deform_conv)];

/// The number of windows along each axis of an image of these sizes.
fn window_counts(op: &str, window_axes: &[WindowAxis], sizes: &[usize]) -> Result<Vec<usize>> {
    window_axes.iter().zip(sizes).map(|(geometry, &size)| geometry.output_size(op, size, false)).collect()
}

/// Each pixel is the sum of the taps that fall on it. The sum is separable, so it is taken along one axis at a time.
fn col2im(attributes: &Attributes, _: u32) -> Result<Operator> {
    let window = Window::parse(attributes)?;
    let operator = Operator::new(move |call| {
        let x = call.input(0)?;
        let [batch, rows, _] = dimensions(x, "an input of [batch, channels * taps, windows]")?;
        let (sizes, kernel) =
            (sizes_from(1, "image_shape", &call.ints(1)?)?, sizes_from(1, "block_shape", &call.ints(2)?)?);
        let channels = rows / volume(&checked_shape("col2im", &kernel)?);
        let image =
            Tensor::zeros([], x.dtype(), call.device)?.broadcast_to([&[batch, channels], &sizes[..]].concat())?;
        let window_axes = window.axes(&image, &kernel)?;
        let windows = window_counts("col2im", &window_axes, &sizes)?;
        expect_shape("input", x, &[batch, channels * volume(&kernel), volume(&checked_shape("col2im", &windows)?)])?;

        let mut sums = x.widened()?;
        for (axis, geometry) in window_axes.iter().enumerate() {
            let (size, taps, count) = (sizes[axis], geometry.kernel, windows[axis]);
            // For a pixel and a tap, the position of that tap of the window that puts it on the pixel.
            let source = |at: usize| {
                let start = (at / taps + geometry.padding[0]).checked_sub(at % taps * geometry.dilation)?;
                let window = start / geometry.stride;
                (start.is_multiple_of(geometry.stride) && window < count).then_some((at % taps * count + window) as u32)
            };
            let (middle, later) = (volume(&kernel[axis + 1..]) * volume(&sizes[..axis]), volume(&windows[axis + 1..]));
            let by_tap = sums.reshape([batch * channels, taps, middle, count, later])?.transpose(1, 2)?;
            let terms = by_tap.reshape([batch * channels * middle, taps * count, later])?;
            let positions = table(size * taps, call.device, |at| source(at).unwrap_or(0))?.reshape([size, taps])?;
            let exists = table(size * taps, call.device, |at| source(at).is_some())?.reshape([size, taps, 1])?;
            sums = exists.where_cond(terms.index_select(1, &positions)?, 0)?.sum(2)?;
        }
        sums.reshape(image.shape())?.cast(x.dtype())
    });
    Ok(operator.host_inputs(&[1, 2]).grows())
}

/// Samples each tap of each window at its own offset, and multiplies the filters by those patches.
fn deform_conv(attributes: &Attributes, _: u32) -> Result<Operator> {
    let (conv, offset_groups) = (Convolution::parse(attributes)?, attributes.count("offset_group")?.unwrap_or(1));
    let operator = Operator::new(move |call| {
        let (x, weight, offsets) = (call.input(0)?, call.input(1)?, call.input(2)?);
        let window_axes = conv.window_axes(x, weight, false)?;
        let (batch, channels, sizes, kernel) = (x.shape()[0], x.shape()[1], &x.shape()[2..], &weight.shape()[2..]);
        ensure!(
            channels.is_multiple_of(offset_groups),
            Shape,
            "{channels} channels are not {offset_groups} offset groups"
        );
        let windows = window_counts("deform_conv", &window_axes, sizes)?;
        let with_windows = |outer: &[usize]| [outer, &windows].concat();
        let (taps, axes, planes) = (volume(kernel), sizes.len(), batch * offset_groups);
        expect_shape("offset", offsets, &with_windows(&[batch, (offset_groups * taps).saturating_mul(axes)]))?;
        let (places, offsets) = (volume(&windows), offsets.reshape(with_windows(&[planes, taps, axes]))?.widened()?);

        let coordinate = |(axis, geometry): (usize, &WindowAxis)| {
            let tap = |at: usize| (at / volume(&kernel[axis + 1..]) % kernel[axis] * geometry.dilation) as f32;
            let start = |window: usize| (window * geometry.stride) as f32 - geometry.padding[0] as f32;
            let starts = along(&table(windows[axis], call.device, start)?, 2 + axis, 2 + axes)?;
            let regular = starts.add(along(&table(taps, call.device, tap)?, 1, 2 + axes)?)?.cast(offsets.dtype())?;
            offsets.narrow(2, axis, 1)?.squeeze(2)?.add(regular)?.reshape([planes, 1, taps * places])
        };
        let coordinates = window_axes.iter().enumerate().map(coordinate).collect::<Result<Vec<_>>>()?;
        let by_group = x.reshape([&[planes, channels / offset_groups], sizes].concat())?;
        let mut patches = GridSample::LINEAR_WITH_ZEROS.sample(&by_group, &coordinates)?;
        if let Some(mask) = call.optional(4) {
            expect_shape("mask", mask, &with_windows(&[batch, offset_groups * taps]))?;
            patches = patches.mul(mask.reshape([planes, 1, taps * places])?.widened()?)?;
        }

        let (filters, inner) = (weight.shape()[0], weight.shape()[1] * taps);
        let matrices = weight.reshape([conv.groups, filters / conv.groups, inner])?.widened()?;
        let product = matrices.matmul(&patches.reshape([batch, conv.groups, inner, places])?)?;
        let mut y = product.reshape(with_windows(&[batch, filters]))?;
        if let Some(bias) = call.optional(3) {
            expect_shape("B", bias, &[filters])?;
            y = y.add(along(bias, 1, x.rank())?.widened()?)?;
        }
        y.cast(x.dtype())
    });
    Ok(operator.grows())
}

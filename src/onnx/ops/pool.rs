//! Average, max and Lp pooling, over windows or over whole channels, and the inverse of max pooling.

use std::ops::Range;

use super::arguments::{expect_rank_from, expect_shape, signed, sizes_from};
use super::arithmetic::{rounded_once, unary};
use super::tables::{positions, table, volume};
use super::window::{AutoPad, Window, span};
use super::{Operator, SAME, Schema, WITH_INDICES};
use crate::error::ensure;
use crate::layout::checked_shape;
use crate::onnx::attributes::Attributes;
use crate::op::{Pooling, WindowAxis};
use crate::{Axes, DType, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("AveragePool", 1..=1, SAME, average_pool),
    ("GlobalAveragePool", 1..=1, SAME, |_, _| unary(|x| over_channels(x, Tensor::mean))),
    ("GlobalLpPool", 1..=1, SAME, |attributes, _| lp_pool(attributes, |powers| over_channels(powers, Tensor::sum))),
    ("GlobalMaxPool", 1..=1, SAME, |_, _| unary(|x| over_channels(x, Tensor::max))),
    ("LpPool", 1..=1, SAME, |attributes, _| {
        let (window, ceil) = parse_window(attributes)?;
        Ok(lp_pool(attributes, move |powers| window_sums(powers, &window, ceil))?.grows())
    }),
    ("MaxPool", 1..=1, WITH_INDICES, max_pool),
    ("MaxUnpool", 2..=3, SAME, max_unpool),
];

fn over_channels(x: &Tensor, op: fn(&Tensor, Axes) -> Result<Tensor>) -> Result<Tensor> {
    expect_rank_from(3, x).and_then(|()| op(x, Axes::keep(signed(2..x.rank()))))
}

/// The window, and whether the output size is rounded up. With `auto_pad`, ONNX's formulas ignore `ceil_mode`.
fn parse_window(attributes: &Attributes) -> Result<(Window, bool)> {
    attributes.required("kernel_shape", Attributes::ints)?;
    let window = Window::parse(attributes)?;
    let ceil = attributes.flag_or("ceil_mode", false)? && window.auto_pad == AutoPad::NotSet;
    Ok((window, ceil))
}

fn average_pool(attributes: &Attributes, _: u32) -> Result<Operator> {
    let (window, ceil) = parse_window(attributes)?;
    let pooling = Pooling::Average { count_padding: attributes.flag_or("count_include_pad", false)? };
    Ok(unary(move |x| x.pool("avg_pool", window.axes(x, &window.kernel)?, pooling, ceil))?.grows())
}

/// The root of the sums that `sum` takes of `|x|ᵖ`.
fn lp_pool(
    attributes: &Attributes,
    sum: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Operator> {
    let p = attributes.count("p")?.unwrap_or(2) as f64;
    unary(move |x| rounded_once(x, |x| sum(&x.abs()?.pow(p)?)?.pow(p.recip())))
}

/// The sum of each window, as its mean times its taps.
fn window_sums(x: &Tensor, window: &Window, ceil: bool) -> Result<Tensor> {
    let mut window_axes = window.axes(x, &window.kernel)?;
    // A mean would not count the taps that rounding the size up leaves beyond the padding, so they become padding too.
    for (geometry, &size) in window_axes.iter_mut().zip(&x.shape()[2..]) {
        let covered = span(*geometry, geometry.output_size("lp_pool", size, ceil)?);
        geometry.padding[1] = geometry.padding[1].max(covered.saturating_sub(geometry.padding[0] + size));
    }
    let taps: f64 = window.kernel.iter().map(|&taps| taps as f64).product();
    x.pool("lp_pool", window_axes, Pooling::Average { count_padding: true }, false)?.mul(taps)
}

/// Puts each element at its flat index in a tensor of zeros.
fn max_unpool(attributes: &Attributes, _: u32) -> Result<Operator> {
    attributes.required("kernel_shape", Attributes::ints)?;
    let window = Window::parse(attributes)?;
    let operator = Operator::new(move |call| {
        let (x, indices) = (call.input(0)?, call.input(1)?);
        expect_shape("I", indices, x.shape())?;
        let mut shape = x.shape().to_vec();
        for (geometry, size) in window.axes(x, &window.kernel)?.into_iter().zip(shape.iter_mut().skip(2)) {
            *size = span(geometry, *size).saturating_sub(geometry.padding[0] + geometry.padding[1]);
        }
        if call.optional(2).is_some() {
            shape = sizes_from(0, "output_shape", &call.ints(2)?)?;
        }
        let zeros = Tensor::zeros([volume(&checked_shape("max_unpool", &shape)?)], x.dtype(), call.device)?;
        zeros.scatter(0, &indices.reshape([x.len()])?, &x.reshape([x.len()])?)?.reshape(shape)
    });
    Ok(operator.host_inputs(&[2]).grows())
}

fn max_pool(attributes: &Attributes, _: u32) -> Result<Operator> {
    let (window, ceil) = parse_window(attributes)?;
    let by_columns = attributes.flag_or("storage_order", false)?;
    let operator = Operator::many(move |call| {
        let x = call.input(0)?;
        let window_axes = window.axes(x, &window.kernel)?;
        let maxima = x.pool("max_pool", &window_axes, Pooling::Max, ceil)?;
        for (axis, geometry) in window_axes.iter().enumerate().filter(|(_, geometry)| geometry.padding != [0, 0]) {
            ensure!(
                (0..maxima.shape()[2 + axis])
                    .all(|window| !taps_inside(geometry, x.shape()[2 + axis], window).is_empty()),
                InvalidArgument,
                "with the pads {:?}, a window holds only padding and so has no greatest element",
                geometry.padding
            );
        }
        let indices = (call.outputs > 1).then(|| indices_of_maxima(x, &window_axes, maxima.shape(), by_columns));
        [Ok(maxima)].into_iter().chain(indices).collect()
    });
    Ok(operator.grows())
}

/// The taps of window number `window` that fall inside an axis of `size`, and not in its padding.
fn taps_inside(geometry: &WindowAxis, size: usize, window: usize) -> Range<usize> {
    let taps_before = |limit: usize| limit.saturating_sub(window * geometry.stride).div_ceil(geometry.dilation);
    taps_before(geometry.padding[0])..taps_before(geometry.padding[0] + size).min(geometry.kernel)
}

/// `MaxPool`'s second output: for each window, the flat index in `x` of its first greatest element.
fn indices_of_maxima(x: &Tensor, window_axes: &[WindowAxis], shape: &[usize], by_columns: bool) -> Result<Tensor> {
    let (planes, plane_len) = (volume(&x.shape()[..2]), volume(&x.shape()[2..]));
    let taps = |by_columns| taps_of_windows(x, window_axes, &shape[2..], by_columns);
    let windows = x.reshape([planes, plane_len])?.index_select(1, &taps(false)?)?;
    let within = taps(by_columns)?.broadcast_to(windows.shape())?.gather(2, &windows.argmax(2)?.unsqueeze(2)?)?;
    let starts = positions(planes, x.device())?.mul(plane_len)?.reshape([planes, 1, 1])?;
    within.cast(DType::I64)?.add(starts)?.reshape(shape)
}

/// A `[windows, taps]` table of each tap's offset within one channel. A tap in the padding repeats the nearest tap that
/// is inside, which cannot change the maximum.
fn taps_of_windows(x: &Tensor, window_axes: &[WindowAxis], windows: &[usize], by_columns: bool) -> Result<Tensor> {
    let (sizes, kernel) = (&x.shape()[2..], window_axes.iter().map(|geometry| geometry.kernel).collect::<Vec<_>>());
    checked_shape("max_pool", &[windows, &kernel].concat())?;
    let mut offsets = Tensor::zeros([], DType::I32, x.device())?;
    for (axis, geometry) in window_axes.iter().enumerate() {
        let stride = volume(if by_columns { &sizes[..axis] } else { &sizes[axis + 1..] });
        let offset = |at: usize| {
            let (window, tap) = (at / geometry.kernel, at % geometry.kernel);
            let inside = taps_inside(geometry, sizes[axis], window);
            let tap = tap.clamp(inside.start, inside.end - 1);
            ((window * geometry.stride + tap * geometry.dilation - geometry.padding[0]) * stride) as i32
        };
        let mut shape = vec![1; 2 * window_axes.len()];
        (shape[axis], shape[window_axes.len() + axis]) = (windows[axis], geometry.kernel);
        offsets = offsets.add(table(volume(&shape), x.device(), offset)?.reshape(shape)?)?;
    }
    offsets.reshape([volume(windows), volume(&kernel)])
}

//! Average and max pooling, over windows or over whole channels.

use std::ops::Range;

use super::arguments::{expect_rank_from, signed};
use super::arithmetic::unary;
use super::tables::{positions, table, volume};
use super::window::{AutoPad, Window};
use super::{Operator, SAME, Schema, WITH_INDICES};
use crate::error::ensure;
use crate::layout::checked_shape;
use crate::onnx::attributes::Attributes;
use crate::op::{Pooling, WindowAxis};
use crate::{Axes, DType, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("AveragePool", 1..=1, SAME, average_pool),
    ("GlobalAveragePool", 1..=1, SAME, |_, _| global(Tensor::mean)),
    ("GlobalMaxPool", 1..=1, SAME, |_, _| global(Tensor::max)),
    ("MaxPool", 1..=1, WITH_INDICES, max_pool),
];

fn global(op: fn(&Tensor, Axes) -> Result<Tensor>) -> Result<Operator> {
    unary(move |x| expect_rank_from(3, x).and_then(|()| op(x, Axes::keep(signed(2..x.rank())))))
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

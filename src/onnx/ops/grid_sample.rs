//! `AffineGrid`, and `GridSample` as a weighted sum of gathers. Along each spatial axis a sample has 1, 2 or 4 taps, for the modes
//! nearest, linear and cubic. There is one gather for each combination of a tap from every axis.

use super::arguments::{expect_rank_from, expect_shape, sizes_from};
use super::arithmetic::as_exact_float;
use super::tables::{along, volume};
use super::{OpCall, Operator, SAME, Schema};
use crate::error::ensure;
use crate::onnx::attributes::Attributes;
use crate::{DType, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("AffineGrid", 2..=2, SAME, affine_grid),
    ("GridSample", 2..=2, SAME, |attributes, opset| {
        GridSample::parse(attributes, opset).map(|sampler| Operator::new(move |call| sampler.run(call)))
    }),
];

/// Applies each of a batch of affine maps to the coordinates of every pixel, which run from -1 to 1.
fn affine_grid(attributes: &Attributes, _: u32) -> Result<Operator> {
    let align_corners = attributes.flag_or("align_corners", false)?;
    let operator = Operator::new(move |call| {
        let (theta, shape) = (call.input(0)?, sizes_from(0, "size", &call.ints(1)?)?);
        ensure!(matches!(shape.len(), 4 | 5), Shape, "`size` is {shape:?}, and must have 2 or 3 spatial axes");
        let (batch, sizes, axes) = (shape[0], &shape[2..], shape.len() - 2);
        expect_shape("theta", theta, &[batch, axes, axes + 1])?;
        let column = |at| theta.narrow(2, at, 1)?.reshape([&[batch], &vec![1; axes][..], &[axes]].concat())?.widened();
        let mut grid = column(axes)?;
        for (axis, &size) in sizes.iter().enumerate() {
            // A single pixel has no corners to align, and lies at 0, as in PyTorch.
            let (first, span) = if align_corners && size > 1 { (0.0, size - 1) } else { (0.5, size.max(1)) };
            let pixels = Tensor::arange(0, size, 1, grid.dtype(), call.device)?;
            let coordinates = along(&pixels, 1 + axis, axes + 2)?.add(first)?.mul(2.0 / span as f64)?.sub(1)?;
            // A map lists the last axis first.
            grid = grid.add(coordinates.mul(column(axes - 1 - axis)?)?)?;
        }
        grid.cast(theta.dtype())
    });
    Ok(operator.host_inputs(&[1]).grows())
}

/// The `a` of Keys' cubic convolution kernel, which the specification fixes.
const CUBIC_COEFFICIENT: f64 = -0.75;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Linear,
    Nearest,
    Cubic,
}

#[derive(Clone, Copy, PartialEq)]
enum Padding {
    Zeros,
    Border,
    Reflection,
}

pub(super) struct GridSample {
    mode: Mode,
    padding: Padding,
    align_corners: bool,
}

/// One of the input elements that contribute to each sample. Each tensor is `[batch, 1, samples]`.
#[derive(Clone)]
struct Tap {
    /// The element's offset within one channel of the input. It is clamped, so it is always in range.
    offset: Tensor,
    weight: Tensor,
    is_inside: Tensor,
}

impl Tap {
    /// Combines this tap with one along another axis.
    fn and(&self, other: &Self) -> Result<Self> {
        let (offset, weight) = (self.offset.add(&other.offset)?, self.weight.mul(&other.weight)?);
        Ok(Self { offset, weight, is_inside: self.is_inside.and(&other.is_inside)? })
    }
}

impl GridSample {
    pub const LINEAR_WITH_ZEROS: Self = Self { mode: Mode::Linear, padding: Padding::Zeros, align_corners: true };

    fn parse(attributes: &Attributes, opset: u32) -> Result<Self> {
        let [linear, cubic] = if opset < 20 { ["bilinear", "bicubic"] } else { ["linear", "cubic"] };
        let paddings = [("zeros", Padding::Zeros), ("border", Padding::Border), ("reflection", Padding::Reflection)];
        Ok(Self {
            mode: attributes
                .choice("mode", &[(linear, Mode::Linear), ("nearest", Mode::Nearest), (cubic, Mode::Cubic)])?,
            padding: attributes.choice("padding_mode", &paddings)?,
            align_corners: attributes.flag_or("align_corners", false)?,
        })
    }

    fn run(&self, call: &OpCall) -> Result<Tensor> {
        let (x, grid) = (call.input(0)?, call.input(1)?);
        expect_rank_from(3, x)?;
        let (batch, channels, sizes) = (x.shape()[0], x.shape()[1], &x.shape()[2..]);
        ensure!(
            grid.rank() == x.rank() && [grid.shape()[0], grid.shape()[x.rank() - 1]] == [batch, sizes.len()],
            Shape,
            "the grid {:?} does not fit {:?}; it must be [batch, ..., one coordinate for each spatial axis]",
            grid.shape(),
            x.shape()
        );
        let places = &grid.shape()[1..x.rank() - 1];
        let values = if self.mode == Mode::Nearest { x.clone() } else { as_exact_float(x)? };
        // The weights come from the coordinates, and must be as precise as the values that they multiply.
        let precision = if values.dtype() == DType::F64 { DType::F64 } else { grid.dtype().widened() };
        let grid = grid.reshape([batch, 1, volume(places), sizes.len()])?;
        let source = |axis: usize| {
            // The grid lists the last axis first.
            let coordinate = grid.narrow(3, sizes.len() - 1 - axis, 1)?.squeeze(3)?.cast(precision)?;
            let (edge, span) = self.extent(sizes[axis]);
            coordinate.add(1)?.mul(span / 2.0)?.add(edge)?.eval()
        };
        let sum = self.sample(&values, &(0..sizes.len()).map(source).collect::<Result<Vec<_>>>()?)?;
        let sum = if values.dtype() == x.dtype() { sum } else { sum.round()? };
        sum.cast(x.dtype())?.reshape([&[batch, channels], places].concat())
    }

    /// The pixel coordinate that -1 stands for along an axis of `size`, and the distance from there to that of 1.
    fn extent(&self, size: usize) -> (f64, f64) {
        if self.align_corners { (0.0, size as f64 - 1.0) } else { (-0.5, size as f64) }
    }

    /// Samples `values` of `[batch, channels, ..]`, and gives `[batch, channels, samples]`. `sources` has the pixel
    /// coordinates along each spatial axis, as `[batch, 1, samples]`. Interpolating a half type gives F32.
    pub fn sample(&self, values: &Tensor, sources: &[Tensor]) -> Result<Tensor> {
        let (batch, channels, sizes) = (values.shape()[0], values.shape()[1], &values.shape()[2..]);
        ensure!(
            !sizes.contains(&0),
            Shape,
            "{:?} has an empty spatial axis, so there is nothing to sample",
            values.shape()
        );
        let taps_along = |axis: usize| self.taps(&sources[axis], sizes[axis], volume(&sizes[axis + 1..]));
        let mut taps = taps_along(0)?;
        for axis in 1..sizes.len() {
            let further = taps_along(axis)?;
            taps = taps.iter().flat_map(|tap| further.iter().map(|other| tap.and(other))).collect::<Result<_>>()?;
        }

        let (planes, shape) =
            (values.reshape([batch, channels, volume(sizes)])?, [batch, channels, sources[0].shape()[2]]);
        let term = |tap: &Tap| {
            let mut value = planes.gather(2, &tap.offset.broadcast_to(shape)?)?;
            if self.mode != Mode::Nearest {
                value = value.widened()?.mul(tap.weight.cast(value.dtype().widened())?)?;
            }
            if self.padding == Padding::Zeros { tap.is_inside.where_cond(value, 0) } else { Ok(value) }
        };
        taps[1..].iter().try_fold(term(&taps[0])?, |sum, tap| sum.add(term(tap)?))
    }

    /// The taps along an axis that has this `size` and `stride`, for these pixel coordinates.
    fn taps(&self, source: &Tensor, size: usize, stride: usize) -> Result<Vec<Tap>> {
        let (last, (edge, span)) = (size as f64 - 1.0, self.extent(size));
        let (base, shifts) = match self.mode {
            Mode::Nearest => (source.round()?, 0..=0),
            Mode::Linear => (source.floor()?, 0..=1),
            Mode::Cubic => (source.floor()?, -1..=2),
        };
        let tap = |shift: i32| {
            let mut position = base.add(shift)?;
            let (a, distance) = (CUBIC_COEFFICIENT, source.sub(&base)?.sub(shift)?.abs()?);
            let weight = match (self.mode, shift) {
                (Mode::Cubic, 0 | 1) => distance.mul(a + 2.0)?.sub(a + 3.0)?.mul(&distance)?.mul(&distance)?.add(1)?,
                (Mode::Cubic, _) => distance.sub(5)?.mul(&distance)?.add(8)?.mul(&distance)?.sub(4)?.mul(a)?,
                _ => (1 - distance)?,
            };
            let is_inside = position.ge(0)?.and(position.le(last)?)?;
            if self.padding == Padding::Reflection && span > 0.0 {
                let from_far_edge = position.sub(edge)?.abs()?.rem(2.0 * span)?.sub(span)?.abs()?;
                position = (edge + span - from_far_edge)?;
            }
            let offset = position.cast(DType::I32)?.clamp(0, size - 1)?.mul(stride)?;
            // Many combinations use this tap, so it is evaluated here, once.
            Ok(Tap { offset: offset.eval()?, weight: weight.eval()?, is_inside })
        };
        shifts.map(tap).collect()
    }
}

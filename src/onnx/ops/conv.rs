//! Convolution and transposed convolution.

use super::arguments::expect_shape;
use super::tables::along;
use super::window::{Window, one_for_each, span};
use super::{Operator, SAME, Schema};
use crate::error::ensure;
use crate::onnx::attributes::Attributes;
use crate::op::{Epilogue, WindowAxis};
use crate::{PadMode, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[("Conv", 2..=3, SAME, conv), ("ConvTranspose", 2..=3, SAME, conv_transpose)];

/// The attributes of a `Conv`.
#[derive(Clone)]
pub(in crate::onnx) struct Convolution {
    window: Window,
    pub groups: usize,
}

impl Convolution {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        Ok(Self { window: Window::parse(attributes)?, groups: attributes.count("group")?.unwrap_or(1) })
    }

    /// The epilogue's residual must have the result's shape.
    pub fn run(&self, x: &Tensor, weight: &Tensor, epilogue: Epilogue<&Tensor>) -> Result<Tensor> {
        x.conv_general("conv", weight, self.window_axes(x, weight, false)?, self.groups, None, epilogue)
    }

    /// The window of each spatial axis. It also checks that the channels of the weight fit those of the input.
    pub fn window_axes(&self, x: &Tensor, weight: &Tensor, transposed: bool) -> Result<Vec<WindowAxis>> {
        let (filters, groups) = (weight.shape(), self.groups);
        let window_axes = self.window.axes(x, filters.get(2..).unwrap_or_default())?;
        ensure!(
            filters[0].is_multiple_of(groups)
                && x.shape()[1] == if transposed { filters[0] } else { filters[1] * groups },
            Shape,
            "the channels of the weight {filters:?} do not fit those of the input {:?} in {groups} groups",
            x.shape()
        );
        Ok(window_axes)
    }
}

fn conv(attributes: &Attributes, _: u32) -> Result<Operator> {
    let conv = Convolution::parse(attributes)?;
    let operator = Operator::new(move |call| {
        conv.run(call.input(0)?, call.input(1)?, Epilogue { bias: call.optional(2), ..Epilogue::NONE })
    });
    Ok(operator.grows())
}

fn conv_transpose(attributes: &Attributes, _: u32) -> Result<Operator> {
    let conv = Convolution::parse(attributes)?;
    let (output_padding, output_shape) = (attributes.sizes("output_padding", 0)?, attributes.sizes("output_shape", 1)?);
    let operator = Operator::new(move |call| {
        let (x, weight, bias) = (call.input(0)?, call.input(1)?, call.optional(2));
        let (mut window_axes, auto_pad) = (conv.window_axes(x, weight, true)?, conv.window.auto_pad);
        let extra = one_for_each("output_padding", &output_padding, window_axes.len(), 0)?;
        // Some exporters list the batch and the channels too.
        let asked = &output_shape[if output_shape.len() == x.rank() { 2 } else { 0 }..];
        one_for_each("output_shape", asked, window_axes.len(), 0)?;

        // The requested output may be larger than what the windows cover. The extra positions are zeros, plus the bias.
        let mut beyond = vec![(0, 0); x.rank()];
        for (axis, geometry) in window_axes.iter_mut().enumerate() {
            let size = x.shape()[2 + axis];
            if let Some(wanted) = asked.get(axis).copied().or(auto_pad.is_same().then_some(size * geometry.stride)) {
                let whole = span(*geometry, size) + extra[axis];
                geometry.padding = auto_pad.share(whole.saturating_sub(wanted));
                beyond[2 + axis].1 = wanted.saturating_sub(whole);
            }
        }
        let convolve = |bias| {
            let epilogue = Epilogue { bias, ..Epilogue::NONE };
            x.conv_general("conv_transpose", weight, window_axes, conv.groups, Some(&extra), epilogue)
        };
        if beyond.iter().all(|&widths| widths == (0, 0)) {
            return convolve(bias);
        }
        let padded = convolve(None)?.pad(&beyond, PadMode::constant(0))?;
        let Some(bias) = bias else { return Ok(padded) };
        expect_shape("bias", bias, &padded.shape()[1..2])?;
        padded.add(along(bias, 1, x.rank())?)
    });
    Ok(operator.grows())
}

//! The attributes that convolution and pooling share: where a window lies, and how the input is padded.

use crate::error::ensure;
use crate::onnx::attributes::Attributes;
use crate::op::WindowAxis;
use crate::{Result, Tensor};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AutoPad {
    NotSet,
    Valid,
    /// If the total padding is odd, the extra position goes at the end. With `SameLower` it goes at the start.
    SameUpper,
    SameLower,
}

impl AutoPad {
    pub fn is_same(self) -> bool {
        matches!(self, Self::SameUpper | Self::SameLower)
    }

    /// Splits a total padding into the parts before and after the axis.
    pub fn share(self, total: usize) -> [usize; 2] {
        if self == Self::SameUpper { [total / 2, total.div_ceil(2)] } else { [total.div_ceil(2), total / 2] }
    }
}

/// The window attributes of a node. An empty list means the default along every axis.
#[derive(Clone)]
pub(super) struct Window {
    pub kernel: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Vec<usize>,
    pub auto_pad: AutoPad,
}

impl Window {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        let list = |name, least| attributes.sizes(name, least);
        let choices = [
            ("NOTSET", AutoPad::NotSet),
            ("VALID", AutoPad::Valid),
            ("SAME_UPPER", AutoPad::SameUpper),
            ("SAME_LOWER", AutoPad::SameLower),
        ];
        let (auto_pad, pads) = (attributes.choice("auto_pad", &choices)?, list("pads", 0)?);
        ensure!(
            auto_pad == AutoPad::NotSet || pads.iter().all(|&pad| pad == 0),
            Format,
            "it takes `auto_pad` or `pads`, not both"
        );
        let (kernel, strides, dilations) = (list("kernel_shape", 1)?, list("strides", 1)?, list("dilations", 1)?);
        Ok(Self { kernel, strides, dilations, pads, auto_pad })
    }

    /// The window's geometry along each spatial axis of `x`, for a kernel of this shape. It resolves `auto_pad`.
    pub fn axes(&self, x: &Tensor, kernel: &[usize]) -> Result<Vec<WindowAxis>> {
        let axes = kernel.len();
        ensure!(
            x.rank() == axes + 2 && axes > 0,
            Shape,
            "the kernel {kernel:?} does not fit {:?}, which must be [batch, channels] and one axis for each of its own",
            x.shape()
        );
        ensure!(axes <= 3, Unsupported, "the kernel {kernel:?} has {axes} axes, and the most is 3");
        ensure!(
            self.kernel.is_empty() || self.kernel == kernel,
            Shape,
            "`kernel_shape` is {:?}, and the weight's kernel is {kernel:?}",
            self.kernel
        );
        let strides = one_for_each("strides", &self.strides, axes, 1)?;
        let dilations = one_for_each("dilations", &self.dilations, axes, 1)?;
        let pads = one_for_each("pads", &self.pads, 2 * axes, 0)?;
        let geometry = |axis: usize| {
            let (size, stride, padding) = (x.shape()[2 + axis], strides[axis], [pads[axis], pads[axes + axis]]);
            let mut geometry = WindowAxis { kernel: kernel[axis], stride, dilation: dilations[axis], padding };
            if self.auto_pad.is_same() {
                geometry.padding = self.auto_pad.share(span(geometry, size.div_ceil(stride)).saturating_sub(size));
            }
            geometry
        };
        Ok((0..axes).map(geometry).collect())
    }
}

/// The number of input positions that this many consecutive windows span.
pub(super) fn span(geometry: WindowAxis, windows: usize) -> usize {
    windows.saturating_sub(1) * geometry.stride + geometry.kernel.saturating_sub(1) * geometry.dilation + 1
}

/// Checks that a list has `len` numbers. An empty list gives `len` copies of the default.
pub(super) fn one_for_each(name: &str, list: &[usize], len: usize, default: usize) -> Result<Vec<usize>> {
    ensure!(list.is_empty() || list.len() == len, Shape, "`{name}` is {list:?}, and must have {len} numbers");
    Ok(if list.is_empty() { vec![default; len] } else { list.to_vec() })
}

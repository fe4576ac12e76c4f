//! Runs a convolution with one of two kernels: the channels-last one (NHWC), or the planar one (NCHW), in which each
//! channel of an image is a plane of its own. The op's output layout decides which.

use super::call::TunedOp;
use super::weights::filters_view;
use crate::backend::cpu::tuned::conv::{Axis, Convolution, Geometry, planar};
use crate::backend::cpu::tuned::matmul::{Activation, Epilogue, Operands, Product};
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::backend::cpu::tuned::simd::MAX_LANES;
use crate::layout::Layout;
use crate::op::{self, Kind, Op};
use crate::{DType, Result};

/// Whether a convolution should be given a channels-last output. It should if the channels-last kernel can run it,
/// unless a group has too few filters to fill a SIMD vector and the planar kernel suits the input.
pub(crate) fn prefers_channels_last(op: &Op) -> bool {
    let Kind::Conv(family) = &op.kind else { return false };
    let x = &op.inputs[0];
    let is_handled = x.dtype.widened() == DType::F32
        && op.inputs.iter().chain(&op.outputs).all(|spec| !spec.layout.is_empty())
        && family.epilogue.activation.is_none_or(|function| Activation::named(function.name).is_some());
    if !is_handled {
        return false;
    }
    let geometry = geometry(family, &x.layout, &op.outputs[0].layout);
    let has_planes = x.layout.shape[1] == 1 || x.layout.strides[1] != 1;
    let is_planar = geometry.filters < MAX_LANES
        && (has_planes || geometry.channels == 1 && !geometry.is_depthwise())
        && x.dtype == DType::F32
        && geometry.is_flat()
        && !geometry.transposed;
    !is_planar && geometry.can_be_padded()
}

/// The convolution's sizes, with leading axes of size 1 added so that there are always three spatial axes.
fn geometry(family: &op::Conv, x: &Layout, output: &Layout) -> Geometry {
    let axis = |index: usize| {
        let (window, size) = (family.window_axes[index], output.shape[2 + index]);
        Axis {
            input: x.shape[2 + index],
            output: size,
            taps: window.kernel,
            stride: if size == 1 && !family.transposed { 1 } else { window.stride },
            dilation: window.dilation,
            padding: window.padding[0],
            input_stride: x.strides[2 + index],
        }
    };
    Geometry {
        images: x.shape[0],
        groups: family.groups,
        channels: x.shape[1] / family.groups,
        filters: output.shape[1] / family.groups,
        axes: [0, 1, 2].map(|at| (at + family.window_axes.len()).checked_sub(3).map_or(Axis::SINGLE, axis)),
        transposed: family.transposed,
    }
}

/// The same memory, read as dense rows of `len` elements.
fn with_rows_of(matrix: Matrix, len: usize) -> Matrix {
    Matrix { row_stride: len as isize, column_stride: 1, ..matrix }
}

impl TunedOp<'_> {
    pub fn conv(&self, family: &op::Conv) -> Option<Result<()>> {
        let geometry = geometry(family, self.inputs[0].layout, self.output.layout);
        if family.channels_last {
            // An op that falls back from a GPU has the order that the GPU preferred.
            geometry.can_be_padded().then(|| self.conv_channels_last(family, geometry))?
        } else {
            self.conv_planar(family, geometry)
        }
    }

    fn conv_channels_last(&self, family: &op::Conv, geometry: Geometry) -> Option<Result<()>> {
        let (x, weight, filters) = (self.inputs[0], self.inputs[1], self.output.layout.shape[1]);
        let channel_stride = if x.layout.shape[1] == 1 { 1 } else { x.layout.strides[1] };
        let input = Matrix { row_stride: x.layout.strides[0], column_stride: channel_stride, ..x.first_matrix()? };
        let epilogue = self.epilogue(&family.epilogue)?;
        let epilogue = Epilogue { residual: epilogue.residual.map(|added| with_rows_of(added, filters)), ..epilogue };
        let view = filters_view(weight.layout, if geometry.is_depthwise() { 1 } else { geometry.groups });
        Some(self.in_f32(filters, |output| {
            let (weights, temporaries) = (self.panels(&view)?, &|bytes| self.temporary(bytes));
            let conv = Convolution { op: self.name, geometry, input, weights, epilogue, output, temporaries };
            // SAFETY: the geometry comes from the op's checked shapes, each view lies in its buffer, and the op makes the
            // output and the residual channels-last with no gaps.
            unsafe { conv.compute(self.engine) }
        }))
    }

    /// Computes one GEMM for each image and group, with the filters as rows and the output pixels as columns.
    fn conv_planar(&self, family: &op::Conv, geometry: Geometry) -> Option<Result<()>> {
        if !self.is_plain_f32() || !geometry.is_flat() || geometry.transposed {
            return None;
        }
        let Geometry { images: image_count, groups, channels, filters, axes: [_, axes @ ..], .. } = geometry;
        let (x, weight, pixels) = (self.inputs[0], self.inputs[1], geometry.pixels());
        let depth = weight.layout.len() / (groups * filters);
        let weights = with_rows_of(weight.first_matrix()?, depth);
        let images = Matrix { row_stride: x.layout.strides[1], ..x.first_matrix()? };
        let (epilogue, output) = (self.epilogue(&family.epilogue)?, self.target(pixels));
        let operands = |batch: usize| {
            let (image, group) = (batch / groups, batch % groups);
            Operands {
                left: weights.at(group * filters, 0),
                right: images.offset(image as isize * x.layout.strides[0]).at(group * channels, 0),
                epilogue: Epilogue {
                    bias: epilogue.bias.map(|bias| bias.transposed().at(group * filters, 0)),
                    residual: epilogue.residual.map(|residual| with_rows_of(residual, pixels).at(batch * filters, 0)),
                    ..epilogue
                },
                output: output.at(batch * filters, 0).matrix(),
            }
        };
        let batches = image_count * groups;
        let product = Product { op: self.name, batches, m: filters, n: pixels, k: depth, operands: &operands };
        // SAFETY: the product comes from the op's checked shapes, each view lies in its buffer, and an op that is not
        // channels-last has a contiguous weight and residual.
        Some(unsafe { planar::convolve(self.engine, &product, axes) })
    }
}

//! Calls the kernels of a convolution.

use super::call::Call;
use crate::backend::cpu::tuned::conv::{self, Axis};
use crate::backend::cpu::tuned::matmul::{Epilogue, Operands, Product};
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::{Result, op};

impl Call<'_> {
    pub fn conv(&self, family: &op::Conv) -> Option<Result<()>> {
        let (x, weight, shape) = (self.inputs[0], self.inputs[1], &self.output.layout.shape);
        let axis = |index: usize| {
            let (slide, output) = (family.slides[index], shape[2 + index]);
            Axis {
                input: x.layout.shape[2 + index],
                output,
                taps: slide.kernel,
                stride: if output == 1 { 1 } else { slide.stride },
                dilation: slide.dilation,
                padding: slide.padding[0],
                step: x.layout.strides[2 + index],
            }
        };
        let axes = match (family.transposed, family.slides.len()) {
            (false, 1) => [Axis::SINGLE, axis(0)],
            (false, 2) => [axis(0), axis(1)],
            _ => return None,
        };
        let (groups, pixels) = (family.groups, axes[0].output * axes[1].output);
        let (filters, depth) = (shape[1] / groups, weight.layout.len() / shape[1]);
        let with_rows_of = |matrix: Matrix, len: usize| Matrix { row_step: len as isize, column_step: 1, ..matrix };
        let weights = with_rows_of(weight.first_matrix()?, depth);
        let images = Matrix { row_step: x.layout.strides[1], ..x.first_matrix()? };
        let (epilogue, output) = (self.epilogue(&family.epilogue)?, self.target(pixels));
        let operands = |batch: usize| {
            let (image, group) = (batch / groups, batch % groups);
            Operands {
                left: weights.at(group * filters, 0),
                right: images.offset(image as isize * x.layout.strides[0]).at(group * weight.layout.shape[1], 0),
                epilogue: Epilogue {
                    bias: epilogue.bias.map(|bias| bias.transposed().at(group * filters, 0)),
                    residual: epilogue.residual.map(|residual| with_rows_of(residual, pixels).at(batch * filters, 0)),
                    ..epilogue
                },
                output: output.at(batch * filters, 0),
            }
        };
        let product = Product {
            op: self.name,
            batches: shape[0] * groups,
            rows: filters,
            columns: pixels,
            depth,
            operands: &operands,
        };
        // SAFETY: see `Call`. The weight and the residual are contiguous.
        Some(unsafe { conv::convolve(self.engine, &product, axes) })
    }
}

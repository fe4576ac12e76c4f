//! Turns a matmul op, float, integer or quantised, into a batch of products for the GEMM driver.

use super::call::{TunedOp, View};
use super::weights::{WEIGHT, matrix_view};
use crate::backend::PackFormat;
use crate::backend::cpu::tuned::matmul::float::{self, Right};
use crate::backend::cpu::tuned::matmul::generic::bytes::{ByteMethod, Dequantization};
use crate::backend::cpu::tuned::matmul::{self, Activation, Epilogue, Operands, Product};
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::layout::Walk;
use crate::op::{QuantizationParams, Spec};
use crate::{DType, Result, op};

impl TunedOp<'_> {
    /// The epilogue of the op's first matrix, or `None` if its activation has no fast form.
    pub fn epilogue(&self, epilogue: &op::Epilogue<usize>) -> Option<Epilogue> {
        let activation = match epilogue.activation {
            Some(function) => Some(Activation::named(function.name)?),
            None => None,
        };
        let matrix = |input: usize| self.inputs[input].matrix_at(self.inputs[input].layout.offset);
        let (bias, residual) = (epilogue.bias.map(matrix), epilogue.residual.map(matrix));
        Some(Epilogue { bias, activation, residual, activates_last: epilogue.activates_last })
    }

    pub fn matmul(&self, family: &op::Matmul) -> Option<Result<()>> {
        let (dtype, epilogue) = (self.output.dtype.widened(), self.epilogue(&family.epilogue)?);
        let suits =
            |input: &View| input.dtype == self.output.dtype || [input.dtype.widened(), dtype] == [DType::F32; 2];
        if !self.inputs.iter().all(suits) || !self.output.layout.is_contiguous() || !epilogue.supports(dtype) {
            return None;
        }
        let residual = family.epilogue.residual;
        match self.output.dtype {
            DType::F32 | DType::F16 | DType::BF16 => Some(self.in_f32(self.output.inner_axis(0).0, |output| {
                self.with_product(epilogue, residual, output.matrix(), |product| self.multiply_floats(product))
            })),
            DType::F64 | DType::I32 | DType::U32 | DType::I64 => {
                // SAFETY: a `TunedOp`'s operands make a valid product. They have one dtype, and the output is dense.
                let multiply = |product: &Product| unsafe { matmul::multiply(self.engine, product) };
                Some(self.with_product(epilogue, residual, self.dense_output(), multiply))
            }
            DType::U8 | DType::I8 if self.inputs.len() == 2 => {
                self.byte_matmul(QuantizationParams::NONE, op::Epilogue::NONE)
            }
            _ => None,
        }
    }

    fn dense_output(&self) -> Matrix {
        let start = self.output.address(self.output.layout.offset);
        Matrix::row_major(start, self.output.dtype, self.output.inner_axis(0).0)
    }

    /// Calls `compute` with the op's products. `residual` is a position among the inputs, and `output` has the rows of
    /// all batches, one batch after another.
    fn with_product(
        &self,
        epilogue: Epilogue,
        residual: Option<usize>,
        output: Matrix,
        compute: impl FnOnce(&Product) -> Result<()>,
    ) -> Result<()> {
        let (a, b, added) = (self.inputs[0], self.inputs[WEIGHT], self.inputs[residual.unwrap_or(0)]);
        let batches = Walk::new(&[&a.batch(), &b.batch(), &added.batch()]);
        let (m, k, n) = (a.inner_axis(1).0, a.inner_axis(0).0, b.inner_axis(0).0);
        let (left, right, added) = (a.matrix_at(0), b.matrix_at(0), added.matrix_at(0));
        let operands = |batch| {
            let at = batches.locate(batch);
            Operands {
                left: left.offset(at[0] as isize),
                right: right.offset(at[1] as isize),
                epilogue: Epilogue { residual: residual.map(|_| added.offset(at[2] as isize)), ..epilogue },
                output: output.at(batch * m, 0),
            }
        };
        compute(&Product { op: self.name, batches: batches.len(), m, n, k, operands: &operands })
    }

    fn multiply_floats(&self, product: &Product) -> Result<()> {
        // A copy is kept only of an F32 weight, since that of a half weight would be widened to twice its size.
        let gains_from_copy = || {
            let Operands { left, right, .. } = (product.operands)(0);
            left.has_f32_rows() && right.dtype == DType::F32 && matmul::packs(product)
        };
        let view = matrix_view(self.inputs[WEIGHT].layout).filter(|_| self.prepacked.is_some() || gains_from_copy());
        let panels = view.map(|view| self.kept_panels(&view)).transpose()?.flatten();
        // SAFETY: a `TunedOp`'s operands make a valid product, with a dense F32 output. Panels hold the one matrix that
        // all batches share. A weight that is stored only as panels always has them here, so its view is never read.
        unsafe {
            match panels {
                Some(panels) => float::multiply(self.engine, product, Right::Panels(panels)),
                None => matmul::multiply(self.engine, product),
            }
        }
    }

    pub fn byte_matmul(
        &self,
        quantization: QuantizationParams<usize>,
        epilogue: op::Epilogue<usize>,
    ) -> Option<Result<()>> {
        let (right, views) = (self.inputs[WEIGHT], quantization.map(|input| self.inputs[input]));
        let [left_zeros, right_zeros] = views.zeros;
        let zero_batches = Walk::new(&[&left_zeros.unwrap_or(right).batch(), &right_zeros.unwrap_or(right).batch()]);
        let dequantization = |batch| {
            let at = zero_batches.locate(batch);
            Dequantization {
                zero_points: [
                    left_zeros.map(|view| view.matrix_at(at[0])),
                    right_zeros.map(|view| view.matrix_at(at[1])),
                ],
                scales: views.scale.map(|scales| scales.matrix_at(scales.layout.offset)),
            }
        };
        Some(self.with_product(self.epilogue(&epilogue)?, epilogue.residual, self.dense_output(), |product| {
            let (method, rank) = (ByteMethod::best(self.engine.isa), right.layout.rank());
            let view = Spec { dtype: right.dtype, layout: right.layout.select(rank - 2..rank) };
            let panels = method.panels(product);
            let is_shared = right.batch().axes().all(|(size, stride)| size == 1 || stride == 0);
            // The panels of a narrow matrix would be mostly padding, so no copy of those is kept.
            let kept = match is_shared && panels.bytes() <= 2 * view.layout.len() {
                // SAFETY: a `TunedOp`'s operands make a valid product, and `start` is new memory of the panels' size.
                true => self.packed(WEIGHT, &PackFormat { method: "bytes", view }, panels.bytes(), |start| unsafe {
                    ByteMethod::pack(self.engine, product, panels.at(start))
                })?,
                false => None,
            };
            // SAFETY: a `TunedOp`'s operands make a valid product, whose dtypes the op has checked. A device always
            // chooses the same method, so a kept copy has this method's layout.
            unsafe { method.multiply(self.engine, product, kept.map(|start| panels.at(start)), &dequantization) }
        }))
    }
}

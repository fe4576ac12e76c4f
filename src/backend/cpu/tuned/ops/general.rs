//! Calls the kernels of a product of F64 or of integers.

use super::call::{Call, View};
use crate::backend::Form;
use crate::backend::cpu::tuned::general::bytes::{self, Method, Output, Side};
use crate::backend::cpu::tuned::general::plain::{self, Number};
use crate::backend::cpu::tuned::general::{Grid, Packed, Sizes};
use crate::backend::cpu::tuned::matmul::Activation;
use crate::backend::cpu::tuned::matmul::Epilogue;
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::layout::Walk;
use crate::op::{QuantizationParams, Spec};
use crate::{DType, Result, op};

impl View<'_> {
    /// The last two axes, from this element of the buffer on.
    fn cell_grid<T>(self, element: usize) -> Grid<T> {
        let step = |depth| match self.inner_axis(depth) {
            (1, _) => 1,
            (_, step) => step,
        };
        // A bias has one axis, and is the same in every row.
        let row_step = if self.layout.rank() < 2 { 0 } else { step(1) };
        Grid { start: self.address(element).cast(), row_step, column_step: step(0) }
    }
}

impl Call<'_> {
    pub fn general_matmul(&self, family: &op::Matmul) -> Option<Result<()>> {
        let dtype = self.output.dtype;
        if !self.output.layout.is_contiguous() || self.inputs.iter().any(|input| input.dtype != dtype) {
            return None;
        }
        match dtype {
            DType::F64 => self.plain_matmul::<f64>(family.epilogue),
            DType::I32 | DType::U32 => self.plain_matmul::<i32>(family.epilogue),
            DType::I64 => self.plain_matmul::<i64>(family.epilogue),
            DType::U8 | DType::I8 if self.inputs.len() == 2 => {
                self.byte_matmul(QuantizationParams::NONE, op::Epilogue::NONE)
            }
            _ => None,
        }
    }

    fn sizes(&self, batches: usize) -> Sizes {
        let [(rows, _), (depth, _)] = [1, 0].map(|axis| self.inputs[0].inner_axis(axis));
        Sizes { op: self.name, batches, rows, columns: self.output.inner_axis(0).0, depth }
    }

    fn output_grid<T: Copy>(&self, sizes: Sizes, batch: usize) -> Grid<T> {
        let start = self.output.address(self.output.layout.offset).cast();
        Grid { start, row_step: sizes.columns as isize, column_step: 1 }.at(batch * sizes.rows, 0)
    }

    fn plain_matmul<T: Number>(&self, epilogue: op::Epilogue<usize>) -> Option<Result<()>> {
        let relu = epilogue.activation.is_some();
        if epilogue.activation.is_some_and(|function| Activation::named(function.name) != Some(Activation::Relu)) {
            return None;
        }
        let (a, b, epilogue) = (self.inputs[0], self.inputs[1], epilogue.map(|position| self.inputs[position]));
        let batches = Walk::new(&[&a.batch(), &b.batch(), &epilogue.residual.unwrap_or(a).batch()]);
        let sizes = self.sizes(batches.len());
        let operands = |batch| {
            let at = batches.locate(batch);
            plain::Operands::<T> {
                left: a.cell_grid(at[0]),
                right: b.cell_grid(at[1]),
                bias: epilogue.bias.map(|bias| bias.cell_grid(bias.layout.offset)),
                relu,
                residual: epilogue.residual.map(|residual| residual.cell_grid(at[2])),
                output: self.output_grid(sizes, batch),
            }
        };
        // SAFETY: see `Call`.
        Some(unsafe { plain::multiply(self.engine, sizes, &operands) })
    }

    pub fn byte_matmul(
        &self,
        quantization: QuantizationParams<usize>,
        epilogue: op::Epilogue<usize>,
    ) -> Option<Result<()>> {
        let (sides, views) = ([self.inputs[0], self.inputs[1]], quantization.map(|position| self.inputs[position]));
        let zeros = [0, 1].map(|side| views.zeros[side].unwrap_or(sides[side]));
        let batches = Walk::new(&[sides[0], sides[1], zeros[0], zeros[1]].map(View::batch).each_ref());
        let residuals = Walk::new(&[&epilogue.residual.map_or(sides[0], |position| self.inputs[position]).batch()]);
        let (sizes, epilogue) = (self.sizes(batches.len()), self.epilogue(&epilogue)?);
        let operands = |batch| {
            let at = batches.locate(batch);
            let [left, right] = [0, 1].map(|side| Side {
                values: sides[side].cell_grid(at[side]),
                zeros: views.zeros[side].map(|zeros| zeros.cell_grid(at[2 + side])),
                is_signed: sides[side].dtype == DType::I8,
            });
            let output = match views.scale {
                Some(scale) => {
                    let moved = |matrix: Matrix| {
                        matrix.offset(residuals.locate(batch)[0] as isize - residuals.origin[0] as isize)
                    };
                    let target = self.target(sizes.columns).at(batch * sizes.rows, 0);
                    let epilogue = Epilogue { residual: epilogue.residual.map(moved), ..epilogue };
                    Output::Scaled(target, scale.cell_grid(scale.layout.offset), epilogue)
                }
                None if self.output.dtype == DType::I32 => Output::Sums(self.output_grid(sizes, batch)),
                None => Output::Wrapped(self.output_grid(sizes, batch)),
            };
            bytes::Operands { left, right, output }
        };
        let (method, is_shared) = (Method::best(self.engine.isa), batches.axes.iter().all(|(_, steps)| steps[1] == 0));
        let multiply = || {
            let rank = sides[1].layout.rank();
            let view = Spec { dtype: sides[1].dtype, layout: sides[1].layout.select(rank - 2..rank) };
            let bytes = method.kernel.packed_bytes(sizes.depth, sizes.columns);
            // A narrow matrix would be mostly padding.
            let packed = match is_shared && bytes <= 2 * view.layout.len() {
                // SAFETY: see `Call`.
                true => self.packed(1, &Form { method: "bytes", view }, bytes, |to| unsafe {
                    method.pack(self.engine, sizes, operands(0).right, to)
                })?,
                false => None,
            };
            // SAFETY: see `Call`. A device has one method, which made the packed copy.
            unsafe { method.multiply(self.engine, sizes, packed.map(Packed), &operands) }
        };
        Some(multiply())
    }
}

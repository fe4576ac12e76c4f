//! Calls the kernels of a matrix product.

use super::call::Call;
use super::weights::matrix_view;
use crate::backend::cpu::tuned::matmul::{self, Activation, Epilogue, Gathered, Operands, Panels, Product};
use crate::backend::cpu::tuned::matrix::{Format, Matrix, Target};
use crate::layout::Walk;
use crate::{Result, op};

impl Call<'_> {
    pub fn epilogue(&self, epilogue: &op::Epilogue<usize>) -> Option<Epilogue> {
        let activation = match epilogue.activation {
            Some(function) => Some(Activation::named(function.name)?),
            None => None,
        };
        Some(Epilogue {
            bias: self.optional_matrix(epilogue.bias)?,
            activation,
            residual: self.optional_matrix(epilogue.residual)?,
            activates_last: epilogue.activates_last,
        })
    }

    /// For F32, F16 and BF16.
    pub fn matmul(&self, family: &op::Matmul) -> Option<Result<()>> {
        let (a, b) = (self.inputs[0], self.inputs[1]);
        let (mut rows, depth, columns) = (a.inner_axis(1).0, a.inner_axis(0).0, b.inner_axis(0).0);
        let (mut left, right, mut epilogue) = (a.first_matrix()?, b.first_matrix()?, self.epilogue(&family.epilogue)?);
        if !self.output.layout.is_contiguous() {
            return None;
        }
        let added = family.epilogue.residual.map_or(a, |position| self.inputs[position]);
        let mut batches = Walk::new(&[&a.batch(), &b.batch(), &added.batch()]);

        // Matrices that share their right operand are one taller matrix, if their rows are evenly spaced.
        if let Some((count, [left_step, 0, added_step, _])) = batches.axes.last_mut() {
            let (left_step, added_step) = (*left_step, *added_step);
            let follows = |matrix: Matrix, step: isize| step == matrix.row_step * rows as isize;
            if rows == 1 {
                left.row_step = left_step;
                epilogue.residual = epilogue.residual.map(|residual| Matrix { row_step: added_step, ..residual });
            }
            if rows == 1
                || follows(left, left_step) && epilogue.residual.is_none_or(|residual| follows(residual, added_step))
            {
                rows *= std::mem::replace(count, 1);
            }
        }

        Some(self.in_f32(columns, |output| {
            let operands = |batch| {
                let at = batches.locate(batch);
                let moved =
                    |matrix: Matrix, view: usize| matrix.offset(at[view] as isize - batches.origin[view] as isize);
                Operands {
                    left: moved(left, 0),
                    right: moved(right, 1),
                    epilogue: Epilogue { residual: epilogue.residual.map(|residual| moved(residual, 2)), ..epilogue },
                    output: output.at(batch * rows, 0),
                }
            };
            let product = Product { op: self.name, batches: batches.len(), rows, columns, depth, operands: &operands };
            // Half weights are widened as they are packed, and a kept copy would be twice their size.
            let gains = || left.has_f32_rows() && right.format == Format::F32 && matmul::packs(&product);
            if let Some(view) = matrix_view(b.layout).filter(|_| self.stored.is_some() || gains())
                && let Some(weights) = self.kept_panels(&view, right.format)?
            {
                return self.multiply_panels(family, weights, left, epilogue, output);
            }
            // SAFETY: see `Call`. A weight that is only panels has been dealt with.
            unsafe { matmul::multiply(self.engine, &product) }
        }))
    }

    fn multiply_panels(
        &self,
        family: &op::Matmul,
        weights: Panels,
        left: Matrix,
        epilogue: Epilogue,
        output: Target,
    ) -> Result<()> {
        let lines = |layout: &crate::layout::Layout| layout.without(layout.rank() - 1);
        let added = self.inputs[family.epilogue.residual.unwrap_or(0)];
        let rows = Walk::new(&[self.inputs[0], self.output, added].map(|view| lines(view.layout)).each_ref());
        let product = Gathered {
            op: self.name,
            weights,
            left,
            wanted: 0..rows.len(),
            rows: &Walk { origin: [0; Walk::VIEWS], ..rows },
            depth: &Walk::from_axes([(weights.depth, [left.column_step, 1, 0, 0])]),
            epilogue,
            output,
        };
        // SAFETY: see `Call`. The left operand is F32.
        unsafe { product.multiply(self.engine) }
    }
}

//! Calls the kernels that work along one axis: softmax, the norms, running sums and resampling.

use super::call::{TunedOp, View};
use crate::backend::cpu::tuned::block::move_block;
use crate::backend::cpu::tuned::lines::Lines;
use crate::backend::cpu::tuned::lines::norm::Norm;
use crate::backend::cpu::tuned::lines::resample::MAX_TAPS;
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::{DType, Result, op};

impl TunedOp<'_> {
    fn lines(&self, axis: usize) -> Lines<'_> {
        Lines { engine: self.engine, op: self.name, x: self.inputs[0], output: self.output, axis }
    }

    fn f32_lines(&self, axis: usize) -> Option<Lines<'_>> {
        (self.inputs[0].dtype.widened() == DType::F32).then(|| self.lines(axis))
    }

    pub fn softmax(&self, family: &op::Softmax) -> Option<Result<()>> {
        // SAFETY: the input and the output are views of one shape within their buffers, the output has no other user,
        // and `f32_lines` has checked the dtype.
        unsafe { self.f32_lines(family.axis)?.softmax(family.log) }
    }

    pub fn norm(&self, family: &op::Norm) -> Option<Result<()>> {
        let lines =
            self.f32_lines(self.output.layout.rank() - 1).filter(|_| family.centred || self.inputs.len() < 3)?;
        let parameter = |position: usize| self.inputs.get(position).map(|&view| self.f32_row(view)).transpose();
        match parameter(1).and_then(|weight| Ok((weight, parameter(2)?))) {
            // SAFETY: the views lie within their buffers, and the output has no other user. The op's constructor has
            // checked that the weight and the bias are as long as a line, and `f32_row` has made them contiguous F32.
            Ok((weight, bias)) => unsafe {
                lines.normalize(Norm { centred: family.centred, eps: family.eps as f32, weight, bias })
            },
            Err(error) => Some(Err(error)),
        }
    }

    /// A vector as contiguous F32. Unless it is that already, it is copied to a temporary.
    fn f32_row(&self, vector: View) -> Result<Matrix> {
        let (len, stride) = vector.inner_axis(0);
        let row = vector.matrix(vector.layout.offset, [0, stride]);
        if row.has_f32_rows() {
            return Ok(row);
        }
        let copy = Matrix::row_major(self.temporary(len * size_of::<f32>())?, DType::F32, len);
        // SAFETY: the vector's view has `len` floats of a type that casts to F32, and the new temporary has room for
        // them.
        unsafe { move_block(self.engine.isa, row, copy, [1, len]) };
        Ok(copy)
    }

    pub fn scan(&self, family: &op::Scan) -> Option<Result<()>> {
        // SAFETY: the views lie within their buffers and have one shape, the output has no other user, and the op's
        // constructor has given it the dtype of the input's sum.
        unsafe { self.lines(family.axis).cumsum() }
    }

    pub fn resample(&self, family: &op::Resample) -> Option<Result<()>> {
        let table = |view: View| view.matrix(view.layout.offset, [view.inner_axis(1).1, 1]);
        let taps = Some(self.inputs[2].inner_axis(0).0).filter(|&taps| taps <= MAX_TAPS)?;
        // SAFETY: the views lie within their buffers, and the output has no other user. Both tables are contiguous,
        // with a row for each position of the output.
        unsafe { self.f32_lines(family.axis)?.resample(table(self.inputs[1]), table(self.inputs[2]), taps) }
    }
}

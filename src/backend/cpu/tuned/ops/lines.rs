//! Calls the kernels that work along one axis: softmax, the norms, running sums and resampling.

use super::call::{Call, View};
use crate::backend::cpu::tuned::block::{Grid, move_block};
use crate::backend::cpu::tuned::lines::Lines;
use crate::backend::cpu::tuned::lines::norm::Norm;
use crate::backend::cpu::tuned::lines::resample::MAX_TAPS;
use crate::{DType, Result, op};

impl Call<'_> {
    fn lines(&self, axis: usize) -> Lines<'_> {
        Lines { engine: self.engine, op: self.name, x: self.inputs[0], output: self.output, axis }
    }

    fn f32_lines(&self, axis: usize) -> Option<Lines<'_>> {
        (self.inputs[0].dtype.widened() == DType::F32).then(|| self.lines(axis))
    }

    pub fn softmax(&self, family: &op::Softmax) -> Option<Result<()>> {
        // SAFETY: see `Call`.
        unsafe { self.f32_lines(family.axis)?.softmax(family.log) }
    }

    pub fn norm(&self, family: &op::Norm) -> Option<Result<()>> {
        let lines =
            self.f32_lines(self.output.layout.rank() - 1).filter(|_| family.centred || self.inputs.len() < 3)?;
        let parameter = |position: usize| self.inputs.get(position).map(|&view| self.f32_row(view)).transpose();
        match parameter(1).and_then(|weight| Ok((weight, parameter(2)?))) {
            // SAFETY: see `Call`.
            Ok((weight, bias)) => unsafe {
                lines.normalize(Norm { centred: family.centred, eps: family.eps as f32, weight, bias })
            },
            Err(error) => Some(Err(error)),
        }
    }

    /// A vector as adjacent F32, which is a copy unless it is so already.
    fn f32_row(&self, vector: View) -> Result<Grid> {
        let (len, step) = vector.inner_axis(0);
        let row = vector.grid(vector.layout.offset, [0, step]);
        if row.has_rows_of(DType::F32) {
            return Ok(row);
        }
        let copy = Grid::dense(self.temporary(len * size_of::<f32>())?, DType::F32, len);
        // SAFETY: see `Call`. The temporary holds the vector.
        unsafe { move_block(self.engine.isa, row, copy, [1, len]) };
        Ok(copy)
    }

    pub fn scan(&self, family: &op::Scan) -> Option<Result<()>> {
        // SAFETY: see `Call`.
        unsafe { self.lines(family.axis).cumsum() }
    }

    pub fn resample(&self, family: &op::Resample) -> Option<Result<()>> {
        let table = |view: View| view.grid(view.layout.offset, [view.inner_axis(1).1, 1]);
        let taps = Some(self.inputs[2].inner_axis(0).0).filter(|&taps| taps <= MAX_TAPS)?;
        // SAFETY: see `Call`. The tables are dense.
        unsafe { self.f32_lines(family.axis)?.resample(table(self.inputs[1]), table(self.inputs[2]), taps) }
    }
}

//! Calls the kernels of softmax and the norms.

use super::call::Call;
use crate::backend::cpu::tuned::rows::{Norm, Rows};
use crate::layout::Walk;
use crate::{Result, op};

impl Call<'_> {
    /// Calls `kernel` on the lines along `axis`, if they are contiguous in both the input and the output.
    fn rows(&self, axis: usize, kernel: impl FnOnce(&Rows) -> Result<()>) -> Option<Result<()>> {
        let x = self.inputs[0];
        let len = x.layout.shape[axis];
        if len > 1 && (x.layout.strides[axis], self.output.layout.strides[axis]) != (1, 1) {
            return None;
        }
        let starts = Walk::new(&[&x.layout.without(axis)]);
        let input = |row| x.address(starts.locate(row)[0]).cast();
        Some(kernel(&Rows { op: self.name, count: starts.len(), len, input: &input, output: self.target(len) }))
    }

    pub fn softmax(&self, family: &op::Softmax) -> Option<Result<()>> {
        // SAFETY: see `Call`.
        self.rows(family.axis, |rows| unsafe { rows.softmax(self.engine, family.log) })
    }

    pub fn norm(&self, family: &op::Norm) -> Option<Result<()>> {
        let (weight, bias) = (self.optional_matrix(Some(1))?, self.optional_matrix(Some(2))?);
        let norm = Norm { centred: family.centred, eps: family.eps as f32, weight, bias };
        let last = self.output.layout.rank() - 1;
        // SAFETY: see `Call`. The weight and the bias have the dtype of the rows.
        self.rows(last, |rows| unsafe { rows.normalize(self.engine, &norm) })
    }
}

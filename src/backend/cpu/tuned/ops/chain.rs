//! Calls the evaluator of fused chains.

use arrayvec::ArrayVec;

use super::call::{Call, View};
use crate::Result;
use crate::backend::cpu::tuned::chain::{self, Stream};
use crate::op::Chain;

impl Call<'_> {
    pub fn chain(&self, family: &Chain) -> Option<Result<()>> {
        // A copy must keep every bit, which a trip through `f32` does not do for a NaN.
        if family.is_copy() {
            return None;
        }
        let order = self.output.layout.memory_order();
        let stream = |view: &View| Stream::new(view.buffer, view.dtype, view.layout, &order);
        let mut inputs = ArrayVec::<Stream, { Chain::MAX_INPUTS }>::new();
        inputs.extend(self.inputs.iter().map(stream));
        // SAFETY: see `Call`. An input that shares the output's memory has the output's view.
        unsafe { chain::run(self.engine, family, &inputs, &stream(&self.output), self.output.layout.len()) }.map(Ok)
    }
}

//! Runs an elementwise op with the evaluator of fused chains.

use arrayvec::ArrayVec;

use super::call::{TunedOp, View};
use crate::backend::cpu::tuned::chain::{self, Stream};
use crate::op::Chain;
use crate::{DType, Result};

impl TunedOp<'_> {
    pub fn chain(&self, family: &Chain) -> Option<Result<()>> {
        // A copy must keep every bit, which a trip through `f32` does not do for a NaN.
        if family.is_copy() {
            return None;
        }
        let len = self.output.layout.len();
        let is_flat = |view: &View| view.dtype == DType::F32 && view.layout.is_contiguous();
        if len <= chain::MAX_SMALL && self.inputs.iter().chain([&self.output]).all(is_flat) {
            let first = |view: View| view.address(view.layout.offset).cast::<f32>();
            let (input, output) = (|input: usize| first(self.inputs[input]), first(self.output).cast_mut());
            // SAFETY: each view is `len` contiguous floats within its buffer, and the output has no other user. An
            // input that shares the output's memory has the output's view.
            return unsafe { chain::run_small(self.engine.isa, family, input, output, len) }.map(Ok);
        }
        let order = self.output.layout.memory_order();
        let stream = |view: &View| Stream::new(view.buffer, view.dtype, view.layout, &order);
        let mut inputs = ArrayVec::<Stream, { Chain::MAX_INPUTS }>::new();
        inputs.extend(self.inputs.iter().map(stream));
        // SAFETY: each stream is a view of `len` elements within its buffer, and the output has no other user. An input
        // that shares the output's memory has the output's view.
        unsafe { chain::run(self.engine, family, &inputs, &stream(&self.output), len) }.map(Ok)
    }
}

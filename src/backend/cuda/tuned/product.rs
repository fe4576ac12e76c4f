//! A matmul as both cuBLAS and our kernels see it: two batches of [`Lines`], and an epilogue.

use super::BoundOp;
use super::launch::{Words, type_code, words};
use super::lines::Lines;
use crate::backend::Binding;
use crate::layout::Walk;
use crate::op::{Epilogue, Matmul, ProductSum, Spec};
use crate::{DType, Result};

pub(super) struct Product<'a> {
    pub bound: &'a BoundOp<'a>,
    /// The rows of the left operand.
    pub a: Lines,
    /// The columns of the right operand.
    pub b: Lines,
    /// Where each matrix of the batch starts in `a`, in `b`, in the residual and in the output.
    pub batch: Walk,
    pub epilogue: Epilogue<usize>,
    /// The residual's strides along rows and along columns.
    pub residual_strides: [isize; 2],
}

impl<'a> Product<'a> {
    pub fn new(bound: &'a BoundOp<'a>, family: &Matmul) -> Self {
        let (inputs, epilogue) = (&bound.op.inputs, family.epilogue);
        let columns = bound.op.outputs[0].layout.rank() - 1;
        let rows = columns - 1;
        let residual = epilogue.residual.map(|input| &inputs[input]);
        let batch = [&inputs[0], &inputs[1], residual.unwrap_or(&inputs[0]), &bound.op.outputs[0]];
        let batch = batch.map(|spec| &spec.layout);
        Self {
            bound,
            a: Lines::new(&inputs[0], rows, columns, 0),
            b: Lines::new(&inputs[1], columns, rows, 1),
            batch: Walk::along(&batch, 0..rows),
            epilogue,
            residual_strides: [rows, columns].map(|axis| residual.map_or(0, |spec| spec.layout.strides[axis])),
        }
    }

    pub fn has_epilogue(&self) -> bool {
        self.epilogue.activation.is_some() || self.epilogue.operands().next().is_some()
    }

    /// The number of rows in the whole batch.
    pub fn rows(&self) -> usize {
        self.batch.len() * self.a.count
    }

    /// The views of the epilogue's operands.
    pub fn epilogue_specs(&self) -> Epilogue<&Spec> {
        self.epilogue.map(|input| &self.bound.op.inputs[input])
    }

    /// The `ProductOutput` of `epilogue.cuh`. It describes the op's output and epilogue or, if `partials` is an
    /// address, F32 partial results there with no epilogue.
    pub fn output_words(&self, partials: Option<u64>, split_len: usize) -> Words {
        let bound = self.bound;
        let (out, dtype, epilogue) = match partials {
            Some(address) => (address, DType::F32, Epilogue::NONE),
            None => (bound.output_address, self.a.dtype, self.epilogue),
        };
        let specs = epilogue.map(|input| &bound.op.inputs[input]);
        words(
            &[out, bound.address(epilogue.bias), bound.address(epilogue.residual)],
            &[
                type_code(Some(dtype)),
                type_code(specs.bias.map(|spec| spec.dtype)),
                type_code(specs.residual.map(|spec| spec.dtype)),
                epilogue.activates_last.into(),
                self.a.count as isize,
                self.b.count as isize,
                specs.bias.map_or(0, |spec| spec.layout.offset as isize),
                specs.bias.map_or(0, |spec| spec.layout.strides[0]),
                self.residual_strides[0],
                self.residual_strides[1],
                self.batch.len() as isize,
                split_len as isize,
            ],
        )
    }

    /// Adds up `splits` F32 partial results, applies the epilogue, and stores the result in a view of the op's output.
    pub fn finish(
        &self,
        partials: (&Spec, Binding),
        splits: usize,
        epilogue: Epilogue<&Spec>,
        output: Spec,
    ) -> Result<()> {
        let bound = self.bound;
        let operands = self.epilogue.operands().map(|input| bound.inputs[input].clone());
        let inputs = Vec::from_iter([partials.1].into_iter().chain(operands));
        bound.workspace.run(&ProductSum::op(partials.0, splits, epilogue, output), &inputs, bound.output)
    }
}

//! A matmul as both cuBLAS and our kernels see it, and the launch that finishes its partial sums.

use std::ops::Range;

use super::Job;
use super::call::{Call, Words, type_code, words};
use super::lines::Lines;
use super::source::File;
use crate::layout::Walk;
use crate::op::{Epilogue, Limits, Matmul};
use crate::{DType, Result};

pub(super) struct Product<'a> {
    pub job: &'a Job<'a>,
    pub a: Lines,
    pub b: Lines,
    /// Over the matrices of `a`, `b` and the residual.
    pub batch: Walk,
    pub epilogue: Epilogue<usize>,
    /// Along rows and columns.
    residual_steps: [isize; 2],
}

impl<'a> Product<'a> {
    pub fn new(job: &'a Job<'a>, family: &Matmul) -> Self {
        let (inputs, epilogue) = (&job.op.inputs, family.epilogue);
        let columns = job.op.outputs[0].layout.rank() - 1;
        let rows = columns - 1;
        let residual = epilogue.residual.map(|input| &inputs[input]);
        let batch = [&inputs[0], &inputs[1], residual.unwrap_or(&inputs[0])].map(|spec| spec.layout.select(0..rows));
        let mut product = Self {
            job,
            a: Lines::new(&inputs[0], rows, columns, 0),
            b: Lines::new(&inputs[1], columns, rows, 1),
            batch: Walk::new(&batch.each_ref()),
            epilogue,
            residual_steps: [rows, columns].map(|axis| residual.map_or(0, |spec| spec.layout.strides[axis])),
        };
        product.stack_rows();
        product
    }

    /// Makes one tall matrix of those that share a right operand and whose rows follow on evenly.
    fn stack_rows(&mut self) {
        let last = self.batch.axes.len() - 1;
        let (size, [a_step, b_step, residual_step, _]) = self.batch.axes[last];
        let rows = self.a.count as isize;
        let residual_follows = self.epilogue.residual.is_none() || residual_step == rows * self.residual_steps[0];
        if size == 1 || b_step != 0 || (rows > 1 && (a_step != rows * self.a.line_step || !residual_follows)) {
            return;
        }
        if rows == 1 {
            (self.a.line_step, self.residual_steps[0]) = (a_step, residual_step);
        }
        self.a.count *= size;
        match last {
            0 => self.batch.axes[0] = (1, [0; Walk::VIEWS]),
            _ => self.batch.axes.truncate(last),
        }
    }

    pub fn has_epilogue(&self) -> bool {
        let Epilogue { bias, activation, residual, .. } = self.epilogue;
        bias.is_some() || activation.is_some() || residual.is_some()
    }

    /// Rows in the whole batch.
    pub fn rows(&self) -> usize {
        self.batch.len() * self.a.count
    }

    /// `Result` of `epilogue.cuh`: the op's own, or with `partials` the plain sums of each part, at that address.
    pub fn result(&self, partials: Option<u64>, part_len: usize) -> Words {
        let job = self.job;
        let (out, dtype, epilogue) = match partials {
            Some(address) => (address, DType::F32, Epilogue::NONE),
            None => (job.output, self.a.dtype, self.epilogue),
        };
        let address = |input: Option<usize>| input.map_or(0, |input| job.inputs[input]);
        let code = |input: Option<usize>| type_code(input.map(|input| job.op.inputs[input].dtype));
        let bias = epilogue.bias.map(|input| &job.op.inputs[input].layout);
        words(
            &[out, address(epilogue.bias), address(epilogue.residual)],
            &[
                type_code(Some(dtype)),
                code(epilogue.bias),
                code(epilogue.residual),
                self.a.count as isize,
                self.b.count as isize,
                bias.map_or(0, |layout| layout.offset as isize),
                bias.map_or(0, |layout| layout.strides[0]),
                self.residual_steps[0],
                self.residual_steps[1],
                self.batch.len() as isize,
                part_len as isize,
            ],
        )
    }

    /// Sums `parts` F32 copies of some rows of the batch, applies the epilogue and stores them.
    ///
    /// # Safety
    /// `partials` must hold that many values.
    pub unsafe fn finish(&self, partials: u64, parts: usize, rows: Range<usize>) -> Result<bool> {
        let Some(kernel) = File::MatmulFinish.specialised([DType::F32; 2], 0) else {
            return Ok(false);
        };
        let call = Call::new(kernel.with_activation(self.epilogue.activation))
            .pointer(partials)
            .number(parts)
            .number(rows.start)
            .number(rows.len())
            .walk(&self.batch)
            .structure(&self.result(None, 0));
        let threads = rows.len() * self.b.count.div_ceil(4);
        let blocks = threads.div_ceil(kernel.file.recipe().threads as usize);
        let work = (4 * threads * (parts + 1)) as u64 * Limits::ELEMENT_WORK;
        // SAFETY: the caller vouches for `partials`, and the rest describes the op's operands.
        unsafe { call.launch(self.job.cuda, blocks, work)? };
        Ok(true)
    }
}

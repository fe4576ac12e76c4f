//! From an op and its buffers to a kernel's call. Each family declines, with `None`, what its kernel does not handle.

#[cfg(test)]
mod tests;

use arrayvec::ArrayVec;

use super::attention::{self, Attention, Head, Mask};
use super::conv::{self, Axis};
use super::engine::Engine;
use super::matmul::{self, Activation, Epilogue, Operands, Product};
use super::matrix::{Format, Matrix, Target};
use super::rows::{Norm, Rows};
use crate::backend::Binding;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::threads::Threads;
use crate::layout::{Layout, Walk};
use crate::op::{self, Kind, Op, Spec};
use crate::{DType, Result};

/// No tuned op has more.
const MAX_INPUTS: usize = 4;

/// Computes `op`, or declines with `false`.
pub(crate) fn run(isa: Isa, threads: &Threads, op: &Op, inputs: &[Binding], outputs: &[Binding]) -> Result<bool> {
    let call = || Call::new(Engine { isa, threads }, op, inputs, outputs);
    let outcome = match &op.kind {
        Kind::Attention(family) => call().and_then(|call| call.attention(family)),
        Kind::Conv(family) => call().and_then(|call| call.conv(family)),
        Kind::Matmul(family) => call().and_then(|call| call.matmul(family)),
        Kind::Norm(family) => call().and_then(|call| call.norm(family)),
        Kind::Softmax(family) => call().and_then(|call| call.softmax(family)),
        _ => None,
    };
    outcome.transpose().map(|done| done.is_some())
}

/// An operand that is not empty, and lies within its buffer.
#[derive(Clone, Copy)]
struct View<'a> {
    dtype: DType,
    layout: &'a Layout,
    buffer: *mut u8,
}

// SAFETY: it only hands out addresses.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    fn new(spec: &'a Spec, binding: &Binding) -> Option<Self> {
        let (Spec { dtype, layout }, (buffer, bytes)) = (spec, binding.host_bytes().ok()?);
        let fits = !layout.is_empty() && layout.span().end <= bytes / dtype.size();
        fits.then_some(Self { dtype: *dtype, layout, buffer })
    }

    fn address(self, element: usize) -> *const u8 {
        self.buffer.wrapping_add(element * self.dtype.size())
    }

    /// The size and the step of an axis, counted from the last. A missing axis is broadcast.
    fn inner_axis(self, depth: usize) -> (usize, isize) {
        self.layout.axes().rev().nth(depth).unwrap_or((1, 0))
    }

    /// The view without its last two axes.
    fn batch(self) -> Layout {
        self.layout.select(0..self.layout.rank() - 2)
    }

    /// The last two axes, from the start of the buffer: offset it to the matrix that is wanted.
    fn matrices(self) -> Option<Matrix> {
        let format = match self.dtype {
            DType::F32 => Format::F32,
            DType::F16 => Format::F16,
            DType::BF16 => Format::BF16,
            _ => return None,
        };
        let (columns, step) = self.inner_axis(0);
        let column_step = if columns == 1 { 1 } else { step };
        Some(Matrix { start: self.buffer, format, row_step: self.inner_axis(1).1, column_step })
    }

    fn first_matrix(self) -> Option<Matrix> {
        Some(self.matrices()?.offset(self.layout.offset as isize))
    }
}

/// An op whose first input and only output are F32.
///
/// Its methods rely on this for safety: the op's constructor has checked the shapes, each view lies within its
/// buffer, the output is dense and has no other user, and nothing writes the inputs during a backend's call.
struct Call<'a> {
    engine: Engine<'a>,
    name: &'static str,
    inputs: ArrayVec<View<'a>, MAX_INPUTS>,
    output: View<'a>,
}

impl<'a> Call<'a> {
    fn new(engine: Engine<'a>, op: &'a Op, bindings: &[Binding], outputs: &[Binding]) -> Option<Self> {
        let output = View::new(op.outputs.first()?, outputs.first()?)?;
        let mut inputs = ArrayVec::new();
        for (index, spec) in op.inputs.iter().enumerate() {
            inputs.try_push(View::new(spec, bindings.get(index)?)?).ok()?;
        }
        let suits = inputs.first()?.dtype == DType::F32 && output.dtype == DType::F32 && output.layout.is_contiguous();
        suits.then_some(Self { engine, name: op.name, inputs, output })
    }

    /// The output, as rows of this length.
    fn target(&self, len: usize) -> Target {
        Target::new(self.output.address(self.output.layout.offset).cast_mut().cast(), len)
    }

    /// The first matrix of the input at `position`, if the op has it. The outer `None` declines.
    fn optional_matrix(&self, position: Option<usize>) -> Option<Option<Matrix>> {
        match position.and_then(|position| self.inputs.get(position)) {
            Some(view) => view.first_matrix().map(Some),
            None => Some(None),
        }
    }

    fn epilogue(&self, epilogue: &op::Epilogue<usize>) -> Option<Epilogue> {
        let activation = match epilogue.activation {
            Some(function) => Some(Activation::named(function.name)?),
            None => None,
        };
        Some(Epilogue {
            bias: self.optional_matrix(epilogue.bias)?,
            activation,
            residual: self.optional_matrix(epilogue.residual)?,
        })
    }

    fn matmul(&self, family: &op::Matmul) -> Option<Result<()>> {
        let (a, b) = (self.inputs[0], self.inputs[1]);
        let (mut rows, depth, columns) = (a.inner_axis(1).0, a.inner_axis(0).0, b.inner_axis(0).0);
        let (mut left, right, mut epilogue) = (a.first_matrix()?, b.first_matrix()?, self.epilogue(&family.epilogue)?);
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

        let output = self.target(columns);
        let operands = |batch| {
            let at = batches.locate(batch);
            let moved = |matrix: Matrix, view: usize| matrix.offset(at[view] as isize - batches.origin[view] as isize);
            Operands {
                left: moved(left, 0),
                right: moved(right, 1),
                epilogue: Epilogue { residual: epilogue.residual.map(|residual| moved(residual, 2)), ..epilogue },
                output: output.at(batch * rows, 0),
            }
        };
        let product = Product { op: self.name, batches: batches.len(), rows, columns, depth, operands: &operands };
        // SAFETY: see `Call`.
        Some(unsafe { matmul::multiply(self.engine, &product) })
    }

    fn conv(&self, family: &op::Conv) -> Option<Result<()>> {
        let (x, weight, shape) = (self.inputs[0], self.inputs[1], &self.output.layout.shape);
        let axis = |index: usize| {
            let (slide, output) = (family.slides[index], shape[2 + index]);
            Axis {
                input: x.layout.shape[2 + index],
                output,
                taps: slide.kernel,
                stride: if output == 1 { 1 } else { slide.stride },
                dilation: slide.dilation,
                padding: slide.padding[0],
                step: x.layout.strides[2 + index],
            }
        };
        let axes = match (family.transposed, family.slides.len()) {
            (false, 1) => [Axis::SINGLE, axis(0)],
            (false, 2) => [axis(0), axis(1)],
            _ => return None,
        };
        let (groups, pixels) = (family.groups, axes[0].output * axes[1].output);
        let (filters, depth) = (shape[1] / groups, weight.layout.len() / shape[1]);
        let with_rows_of = |matrix: Matrix, len: usize| Matrix { row_step: len as isize, column_step: 1, ..matrix };
        let weights = with_rows_of(weight.first_matrix()?, depth);
        let images = Matrix { row_step: x.layout.strides[1], ..x.first_matrix()? };
        let (epilogue, output) = (self.epilogue(&family.epilogue)?, self.target(pixels));
        let operands = |batch: usize| {
            let (image, group) = (batch / groups, batch % groups);
            Operands {
                left: weights.at(group * filters, 0),
                right: images.offset(image as isize * x.layout.strides[0]).at(group * weight.layout.shape[1], 0),
                epilogue: Epilogue {
                    bias: epilogue.bias.map(|bias| bias.transposed().at(group * filters, 0)),
                    residual: epilogue.residual.map(|residual| with_rows_of(residual, pixels).at(batch * filters, 0)),
                    ..epilogue
                },
                output: output.at(batch * filters, 0),
            }
        };
        let product = Product {
            op: self.name,
            batches: shape[0] * groups,
            rows: filters,
            columns: pixels,
            depth,
            operands: &operands,
        };
        // SAFETY: see `Call`. The weight and the residual are contiguous.
        Some(unsafe { conv::convolve(self.engine, &product, axes) })
    }

    fn attention(&self, family: &op::Attention) -> Option<Result<()>> {
        let (q, k, v, mask) = (self.inputs[0], self.inputs[1], self.inputs[2], self.inputs.get(3).copied());
        let (size, value_size) = (q.inner_axis(0).0, v.inner_axis(0).0);
        if size.max(value_size) > attention::MAX_HEAD_SIZE {
            return None;
        }
        let matrices = [q.matrices()?, k.matrices()?, v.matrices()?];
        let heads = Walk::new(&[q, k, v, mask.unwrap_or(q)].map(View::batch).each_ref());
        let head = |head| {
            let at = heads.locate(head);
            let [q, k, v] = [0, 1, 2].map(|view| matrices[view].offset(at[view] as isize));
            let mask = mask.map(|mask| match mask.matrices() {
                Some(added) => Mask::Added(added.offset(at[3] as isize)),
                None => Mask::Keep(mask.address(at[3]), [mask.inner_axis(1).1, mask.inner_axis(0).1]),
            });
            Head { q, k, v, mask }
        };
        let attention = Attention {
            op: self.name,
            heads: heads.len(),
            group: q.inner_axis(2).0,
            queries: q.inner_axis(1).0,
            keys: k.inner_axis(1).0,
            size,
            value_size,
            scale: family.scale as f32,
            causal: family.causal,
            head: &head,
            output: self.target(value_size),
        };
        // SAFETY: see `Call`. The keys, the values and a float mask have the dtype of the queries.
        Some(unsafe { attention.compute(self.engine) })
    }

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

    fn softmax(&self, family: &op::Softmax) -> Option<Result<()>> {
        // SAFETY: see `Call`.
        self.rows(family.axis, |rows| unsafe { rows.softmax(self.engine, family.log) })
    }

    fn norm(&self, family: &op::Norm) -> Option<Result<()>> {
        let (weight, bias) = (self.optional_matrix(Some(1))?, self.optional_matrix(Some(2))?);
        let norm = Norm { centred: family.centred, eps: family.eps as f32, weight, bias };
        let last = self.output.layout.rank() - 1;
        // SAFETY: see `Call`. The weight and the bias have the dtype of the rows.
        self.rows(last, |rows| unsafe { rows.normalize(self.engine, &norm) })
    }
}

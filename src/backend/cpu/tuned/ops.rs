//! From an op and its buffers to a kernel's call. Each family declines, with `None`, what its kernel does not handle.

use arrayvec::ArrayVec;

use super::attention::{self, Attention, Head, Mask};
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
pub(crate) fn run(
    isa: Isa,
    threads: &Threads,
    op: &Op,
    inputs: &[Binding],
    outputs: &[Binding],
) -> Result<bool> {
    let call = || Call::new(Engine { isa, threads }, op, inputs, outputs);
    let outcome = match &op.kind {
        Kind::Attention(family) => call().and_then(|call| call.attention(family)),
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
        fits.then_some(Self {
            dtype: *dtype,
            layout,
            buffer,
        })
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
        Some(Matrix {
            start: self.buffer,
            format,
            row_step: self.inner_axis(1).1,
            column_step,
        })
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
    fn new(
        engine: Engine<'a>,
        op: &'a Op,
        bindings: &[Binding],
        outputs: &[Binding],
    ) -> Option<Self> {
        let output = View::new(op.outputs.first()?, outputs.first()?)?;
        let mut inputs = ArrayVec::new();
        for (index, spec) in op.inputs.iter().enumerate() {
            inputs
                .try_push(View::new(spec, bindings.get(index)?)?)
                .ok()?;
        }
        let suits = inputs.first()?.dtype == DType::F32
            && output.dtype == DType::F32
            && output.layout.is_contiguous();
        suits.then_some(Self {
            engine,
            name: op.name,
            inputs,
            output,
        })
    }

    /// The output, as rows of this length.
    fn target(&self, len: usize) -> Target {
        Target::new(
            self.output
                .address(self.output.layout.offset)
                .cast_mut()
                .cast(),
            len,
        )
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
        let (mut left, right, mut epilogue) = (
            a.first_matrix()?,
            b.first_matrix()?,
            self.epilogue(&family.epilogue)?,
        );
        let added = family
            .epilogue
            .residual
            .map_or(a, |position| self.inputs[position]);
        let mut batches = Walk::new(&[&a.batch(), &b.batch(), &added.batch()]);

        // Matrices that share their right operand are one taller matrix, if their rows are evenly spaced.
        if let Some((count, [left_step, 0, added_step, _])) = batches.axes.last_mut() {
            let (left_step, added_step) = (*left_step, *added_step);
            let follows = |matrix: Matrix, step: isize| step == matrix.row_step * rows as isize;
            if rows == 1 {
                left.row_step = left_step;
                epilogue.residual = epilogue.residual.map(|residual| Matrix {
                    row_step: added_step,
                    ..residual
                });
            }
            if rows == 1
                || follows(left, left_step)
                    && epilogue
                        .residual
                        .is_none_or(|residual| follows(residual, added_step))
            {
                rows *= std::mem::replace(count, 1);
            }
        }

        let output = self.target(columns);
        let operands = |batch| {
            let at = batches.locate(batch);
            let moved = |matrix: Matrix, view: usize| {
                matrix.offset(at[view] as isize - batches.origin[view] as isize)
            };
            Operands {
                left: moved(left, 0),
                right: moved(right, 1),
                epilogue: Epilogue {
                    residual: epilogue.residual.map(|residual| moved(residual, 2)),
                    ..epilogue
                },
                output: output.at(batch * rows, 0),
            }
        };
        let product = Product {
            op: self.name,
            batches: batches.len(),
            rows,
            columns,
            depth,
            operands: &operands,
        };
        // SAFETY: see `Call`.
        Some(unsafe { matmul::multiply(self.engine, &product) })
    }

    fn attention(&self, family: &op::Attention) -> Option<Result<()>> {
        let (q, k, v, mask) = (
            self.inputs[0],
            self.inputs[1],
            self.inputs[2],
            self.inputs.get(3).copied(),
        );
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
                None => Mask::Keep(
                    mask.address(at[3]),
                    [mask.inner_axis(1).1, mask.inner_axis(0).1],
                ),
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
        Some(kernel(&Rows {
            op: self.name,
            count: starts.len(),
            len,
            input: &input,
            output: self.target(len),
        }))
    }

    fn softmax(&self, family: &op::Softmax) -> Option<Result<()>> {
        // SAFETY: see `Call`.
        self.rows(family.axis, |rows| unsafe {
            rows.softmax(self.engine, family.log)
        })
    }

    fn norm(&self, family: &op::Norm) -> Option<Result<()>> {
        let (weight, bias) = (
            self.optional_matrix(Some(1))?,
            self.optional_matrix(Some(2))?,
        );
        let norm = Norm {
            centred: family.centred,
            eps: family.eps as f32,
            weight,
            bias,
        };
        let last = self.output.layout.rank() - 1;
        // SAFETY: see `Call`. The weight and the bias have the dtype of the rows.
        self.rows(last, |rows| unsafe { rows.normalize(self.engine, &norm) })
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{is_close, noise};
    use super::*;
    use crate::backend::Backend;
    use crate::backend::cpu::{Cpu, Mode};
    use crate::op::Function;

    /// The length of the one buffer that every operand is a view of.
    const LEN: usize = 4096;

    fn view(shape: &[usize], strides: &[isize], offset: usize) -> Spec {
        let (shape, strides) = (
            shape.iter().copied().collect(),
            strides.iter().copied().collect(),
        );
        Spec {
            dtype: DType::F32,
            layout: Layout {
                shape,
                strides,
                offset,
            },
        }
    }

    fn tuned(op: &Op, values: &[f32]) -> Option<Vec<f32>> {
        let (cpu, bytes) = (Cpu::new(Threads::Caller, Mode::Tuned), 0..4 * LEN as u64);
        let [input, output] = [(); 2].map(|()| cpu.alloc(bytes.end).unwrap());
        cpu.write(&input, bytemuck::cast_slice(values)).unwrap();
        let whole = |memory| Binding {
            memory,
            bytes: bytes.clone(),
        };
        let taken = cpu.tuned(op, &vec![whole(&input); op.inputs.len()], &[whole(&output)]);
        taken.unwrap().then(|| {
            let mut results = vec![0.0_f32; op.outputs[0].layout.len()];
            let readback = cpu.read(&output, 0..op.outputs[0].bytes()).unwrap();
            readback
                .finish(bytemuck::cast_slice_mut(&mut results))
                .unwrap();
            results
        })
    }

    #[test]
    fn batches_are_right_whether_or_not_they_merge_into_rows() {
        let values = noise(LEN, 1);
        let element = |spec: &Spec, position: usize| {
            f64::from(values[Walk::new(&[&spec.layout]).locate(position)[0]])
        };
        for m in [1, 7] {
            let rows = m as isize;
            let lefts = [
                [15 * rows, 5 * rows, 5, 1],
                [-200, 5 * rows, 5, 1],
                [200, 50, 1, 8],
            ];
            let rights = [[0, 0, 4, 1], [20, 0, 1, 5], [0, -20, 4, 1]];
            let residuals = [[12 * rows, 4 * rows, 4, 1], [0, 0, 4, 1], [100, -4, 0, 1]];
            for choice in 0..27 {
                let a = view(&[2, 3, m, 5], &lefts[choice % 3], 301);
                let b = view(&[2, 3, 5, 4], &rights[choice / 3 % 3], 1002);
                let (bias, residual) = (
                    view(&[4], &[-2], 2000),
                    view(&[2, 3, m, 4], &residuals[choice / 9], 3003),
                );
                let activation = Some(Function::known("relu", DType::F32));
                let epilogue = op::Epilogue {
                    bias: Some(&bias),
                    activation,
                    residual: Some(&residual),
                };
                let op = op::Matmul::op("matmul", &a, &b, epilogue).unwrap();
                for (at, actual) in tuned(&op, &values).unwrap().into_iter().enumerate() {
                    let (row, column) = (at / 4, at % 4);
                    let terms = (0..5).map(|k| {
                        element(&a, row * 5 + k) * element(&b, (row / m * 5 + k) * 4 + column)
                    });
                    let expected = (terms.sum::<f64>() + element(&bias, column)).max(0.0)
                        + element(&residual, at);
                    assert!(
                        is_close(actual, expected, 1e-6),
                        "{op:?}: element {at} is {actual}, not {expected}"
                    );
                }
            }
        }
    }

    #[test]
    fn what_no_kernel_handles_is_declined() {
        let square = view(&[8, 8], &[8, 1], 0);
        let product = |a: &Spec, b: &Spec, activation| {
            op::Matmul::op(
                "matmul",
                a,
                b,
                op::Epilogue {
                    activation,
                    ..op::Epilogue::NONE
                },
            )
            .unwrap()
        };
        let integers = Spec {
            dtype: DType::I32,
            ..square.clone()
        };
        let declined = [
            product(&square, &square, Some(Function::known("sin", DType::F32))),
            product(&integers, &integers, None),
            product(&view(&[8, 0], &[0, 1], 0), &view(&[0, 8], &[8, 1], 0), None),
            product(&square, &view(&[8, 8], &[8, 1], LEN - 63), None),
            op::Softmax {
                axis: 0,
                log: false,
            }
            .into_op("softmax", &view(&[8, 8], &[1, 8], 0)),
        ];
        for op in declined {
            assert!(tuned(&op, &noise(LEN, 1)).is_none(), "{op:?}");
        }
    }
}

//! An op's operands as addresses in host memory, and the ways to read them as matrices.

use arrayvec::ArrayVec;

use super::weights;
use crate::backend::cpu::memory::HostBuffer;
use crate::backend::cpu::tuned::engine::Engine;
use crate::backend::cpu::tuned::matmul::Panels;
use crate::backend::cpu::tuned::matrix::{Matrix, Target};
pub(super) use crate::backend::cpu::tuned::view::View;
use crate::backend::{Binding, Memory, PackFormat, Workspace};
use crate::layout::Layout;
use crate::op::{Op, Spec};
use crate::{DType, Result};

impl View<'_> {
    /// The size and the stride of an axis, counted from the last. A missing axis has size 1 and stride 0.
    pub fn inner_axis(self, from_last: usize) -> (usize, isize) {
        self.layout.axes().rev().nth(from_last).unwrap_or((1, 0))
    }

    /// The layout of the batch axes, which are all but the last two. Each of its elements is the start of one matrix.
    pub fn batch(self) -> Layout {
        self.layout.select(0..self.layout.rank() - 2)
    }

    /// The last two axes, as a matrix that starts at this element of the buffer. The view's own offset is not added.
    ///
    /// A single column's stride is never used to reach an element, so it is given as 1, which lets kernels take their
    /// paths for contiguous rows.
    pub fn matrix_at(self, element: usize) -> Matrix {
        let (columns, stride) = self.inner_axis(0);
        self.matrix(element, [self.inner_axis(1).1, if columns == 1 { 1 } else { stride }])
    }

    /// The last two axes, as a matrix at element 0 of the buffer, which the caller must offset to the matrix that it
    /// wants. `None` unless the dtype is F32, F16 or BF16.
    pub fn base_matrix(self) -> Option<Matrix> {
        (self.dtype.widened() == DType::F32).then(|| self.matrix_at(0))
    }

    /// The matrix at the view's own offset, which is the first of its batch. `None` unless the dtype is F32, F16 or
    /// BF16.
    pub fn first_matrix(self) -> Option<Matrix> {
        Some(self.base_matrix()?.offset(self.layout.offset as isize))
    }
}

/// One op that a tuned kernel is about to run: its inputs, its first output, and its source of scratch memory.
///
/// The kernels' safety rests on four facts. The op's constructor has checked the shapes. [`View::new`] has checked that
/// each view lies within its buffer, except the view of a [prepacked](Self::prepacked) weight. The device layer ensures
/// that the output has no other user, and that nothing else writes the inputs while the op runs.
pub(super) struct TunedOp<'a> {
    pub engine: Engine<'a>,
    pub name: &'static str,
    pub inputs: ArrayVec<View<'a>, { Op::MAX_INPUTS }>,
    pub output: View<'a>,
    /// The panels of a weight that was packed in advance, and whose original elements were discarded. If this is set,
    /// the weight's view in `inputs` has a null buffer: its dtype and layout are valid, but it must never be read.
    pub prepacked: Option<Panels>,
    workspace: &'a dyn Workspace,
}

impl<'a> TunedOp<'a> {
    /// Gives `None`, so that the tuned path declines, if an operand is empty, reaches past its buffer, or is a
    /// prepacked weight whose panels this op cannot use.
    pub fn new(
        engine: Engine<'a>,
        op: &'a Op,
        bindings: &[Binding],
        outputs: &[Binding],
        workspace: &'a dyn Workspace,
    ) -> Option<Self> {
        let output = View::new(op.outputs.first()?, outputs.first()?)?;
        let mut inputs = ArrayVec::new();
        let prepacked = weights::prepacked(op, bindings);
        for (index, spec @ Spec { dtype, layout }) in op.inputs.iter().enumerate() {
            let view = match prepacked {
                Some(_) if index == weights::WEIGHT => View { dtype: *dtype, layout, buffer: std::ptr::null_mut() },
                _ => View::new(spec, bindings.get(index)?)?,
            };
            inputs.try_push(view).ok()?;
        }
        Some(Self { engine, name: op.name, inputs, output, prepacked, workspace })
    }

    /// Whether the first input and the output are F32, and the output is contiguous and row-major. It says nothing of
    /// the other inputs, or of any input's strides.
    pub fn is_plain_f32(&self) -> bool {
        let is_f32 = |view: &View| view.dtype == DType::F32;
        self.inputs.first().is_some_and(is_f32) && is_f32(&self.output) && self.output.layout.is_contiguous()
    }

    /// Allocates memory that is aligned to a cache line, and may hold anything. The pointer stays valid after the
    /// handle is dropped here, because the workspace holds the allocation until the op ends.
    pub fn temporary(&self, bytes: usize) -> Result<*mut u8> {
        start_of(&self.workspace.temporary(bytes as u64)?, bytes)
    }

    /// The address of an input's copy from [`Workspace::packed`], or `None` if the workspace keeps none, in which case
    /// `pack` is not called. The copy is aligned to a cache line, and lasts until the op ends.
    pub fn packed(
        &self,
        input: usize,
        format: &PackFormat,
        bytes: usize,
        pack: impl Fn(*mut u8) -> Result<()>,
    ) -> Result<Option<*const u8>> {
        let copy = self.workspace.packed(input, format, bytes as u64, &|memory| pack(start_of(memory, bytes)?))?;
        copy.map(|memory| Ok(start_of(&memory, bytes)?.cast_const())).transpose()
    }

    /// The output, as dense rows of `row_len` elements. The caller must have checked that it is F32 and has no gaps.
    pub fn target(&self, row_len: usize) -> Target {
        Target::new(self.output.address(self.output.layout.offset).cast_mut().cast(), row_len)
    }
}

fn start_of(memory: &Memory, bytes: usize) -> Result<*mut u8> {
    Ok(memory.get::<HostBuffer>()?.range(&(0..bytes as u64))?.0)
}

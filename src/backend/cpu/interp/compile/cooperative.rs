//! Compiles cooperative matrices. A matrix is a list of fragments, as [`MATRIX_LANE_XOR`] describes. So a load or a store
//! is an ordinary one for each fragment, which checked mode follows like any other, and only the product is special.

use naga::{CooperativeData, Expression, Handle, Span};

use super::{Compiler, Frame, Pointer, operators};
use crate::Result;
use crate::backend::cpu::interp::program::{Instr, Reg};
use crate::backend::cpu::interp::{MATRIX_LANE_XOR, SUBGROUP_LANES};
use crate::kernel::{ItemIndex, MatrixStart, MatrixType};

impl Compiler<'_> {
    /// Refuses cooperative matrices in a workgroup whose last subgroup would lack some of their elements.
    pub(super) fn expect_whole_subgroups(&mut self) -> Result<()> {
        if self.shader.matrices.types.is_empty() {
            return Ok(());
        }
        self.tie_to_subgroups();
        match self.shader.invocations() % SUBGROUP_LANES as u64 {
            0 => Ok(()),
            _ => Err(self.unsupported(format!("cooperative matrices in a part of a subgroup of {SUBGROUP_LANES}"))),
        }
    }

    pub(super) fn load_matrix(
        &mut self,
        frame: &mut Frame,
        matrix: Handle<Expression>,
        data: &CooperativeData,
    ) -> Result<Vec<Reg>> {
        let span = frame.function.expressions.get_span(matrix);
        let elements = self.element_pointers(frame, matrix, data, span)?;
        elements.iter().map(|element| Ok(self.load(element, span)?[0])).collect()
    }

    pub(super) fn store_matrix(
        &mut self,
        frame: &mut Frame,
        matrix: Handle<Expression>,
        data: &CooperativeData,
        span: Span,
    ) -> Result<()> {
        let (fragments, elements) = (self.scalars(frame, matrix)?, self.element_pointers(frame, matrix, data, span)?);
        elements.iter().zip(fragments).try_for_each(|(element, fragment)| self.store(element, vec![fragment], span))
    }

    pub(super) fn multiply_matrices(
        &mut self,
        frame: &mut Frame,
        result: Handle<Expression>,
        matrices: [Handle<Expression>; 3],
    ) -> Result<Vec<Reg>> {
        let operands = matrices.iter().map(|&it| self.scalars(frame, it)).collect::<Result<Vec<_>>>()?.concat();
        if self.checked {
            let (zero, span) = (self.code.constant(0), frame.function.expressions.get_span(result));
            self.code.push(Instr::CheckMatrix { start_and_stride: [zero; 2], span });
        }
        let to = Vec::from_iter((0..operands.len() / 3).map(|_| self.code.register()));
        self.code.push(Instr::MultiplyMatrices { to: to.clone(), operands, truncates: self.code.is_loose });
        Ok(self.rounded(frame, result, to))
    }

    /// For each fragment of `matrix`, a pointer to the lane's element in memory.
    fn element_pointers(
        &mut self,
        frame: &mut Frame,
        matrix: Handle<Expression>,
        data: &CooperativeData,
        span: Span,
    ) -> Result<Vec<Pointer>> {
        let module = &self.shader.module;
        let (Some(MatrixType { side, scalar, .. }), Some(MatrixStart { array, index, item_len })) = (
            MatrixType::of(frame.type_of(module, matrix)),
            MatrixStart::of(module, frame.function, frame.info, data.pointer),
        ) else {
            return Err(self.unsupported("a cooperative matrix outside an array"));
        };
        let (array, stride) = (self.pointer(frame, array)?, self.scalar(frame, data.stride)?);
        let first = match index {
            ItemIndex::Known(index) => self.code.constant(index.into()),
            ItemIndex::Computed(index) => self.scalar(frame, index)?,
        };
        if self.checked {
            let start = self.pointer(frame, data.pointer)?;
            let start = self.byte_offset(&start, scalar.width);
            let stride = self.code.apply_const(operators::MULTIPLY, stride, item_len * u32::from(scalar.width));
            self.code.push(Instr::CheckMatrix { start_and_stride: [start, stride], span });
        }
        let lane = self.subgroup_lane();
        let in_fragment = self.code.apply_const(operators::BIT_XOR, lane, MATRIX_LANE_XOR as u32);
        let pointer_to = |fragment_start: u32| {
            let element = self.code.apply_const(operators::ADD, in_fragment, fragment_start);
            let [row, column] =
                [operators::DIVIDE, operators::REMAINDER].map(|op| self.code.apply_const(op, element, side));
            let (line, in_line) = if data.row_major { (row, column) } else { (column, row) };
            let [item, component] =
                [operators::DIVIDE, operators::REMAINDER].map(|op| self.code.apply_const(op, in_line, item_len));
            let line_start = self.code.apply(operators::MULTIPLY, &[line, stride]);
            let index = self.code.fold(operators::ADD, vec![line_start, item, first])[0];
            let item = self.item_pointer(array.clone(), index, span)?;
            if item_len == 1 { Ok(item) } else { self.item_pointer(item, component, span) }
        };
        (0..side * side).step_by(SUBGROUP_LANES).map(pointer_to).collect()
    }
}

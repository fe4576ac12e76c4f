//! Compiles naga's expressions, each to a list of scalar registers or to a pointer.

use naga::{BinaryOperator, Expression, Handle, Literal, MathFunction, RelationalFunction, TypeInner};

use super::math::{Algebra, transposed};
use super::operators;
use super::types::Packing;
use super::{Compiler, Frame, Pointer, Value};
use crate::Result;
use crate::backend::cpu::interp::half::ROUND_TO_HALF;
use crate::backend::cpu::interp::program::Reg;
use crate::kernel::ScalarType;

impl Frame<'_> {
    pub(super) fn type_of<'m>(&'m self, module: &'m naga::Module, expression: Handle<Expression>) -> &'m TypeInner {
        self.info[expression].ty.inner_with(&module.types)
    }
}

impl Compiler<'_> {
    /// The expression's value. The expression is compiled now, unless it already has been in this frame.
    pub(super) fn value(&mut self, frame: &mut Frame, expression: Handle<Expression>) -> Result<Value> {
        if let Some(value) = &frame.values[expression.index()] {
            return Ok(value.clone());
        }
        let value = self.evaluate(frame, expression)?;
        frame.values[expression.index()] = Some(value.clone());
        Ok(value)
    }

    pub(super) fn scalars(&mut self, frame: &mut Frame, expression: Handle<Expression>) -> Result<Vec<Reg>> {
        match self.value(frame, expression)? {
            Value::Scalars(scalars) => Ok(scalars),
            Value::Pointer(_) => Err(self.unsupported("a pointer used as a value")),
        }
    }

    pub(super) fn scalar(&mut self, frame: &mut Frame, expression: Handle<Expression>) -> Result<Reg> {
        Ok(self.scalars(frame, expression)?[0])
    }

    pub(super) fn pointer(&mut self, frame: &mut Frame, expression: Handle<Expression>) -> Result<Pointer> {
        match self.value(frame, expression)? {
            Value::Pointer(pointer) => Ok(pointer),
            Value::Scalars(_) => Err(self.unsupported("a value used as a pointer")),
        }
    }

    pub(super) fn zeros(&mut self, ty: Handle<naga::Type>) -> Result<Vec<Reg>> {
        Ok(vec![self.code.constant(0); self.size(&self.inner(ty), Packing::Registers)? as usize])
    }

    /// An expression of the module, which naga has already folded.
    pub(super) fn constant_expression(&mut self, expression: Handle<Expression>) -> Result<Vec<Reg>> {
        self.construct(&self.shader.module.global_expressions[expression], Self::constant_expression)
    }

    /// Compiles the expressions that only assemble a value: literals, constants and constructors. `part` compiles their
    /// components.
    fn construct(
        &mut self,
        expression: &Expression,
        mut part: impl FnMut(&mut Self, Handle<Expression>) -> Result<Vec<Reg>>,
    ) -> Result<Vec<Reg>> {
        match *expression {
            Expression::Literal(literal) => {
                let bits = match literal {
                    Literal::Bool(value) => value.into(),
                    Literal::U32(value) => value.into(),
                    Literal::I32(value) => (value as u32).into(),
                    Literal::F16(value) => value.to_f32().to_bits().into(),
                    Literal::F32(value) => value.to_bits().into(),
                    Literal::F64(value) => value.to_bits(),
                    other => return Err(self.unsupported(format!("the literal {other:?}"))),
                };
                Ok(vec![self.code.constant(bits)])
            }
            Expression::Constant(constant) => self.constant_expression(self.shader.module.constants[constant].init),
            Expression::ZeroValue(ty) => self.zeros(ty),
            Expression::Splat { size, value } => Ok(part(self, value)?.repeat(size as usize)),
            Expression::Compose { ref components, .. } => {
                Ok(components.iter().map(|&component| part(self, component)).collect::<Result<Vec<_>>>()?.concat())
            }
            ref other => Err(self.unsupported(format!("the expression {other:?}"))),
        }
    }

    /// Compiles the expressions that may be pointers, and passes the others to [`Self::compute`].
    fn evaluate(&mut self, frame: &mut Frame, handle: Handle<Expression>) -> Result<Value> {
        let (module, function) = (&self.shader.module, frame.function);
        let span = function.expressions.get_span(handle);
        Ok(match function.expressions[handle] {
            Expression::FunctionArgument(index) => frame.arguments[index as usize].clone(),
            Expression::GlobalVariable(variable) => Value::Pointer(self.globals[variable.index()].clone()),
            Expression::LocalVariable(variable) => Value::Pointer(frame.locals[variable.index()].clone()),
            Expression::AccessIndex { base, index } => match self.value(frame, base)? {
                Value::Pointer(pointer) => Value::Pointer(self.member_pointer(pointer, index, span)?),
                Value::Scalars(scalars) => {
                    let (ty, start) = self.part(frame.type_of(module, base), index, Packing::Registers)?;
                    Value::Scalars(scalars[start as usize..][..self.size(&ty, Packing::Registers)? as usize].to_vec())
                }
            },
            Expression::Access { base, index } => {
                let index = self.scalar(frame, index)?;
                match self.value(frame, base)? {
                    Value::Pointer(pointer) => Value::Pointer(self.item_pointer(pointer, index, span)?),
                    Value::Scalars(scalars) => {
                        Value::Scalars(self.item(&scalars, frame.type_of(module, base), index, span)?)
                    }
                }
            }
            _ => Value::Scalars(self.compute(frame, handle)?),
        })
    }

    /// The item of an array, vector or matrix value at an index that is known only at run time.
    fn item(&mut self, scalars: &[Reg], ty: &TypeInner, index: Reg, span: naga::Span) -> Result<Vec<Reg>> {
        let items = self.items(ty, Packing::Registers)?;
        let len = self.code.constant(items.count.unwrap_or(0).into());
        self.check_bound(index, len, span);
        let item_scalars = self.scalars_in(&items.ty, Packing::Registers)?;
        let extract = |(kind, offset): (ScalarType, u32)| {
            let choices: Vec<Reg> = scalars[offset as usize..].iter().copied().step_by(items.stride as usize).collect();
            self.extract(index, &choices, kind)
        };
        Ok(item_scalars.into_iter().map(extract).collect())
    }

    /// The scalar type of a scalar, vector or matrix expression.
    fn stored_kind_of(&self, frame: &Frame, expression: Handle<Expression>) -> Result<ScalarType> {
        let ty = frame.type_of(&self.shader.module, expression);
        self.kind(ty.scalar().ok_or_else(|| self.unsupported(format!("arithmetic on {ty:?}")))?)
    }

    /// The type in which arithmetic on the expression is done: its scalar type, but `f32` for an f16.
    pub(super) fn kind_of(&self, frame: &Frame, expression: Handle<Expression>) -> Result<ScalarType> {
        self.stored_kind_of(frame, expression).map(|kind| if kind == ScalarType::F16 { ScalarType::F32 } else { kind })
    }

    /// Rounds the results of arithmetic to f16, if that is the expression's scalar type.
    pub(super) fn rounded(&mut self, frame: &Frame, expression: Handle<Expression>, scalars: Vec<Reg>) -> Vec<Reg> {
        match frame.type_of(&self.shader.module, expression).scalar() {
            Some(naga::Scalar::F16) => self.code.map(ROUND_TO_HALF, &[&scalars]),
            _ => scalars,
        }
    }

    fn operands(&mut self, frame: &mut Frame, operands: &[Handle<Expression>]) -> Result<Vec<Vec<Reg>>> {
        operands.iter().map(|&operand| self.scalars(frame, operand)).collect()
    }

    fn map(&mut self, frame: &mut Frame, op: operators::OpRef, operands: &[Handle<Expression>]) -> Result<Vec<Reg>> {
        let operands = self.operands(frame, operands)?;
        Ok(self.code.map(op, &operands.iter().map(Vec::as_slice).collect::<Vec<_>>()))
    }

    fn binary(&mut self, frame: &mut Frame, op: BinaryOperator, sides: [Handle<Expression>; 2]) -> Result<Vec<Reg>> {
        use TypeInner::{Matrix, Vector};
        let (kind, operands) = (self.kind_of(frame, sides[0])?, self.operands(frame, &sides)?);
        let mut algebra = Algebra { code: &mut self.code, kind };
        let result = match (op, sides.map(|side| frame.type_of(&self.shader.module, side))) {
            (BinaryOperator::Multiply, [&Matrix { columns: inner, .. }, Matrix { .. } | Vector { .. }])
            | (BinaryOperator::Multiply, [&Vector { size: inner, .. }, Matrix { .. }]) => {
                algebra.product(&operands[0], &operands[1], inner as usize)
            }
            _ => algebra.binary(&operands[0], op, &operands[1]),
        };
        result.ok_or_else(|| self.unsupported(format!("{op:?} of {kind:?}")))
    }

    fn math(
        &mut self,
        frame: &mut Frame,
        function: MathFunction,
        arguments: &[Handle<Expression>],
    ) -> Result<Vec<Reg>> {
        let (kind, operands) = (self.kind_of(frame, arguments[0])?, self.operands(frame, arguments)?);
        let operands: Vec<&[Reg]> = operands.iter().map(Vec::as_slice).collect();
        let result = match (function, frame.type_of(&self.shader.module, arguments[0])) {
            (MathFunction::Transpose, &TypeInner::Matrix { rows, .. }) => Some(transposed(operands[0], rows as usize)),
            _ => Algebra { code: &mut self.code, kind }.call(function, &operands),
        };
        result.ok_or_else(|| self.unsupported(format!("{function:?} of {kind:?}")))
    }

    /// Compiles an expression whose result is a value, not a pointer.
    fn compute(&mut self, frame: &mut Frame, handle: Handle<Expression>) -> Result<Vec<Reg>> {
        let function = frame.function;
        match function.expressions[handle] {
            Expression::Load { pointer } => {
                let spans = [handle, pointer].map(|expression| function.expressions.get_span(expression));
                let pointer = self.pointer(frame, pointer)?;
                self.load(&pointer, if spans[0].is_defined() { spans[0] } else { spans[1] })
            }
            Expression::ArrayLength(pointer) => {
                let pointer = self.pointer(frame, pointer)?;
                Ok(vec![self.len(&pointer)?])
            }
            Expression::Swizzle { size, vector, pattern } => {
                let scalars = self.scalars(frame, vector)?;
                Ok(pattern[..size as usize].iter().map(|&component| scalars[component as usize]).collect())
            }
            Expression::Unary { op, expr } => {
                self.map(frame, operators::unary(op, self.kind_of(frame, expr)?), &[expr])
            }
            Expression::Binary { op, left, right } => {
                self.binary(frame, op, [left, right]).map(|scalars| self.rounded(frame, handle, scalars))
            }
            Expression::Select { condition, accept, reject } => {
                let op = operators::select(self.kind_of(frame, accept)? == ScalarType::F64);
                self.map(frame, op, &[reject, accept, condition])
            }
            Expression::Relational { fun: fun @ (RelationalFunction::All | RelationalFunction::Any), argument } => {
                let scalars = self.scalars(frame, argument)?;
                Ok(self.code.fold(if fun == RelationalFunction::All { operators::AND } else { operators::OR }, scalars))
            }
            Expression::Math { fun, arg, arg1, arg2, arg3 } => {
                let arguments: Vec<_> = [Some(arg), arg1, arg2, arg3].into_iter().flatten().collect();
                self.math(frame, fun, &arguments).map(|scalars| self.rounded(frame, handle, scalars))
            }
            Expression::As { expr, .. } => {
                let (from, to) = (self.stored_kind_of(frame, expr)?, self.kind_of(frame, handle)?);
                let scalars = match operators::convert(from, to) {
                    Some(op) => {
                        let operand = self.scalars(frame, expr)?;
                        let operand = Algebra { code: &mut self.code, kind: from }.flushed(&operand);
                        self.code.map(op, &[&operand])
                    }
                    None => self.scalars(frame, expr)?,
                };
                Ok(self.rounded(frame, handle, scalars))
            }
            Expression::Bitcast { expr, .. } => {
                let (kind, to) = (self.stored_kind_of(frame, expr)?, self.stored_kind_of(frame, handle)?);
                let scalars = self.scalars(frame, expr)?;
                let cast = Algebra { code: &mut self.code, kind }.bitcast(scalars, to);
                let cast = cast.ok_or_else(|| self.unsupported(format!("a bitcast from {kind:?} to {to:?}")))?;
                self.expect_no_special_constant(&cast, to, function.expressions.get_span(handle)).map(|()| cast)
            }
            Expression::CooperativeLoad { ref data, .. } => self.load_matrix(frame, handle, data),
            Expression::CooperativeMultiplyAdd { a, b, c } => self.multiply_matrices(frame, handle, [a, b, c]),
            ref other => self.construct(other, |compiler, part| compiler.scalars(frame, part)),
        }
    }
}

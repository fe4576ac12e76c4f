//! Compiles expressions.

use naga::{BinaryOperator, Expression, Handle, Literal, MathFunction, RelationalFunction, TypeInner};

use super::operators::{self, Kind};
use super::types::Packing;
use super::{Compiler, Frame, Pointer, Value};
use crate::Result;
use crate::backend::cpu::interp::lane_op::LaneOp;
use crate::backend::cpu::interp::program::Reg;

impl Frame<'_> {
    fn type_of<'m>(&'m self, module: &'m naga::Module, expression: Handle<Expression>) -> &'m TypeInner {
        self.info[expression].ty.inner_with(&module.types)
    }
}

impl Compiler<'_> {
    /// The expression's value. It is compiled here unless that has happened before.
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

    /// The expressions that only put a value together, from parts that `part` compiles.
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

    fn item(&mut self, scalars: &[Reg], ty: &TypeInner, index: Reg, span: naga::Span) -> Result<Vec<Reg>> {
        let items = self.items(ty, Packing::Registers)?;
        let len = self.code.constant(items.count.unwrap_or(0).into());
        self.check_bound(index, len, span);
        let pick = |(kind, offset): (Kind, u32)| {
            let choices: Vec<Reg> = scalars[offset as usize..].iter().copied().step_by(items.stride as usize).collect();
            (choices, kind)
        };
        let picks: Vec<_> = self.scalars_in(&items.ty, Packing::Registers)?.into_iter().map(pick).collect();
        Ok(picks.into_iter().map(|(choices, kind)| self.pick(index, &choices, kind)).collect())
    }

    /// The scalar type of a scalar or vector expression.
    fn kind_of(&self, frame: &Frame, expression: Handle<Expression>) -> Result<Kind> {
        match *frame.type_of(&self.shader.module, expression) {
            TypeInner::Scalar(scalar) | TypeInner::Vector { scalar, .. } => self.kind(scalar),
            ref other => Err(self.unsupported(format!("arithmetic on {other:?}"))),
        }
    }

    /// Applies `op` to each component. A scalar argument serves them all.
    fn map(&mut self, frame: &mut Frame, op: &'static LaneOp, arguments: &[Handle<Expression>]) -> Result<Vec<Reg>> {
        let arguments = arguments.iter().map(|&argument| self.scalars(frame, argument)).collect::<Result<Vec<_>>>()?;
        let width = arguments.iter().map(Vec::len).max().unwrap_or(0);
        let components = |k: usize| arguments.iter().map(|scalars| scalars[k % scalars.len()]).collect::<Vec<_>>();
        Ok((0..width).map(|k| self.code.apply(op, &components(k))).collect())
    }

    fn fold(&mut self, op: &'static LaneOp, scalars: Vec<Reg>) -> Vec<Reg> {
        scalars.into_iter().reduce(|a, b| self.code.apply(op, &[a, b])).into_iter().collect()
    }

    fn binary_op(&self, op: BinaryOperator, kind: Kind) -> Result<&'static LaneOp> {
        operators::binary(op, kind).ok_or_else(|| self.unsupported(format!("{op:?} of {kind:?}")))
    }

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
                self.kind_of(frame, right)?;
                self.map(frame, self.binary_op(op, self.kind_of(frame, left)?)?, &[left, right])
            }
            Expression::Select { condition, accept, reject } => self.map(
                frame,
                operators::select(self.kind_of(frame, accept)? == Kind::F64),
                &[reject, accept, condition],
            ),
            Expression::Relational { fun: fun @ (RelationalFunction::All | RelationalFunction::Any), argument } => {
                let scalars = self.scalars(frame, argument)?;
                Ok(self.fold(if fun == RelationalFunction::All { operators::AND } else { operators::OR }, scalars))
            }
            Expression::Math { fun: MathFunction::Dot, arg, arg1: Some(other), .. } => {
                let kind = self.kind_of(frame, arg)?;
                let products = self.map(frame, self.binary_op(BinaryOperator::Multiply, kind)?, &[arg, other])?;
                Ok(self.fold(self.binary_op(BinaryOperator::Add, kind)?, products))
            }
            Expression::Math { fun, arg, arg1, arg2, .. } => {
                let kind = self.kind_of(frame, arg)?;
                let op = operators::math(fun, kind).ok_or_else(|| self.unsupported(format!("{fun:?} of {kind:?}")))?;
                self.map(frame, op, &[Some(arg), arg1, arg2].into_iter().flatten().collect::<Vec<_>>())
            }
            Expression::As { expr, target } => {
                match operators::convert(self.kind_of(frame, expr)?, self.kind(target)?) {
                    Some(op) => self.map(frame, op, &[expr]),
                    None => self.scalars(frame, expr),
                }
            }
            Expression::Bitcast { expr, .. } => {
                let scalars = self.scalars(frame, expr)?;
                Ok(match [expr, handle].map(|side| self.kind_of(frame, side).map(|kind| kind == Kind::F64)) {
                    [Ok(true), Ok(false)] => {
                        let halves = scalars
                            .into_iter()
                            .flat_map(|wide| [(operators::LOW_WORD, wide), (operators::HIGH_WORD, wide)]);
                        halves.map(|(op, wide)| self.code.apply(op, &[wide])).collect()
                    }
                    [Ok(false), Ok(true)] => {
                        scalars.chunks(2).map(|words| self.code.apply(operators::JOIN_WORDS, words)).collect()
                    }
                    [from, to] => from.and(to).map(|_| scalars)?,
                })
            }
            ref other => self.construct(other, |compiler, part| compiler.scalars(frame, part)),
        }
    }
}

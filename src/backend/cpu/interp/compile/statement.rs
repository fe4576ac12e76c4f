//! Compiles statements. Structured control flow stays structured, and every jump becomes an exit from a scope.

use naga::{AtomicFunction, Barrier, Expression, Handle, Span, Statement, SwitchValue};

use super::operators;
use super::{Compiler, Frame, Value};
use crate::Result;
use crate::backend::cpu::interp::program::{Instr, Masking, Reg, ScopeId};
use crate::kernel::ScalarType;

/// Whether any lane can reach the next statement.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flow {
    Continues,
    Ends,
}

/// Compiles one side of a branch.
type Side<'s, 'a> = &'s dyn Fn(&mut Compiler<'a>, &mut Frame) -> Result<Flow>;

impl Frame<'_> {
    /// Gives its value to the expression, if any, that stands for a statement's result.
    fn set_result(&mut self, result: impl Into<Option<Handle<Expression>>>, scalars: Vec<Reg>) {
        if let Some(result) = result.into() {
            self.values[result.index()] = Some(Value::Scalars(scalars));
        }
    }
}

impl<'a> Compiler<'a> {
    pub(super) fn block(&mut self, frame: &mut Frame, block: &naga::Block) -> Result<Flow> {
        for (statement, &span) in block.span_iter() {
            if self.statement(frame, statement, span)? == Flow::Ends {
                return Ok(Flow::Ends);
            }
        }
        Ok(Flow::Continues)
    }

    fn statement(&mut self, frame: &mut Frame, statement: &Statement, span: Span) -> Result<Flow> {
        match *statement {
            Statement::Emit(ref range) => {
                for expression in range.clone() {
                    frame.values[expression.index()] = None;
                    self.value(frame, expression)?;
                }
            }
            Statement::Block(ref block) => return self.block(frame, block),
            Statement::If { condition, ref accept, ref reject } => {
                let condition = self.scalar(frame, condition)?;
                return self.branch(frame, condition, &|this, frame| this.block(frame, accept), &|this, frame| {
                    this.block(frame, reject)
                });
            }
            Statement::Switch { selector, ref cases } => {
                let selector = self.scalar(frame, selector)?;
                self.switch(frame, selector, cases)?;
            }
            Statement::Loop { ref body, ref continuing, break_if } => {
                self.compile_loop(frame, body, continuing, break_if, span)?
            }
            Statement::Break => return self.exit(frame.breaks.last()),
            Statement::Continue => return self.exit(frame.continues.last()),
            Statement::Return { value } => {
                let values = value.map(|value| self.scalars(frame, value)).transpose()?.unwrap_or_default();
                return self.compile_return(frame, values);
            }
            Statement::ControlBarrier(barrier) | Statement::MemoryBarrier(barrier) => self.barrier(barrier, span),
            Statement::Store { pointer, value } => {
                let (pointer, values) = (self.pointer(frame, pointer)?, self.scalars(frame, value)?);
                self.store(&pointer, values, span)?;
            }
            Statement::Atomic { pointer, fun, value, result } => {
                let (pointer, value) = (self.pointer(frame, pointer)?, self.scalar(frame, value)?);
                let expected = match fun {
                    AtomicFunction::Exchange { compare: Some(expected) } => Some(self.scalar(frame, expected)?),
                    _ => None,
                };
                let mut scalars = vec![self.atomic(&pointer, fun, [value, expected.unwrap_or(value)], span)?];
                scalars.extend(expected.map(|expected| self.code.apply(operators::EQUAL, &[scalars[0], expected])));
                frame.set_result(result, scalars);
            }
            Statement::WorkGroupUniformLoad { pointer, result } => {
                let pointer = self.pointer(frame, pointer)?;
                self.barrier(Barrier::WORK_GROUP, span);
                frame.set_result(result, self.load(&pointer, span)?);
                self.barrier(Barrier::WORK_GROUP, span);
            }
            Statement::Call { function, ref arguments, result } => {
                let arguments = arguments.iter().map(|&argument| self.value(frame, argument)).collect::<Result<_>>()?;
                frame.set_result(result, self.call(function, arguments)?);
            }
            Statement::SubgroupBallot { result, predicate } => {
                self.ballot(frame, predicate).map(|scalars| frame.set_result(result, scalars))?;
            }
            Statement::SubgroupGather { mode, argument, result } => {
                self.gather(frame, mode, argument, span).map(|scalars| frame.set_result(result, scalars))?;
            }
            Statement::SubgroupCollectiveOperation { op, collective_op, argument, result } => {
                let scalars = self.collective(frame, (op, collective_op), argument)?;
                frame.set_result(result, scalars);
            }
            Statement::CooperativeStore { target, ref data } => self.store_matrix(frame, target, data, span)?,
            _ => {
                return Err(self.unsupported(format!("the statement at {}", self.shader.source.describe(span))));
            }
        }
        Ok(Flow::Continues)
    }

    fn barrier(&mut self, barrier: Barrier, span: Span) {
        self.merges_groups = false;
        if self.checked {
            self.code.push(Instr::Barrier { barrier, span });
        }
    }

    fn exit(&mut self, scope: Option<&ScopeId>) -> Result<Flow> {
        let &scope = scope.ok_or_else(|| self.unsupported("a jump out of nothing"))?;
        self.code.exit(scope);
        Ok(Flow::Ends)
    }

    fn compile_return(&mut self, frame: &mut Frame, values: Vec<Reg>) -> Result<Flow> {
        // The function's only `return` needs neither an assignment nor an exit.
        if frame.nesting == 0 && !self.code.has_exit(frame.scope) {
            frame.result = values;
            return Ok(Flow::Ends);
        }
        for ((&to, from), &kind) in frame.result.iter().zip(values).zip(&frame.result_kinds) {
            self.code.assign(to, from, Masking { wide: kind == ScalarType::F64, owner: None });
        }
        self.exit(Some(&frame.scope))
    }

    /// Compiles a block that some lanes may skip or repeat, and returns its instructions.
    fn nested(&mut self, frame: &mut Frame, compile: Side<'_, 'a>) -> Result<(Vec<Instr>, Flow)> {
        let outer = self.code.open_block();
        frame.nesting += 1;
        let flow = compile(self, frame)?;
        frame.nesting -= 1;
        Ok((self.code.close_block(outer), flow))
    }

    fn branch(
        &mut self,
        frame: &mut Frame,
        condition: Reg,
        accept: Side<'_, 'a>,
        reject: Side<'_, 'a>,
    ) -> Result<Flow> {
        if let Some(value) = self.code.constant_value(condition) {
            return if value == 0 { reject(self, frame) } else { accept(self, frame) };
        }
        let before = self.code.known.clone();
        let (accept, accept_flow) = self.nested(frame, accept)?;
        let after_accept = std::mem::replace(&mut self.code.known, before.clone());
        let (reject, reject_flow) = self.nested(frame, reject)?;
        let unchanged = |variable: &Reg, value: &Reg| {
            before.get(variable) == Some(value) && after_accept.get(variable) == Some(value)
        };
        self.code.known.retain(|variable, value| unchanged(variable, value));
        self.code.push(Instr::If { condition, accept, reject });
        Ok(if accept_flow == Flow::Ends { reject_flow } else { Flow::Continues })
    }

    /// Compiles a `switch` to a sequence of `if`s, in a scope that `break` exits.
    fn switch(&mut self, frame: &mut Frame, selector: Reg, cases: &[naga::SwitchCase]) -> Result<()> {
        let mut matches_of = |case: &naga::SwitchCase| match case.value {
            SwitchValue::I32(value) => Some(self.code.apply_const(operators::EQUAL, selector, value as u32)),
            SwitchValue::U32(value) => Some(self.code.apply_const(operators::EQUAL, selector, value)),
            SwitchValue::Default => None,
        };
        let matches: Vec<Option<Reg>> = cases.iter().map(&mut matches_of).collect();
        let nothing = self.code.constant(0);
        let any =
            matches.iter().flatten().fold(nothing, |any, &matched| self.code.apply(operators::OR, &[any, matched]));
        let default = self.code.apply_const(operators::EQUAL, any, 0);

        let scope = self.code.scope();
        frame.breaks.push(scope);
        let (body, _) = self.nested(frame, &|this, frame| {
            let mut falling = nothing;
            for (case, matched) in cases.iter().zip(&matches) {
                let taken = this.code.apply(operators::OR, &[falling, matched.unwrap_or(default)]);
                this.branch(frame, taken, &|this, frame| this.block(frame, &case.body), &|_, _| Ok(Flow::Continues))?;
                falling = if case.fall_through { taken } else { nothing };
            }
            Ok(Flow::Continues)
        })?;
        frame.breaks.pop();
        self.code.push_scope(scope, body);
        Ok(())
    }

    fn compile_loop(
        &mut self,
        frame: &mut Frame,
        body: &naga::Block,
        continuing: &naga::Block,
        break_if: Option<Handle<Expression>>,
        span: Span,
    ) -> Result<()> {
        let (whole, iteration) = (self.code.scope(), self.code.scope());
        frame.breaks.push(whole);
        frame.continues.push(iteration);
        self.code.known.clear();
        let (body, _) = self.nested(frame, &|this, frame| {
            let (first_part, _) = this.nested(frame, &|this, frame| this.block(frame, body))?;
            this.code.push_scope(iteration, first_part);
            this.block(frame, continuing)?;
            let Some(condition) = break_if else {
                return Ok(Flow::Continues);
            };
            let condition = this.scalar(frame, condition)?;
            this.branch(frame, condition, &|this, _| this.exit(Some(&whole)), &|_, _| Ok(Flow::Continues))
        })?;
        frame.breaks.pop();
        frame.continues.pop();
        self.code.known.clear();
        self.code.push_scope(whole, vec![Instr::Loop { body, carried: None, span }]);
        Ok(())
    }
}

//! Translates statements: control flow, stores, calls, atomics and barriers.

use naga::{AtomicFunction, Barrier, Block, Expression, Handle, Statement};

use super::convergence::Jump;
use super::function::{FunctionWriter, Operand};
use super::text::{as_condition, operand};
use super::unit::case_value;
use crate::Result;

impl FunctionWriter<'_, '_> {
    pub fn statements(&mut self, statements: &[Statement]) -> Result<()> {
        for statement in statements {
            self.statement(statement)?;
        }
        self.flush_pending()
    }

    /// Writes a line that has a side effect or leaves the block. Pending expressions are evaluated first.
    pub fn effect(&mut self, text: &str) -> Result<()> {
        self.flush_pending()?;
        self.line(text);
        Ok(())
    }

    fn statement(&mut self, statement: &Statement) -> Result<()> {
        match self.exit {
            Some(_) => self.tracked_statement(statement),
            None => self.plain_statement(statement),
        }
    }

    pub fn plain_statement(&mut self, statement: &Statement) -> Result<()> {
        match *statement {
            Statement::Emit(ref range) => range.clone().try_for_each(|handle| self.emit(handle)),
            // Names are unique within a function, so a block needs no C scope.
            Statement::Block(ref block) => self.statements(block),
            Statement::If { condition, ref accept, ref reject } => {
                let condition = self.value(condition)?;
                self.branch(condition, accept, reject)
            }
            Statement::Switch { selector, ref cases } => self.switch(selector, cases),
            Statement::Loop { ref body, ref continuing, break_if } => self.write_loop(body, continuing, break_if),
            Statement::Break => self.effect("break;"),
            Statement::Continue => match self.continue_labels.last() {
                Some(Some(label)) => self.effect(&format!("goto {label};")),
                _ => self.effect("continue;"),
            },
            Statement::Return { value: None } => self.effect("return;"),
            Statement::Return { value: Some(value) } => {
                let value = self.value(value)?;
                self.effect(&format!("return {value};"))
            }
            Statement::Store { pointer, value } => {
                let (place, value) = (self.place(pointer)?, self.value(value)?);
                self.has_effects |= !place.is_local;
                let target = self.accessed(pointer, &place)?;
                self.effect(&place.guarded(&format!("{target} = {value}")))
            }
            Statement::Call { function, ref arguments, result } => self.call(function, arguments, result),
            Statement::Atomic { pointer, fun, value, result } => self.atomic(pointer, fun, value, result),
            Statement::ControlBarrier(flags) | Statement::MemoryBarrier(flags)
                if flags.contains(Barrier::SUB_GROUP) =>
            {
                self.barrier("__syncwarp(lanes);")
            }
            Statement::ControlBarrier(_) => self.barrier("__syncthreads();"),
            Statement::MemoryBarrier(_) => self.barrier("__threadfence_block();"),
            Statement::WorkGroupUniformLoad { pointer, result } => {
                let place = self.place(pointer)?;
                self.barrier("__syncthreads();")?;
                self.name(result, &place.code)?;
                self.barrier("__syncthreads();")
            }
            Statement::SubgroupBallot { result, predicate } => self.ballot(predicate, result),
            Statement::SubgroupGather { mode, argument, result } => self.gather(mode, argument, result),
            Statement::SubgroupCollectiveOperation { op, collective_op, argument, result } => {
                self.reduce_or_scan(op, collective_op, argument, result)
            }
            Statement::CooperativeStore { target, data } => self.store_fragments(target, data),
            ref other => Err(self.unit.refuse_variant("statement", other)),
        }
    }

    fn emit(&mut self, handle: Operand) -> Result<()> {
        if self.is_pointer(handle) {
            let place = self.place(handle)?;
            self.places.insert(handle, place);
            return Ok(());
        }
        if let Expression::CooperativeMultiplyAdd { a, b, c } = self.function.expressions[handle] {
            return self.multiply_fragments(handle, [a, b, c]);
        }
        let code = self.expression(handle)?;
        self.evaluate(handle, code)
    }

    fn barrier(&mut self, text: &str) -> Result<()> {
        self.has_effects = true;
        self.effect(text)
    }

    pub fn branch(&mut self, condition: String, accept: &Block, reject: &Block) -> Result<()> {
        let (condition, first, second) = match accept.is_empty() {
            true => (format!("!{}", operand(&condition)), reject, accept),
            false => (as_condition(&condition), accept, reject),
        };
        if let ([Statement::Break], [], None) = (&first[..], &second[..], &self.exit) {
            return self.effect(&format!("if ({condition}) break;"));
        }
        self.effect(&format!("if ({condition}) {{"))?;
        self.statements(first)?;
        if !second.is_empty() {
            self.line("} else {");
            self.statements(second)?;
        }
        self.effect("}")
    }

    fn switch(&mut self, selector: Operand, cases: &[naga::SwitchCase]) -> Result<()> {
        let selector = as_condition(&self.value(selector)?);
        self.effect(&format!("switch ({selector}) {{"))?;
        for case in cases {
            let label = case_value(case.value).map_or("default:".into(), |value| format!("case {value}:"));
            if case.fall_through && case.body.is_empty() {
                self.line(&label);
                continue;
            }
            self.line(&format!("{label} {{"));
            self.statements(&case.body)?;
            if !case.fall_through && !case.body.last().is_some_and(Statement::is_terminator) {
                self.line("break;");
            }
            self.line("}");
        }
        self.effect("}")
    }

    fn write_loop(&mut self, body: &Block, continuing: &Block, break_if: Option<Operand>) -> Result<()> {
        self.effect("while (true) {")?;
        let has_continuing = !continuing.is_empty() || break_if.is_some();
        match body.iter().position(|statement| Jump::Continue.leaves(statement)).filter(|_| has_continuing) {
            // A `goto` may not skip a declaration, so the statements from the first `continue` on get their own scope.
            // WGSL forbids the continuing block to use their variables.
            Some(first_jump) => {
                let label = self.new_name("continuing");
                self.continue_labels.push(Some(label.clone()));
                self.statements(&body[..first_jump])?;
                self.line("{");
                self.statements(&body[first_jump..])?;
                self.line("}");
                self.line(&format!("{label}:;"));
            }
            None => {
                self.continue_labels.push(None);
                self.statements(body)?;
            }
        }
        self.continue_labels.pop();
        continuing.iter().try_for_each(|statement| self.statement(statement))?;
        if let Some(condition) = break_if {
            let condition = as_condition(&self.value(condition)?);
            self.effect(&format!("if ({condition}) break;"))?;
        }
        self.effect("}")
    }

    fn call(&mut self, function: Handle<naga::Function>, arguments: &[Operand], result: Option<Operand>) -> Result<()> {
        let mut codes = Vec::new();
        for &argument in arguments {
            codes.push(match self.is_pointer(argument) {
                true => self.place(argument)?.code,
                false => self.value(argument)?,
            });
        }
        let callee = &self.unit.callees[function.index()];
        codes.extend_from_slice(&callee.globals);
        codes.extend(callee.takes_lanes.then(|| "lanes".into()));
        let code = format!("{}({})", callee.name, codes.join(", "));
        self.has_effects |= callee.has_effects;
        match result {
            Some(result) if !callee.has_effects => self.evaluate(result, code),
            Some(result) => self.flush_pending().and_then(|()| self.name(result, &code)),
            None => self.effect(&format!("{code};")),
        }
    }

    fn atomic(
        &mut self,
        pointer: Operand,
        function: AtomicFunction,
        value: Operand,
        result: Option<Operand>,
    ) -> Result<()> {
        let kind = self.unit.shape(self.type_of(value))?.kind;
        if kind.is_float() {
            return Err(self.unit.refuse("the type atomic<f32>"));
        }
        let (name, expected) = match function {
            AtomicFunction::Add => ("atomicAdd", None),
            AtomicFunction::Subtract => ("atomicSub", None),
            AtomicFunction::And => ("atomicAnd", None),
            AtomicFunction::ExclusiveOr => ("atomicXor", None),
            AtomicFunction::InclusiveOr => ("atomicOr", None),
            AtomicFunction::Min => ("atomicMin", None),
            AtomicFunction::Max => ("atomicMax", None),
            AtomicFunction::Exchange { compare: None } => ("atomicExch", None),
            AtomicFunction::Exchange { compare: Some(expected) } => ("atomicCAS", Some(self.value(expected)?)),
        };
        let (place, value) = (self.place(pointer)?, self.value(value)?);
        self.has_effects = true;
        self.flush_pending()?;
        let operands = match &expected {
            Some(expected) => format!("&{}, {expected}, {value}", place.code),
            None => format!("&{}, {value}", place.code),
        };
        let Some(result) = result.filter(|&result| self.info[result].ref_count > 0) else {
            return self.effect(&place.guarded(&format!("{name}({operands})")));
        };
        let (ty, scalar) = (self.type_name_of(result)?, kind.c());
        let code = match expected {
            Some(expected) => {
                let address = format!("&{}", place.code);
                let arguments =
                    [(format!("{scalar}*"), address.as_str()), (scalar.into(), &expected), (scalar.into(), &value)];
                let body = format!("const {scalar} old = {name}(a, b, c); return {{old, old == b}};");
                self.unit.call("compare_exchange", &ty, &arguments, &body)
            }
            None => format!("{name}({operands})"),
        };
        self.name(result, &place.or_zero(code, &ty))
    }
}

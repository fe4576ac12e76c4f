//! Adds bounds checks to the loads and stores of cooperative matrices. naga checks only a matrix's first element, and
//! Vulkan's robust buffer access does not cover them, so a user's kernel could otherwise reach any memory.
//!
//! Each load or store becomes a call of a new function, which makes it only if the whole matrix is inside its array.
//! Otherwise a load gives zeros, and a store does nothing.

use naga::BinaryOperator::{self, Divide, Less, LessEqual, LogicalAnd, Subtract};
use naga::diagnostic_filter::StandardFilterableTriggeringRule::DerivativeUniformity;
use naga::diagnostic_filter::{DiagnosticFilter, DiagnosticFilterNode, FilterableTriggeringRule, Severity};
use naga::valid::FunctionInfo;
use naga::{ArraySize, Block, CooperativeData, Expression, Function, FunctionArgument, FunctionResult, Handle};
use naga::{Literal, Module, Range, Scalar, Span, Statement, Type, TypeInner};

use crate::kernel::user::blocks_mut;
use crate::kernel::{MatrixStart, MatrixType, Shader};

type Value = Handle<Expression>;

/// A copy of the shader's module, in which a user's matrices are checked.
pub(super) fn with_checked_matrices(shader: &Shader) -> Module {
    let mut module = shader.module.clone();
    if !shader.is_users || shader.matrices.types.is_empty() {
        return module;
    }
    // A function must come after those that it calls, so the arena is rebuilt with the new ones in between.
    let (functions, mut renumbered) = (std::mem::take(&mut module.functions), Vec::new());
    for (handle, function) in functions.iter() {
        let function = Caller::rewrite(&mut module, function, &shader.info[handle], &renumbered);
        renumbered.push(module.functions.append(function, functions.get_span(handle)));
    }
    let info = shader.info.get_entry_point(0);
    module.entry_points[0].function = Caller::rewrite(&mut module, &shader.entry().function, info, &renumbered);
    module
}

/// The rewriting of one of the user's functions.
struct Caller<'a> {
    module: &'a mut Module,
    old: &'a Function,
    info: &'a FunctionInfo,
    new: Function,
    /// The new handle of each earlier function, by the index of its old one.
    renumbered: &'a [Handle<Function>],
}

impl Caller<'_> {
    fn rewrite(module: &mut Module, old: &Function, info: &FunctionInfo, renumbered: &[Handle<Function>]) -> Function {
        let mut caller = Caller { module, old, info, new: old.clone(), renumbered };
        let mut body = std::mem::take(&mut caller.new.body);
        caller.block(&mut body);
        Function { body, ..caller.new }
    }

    fn block(&mut self, block: &mut Block) {
        for (mut statement, span) in std::mem::take(block).span_into_iter() {
            blocks_mut(&mut statement).into_iter().for_each(|inner| self.block(inner));
            match statement {
                Statement::Emit(range) => range.for_each(|value| block.push(self.evaluate(value), span)),
                Statement::CooperativeStore { target, data } => block.push(self.checked(target, data, true), span),
                Statement::Call { function, arguments, result } => {
                    block.push(self.call(self.renumbered[function.index()], arguments, result), span);
                }
                other => block.push(other, span),
            }
        }
    }

    fn evaluate(&mut self, value: Value) -> Statement {
        match self.old.expressions[value] {
            Expression::CooperativeLoad { data, .. } => self.checked(value, data, false),
            _ => Statement::Emit(Range::new_from_bounds(value, value)),
        }
    }

    fn call(&mut self, function: Handle<Function>, arguments: Vec<Value>, result: Option<Value>) -> Statement {
        if let Some(result) = result {
            self.new.expressions[result] = Expression::CallResult(function);
        }
        Statement::Call { function, arguments, result }
    }

    /// Adds the function that loads or stores `matrix` with a check, and returns a call of it.
    fn checked(&mut self, matrix: Value, data: CooperativeData, is_store: bool) -> Statement {
        let Self { old, info, .. } = *self;
        let mut helper =
            Helper { module: self.module, caller: old, info, function: Function::default(), passed: Vec::new() };
        helper.access(matrix, data, is_store);
        let Helper { mut function, passed, .. } = helper;
        // naga cannot tell that a whole subgroup takes the same side of the check.
        let triggering_rule = FilterableTriggeringRule::Standard(DerivativeUniformity);
        let inner = DiagnosticFilter { new_severity: Severity::Off, triggering_rule };
        let filter =
            self.module.diagnostic_filters.append(DiagnosticFilterNode { inner, parent: None }, Span::UNDEFINED);
        function.diagnostic_filter_leaf = Some(filter);
        let function = self.module.functions.append(function, Span::UNDEFINED);
        self.call(function, passed, (!is_store).then_some(matrix))
    }
}

/// Builds the function that makes one load or store.
struct Helper<'a> {
    module: &'a mut Module,
    caller: &'a Function,
    info: &'a FunctionInfo,
    function: Function,
    /// The caller's value for each of the function's arguments.
    passed: Vec<Value>,
}

/// A pointer, and what the function knows of the indices that led to it.
struct Place {
    pointer: Value,
    /// Whether every index is in bounds.
    is_inside: Value,
    /// How many items the innermost array has from the pointer on.
    room: Value,
}

impl Helper<'_> {
    fn access(&mut self, matrix: Value, data: CooperativeData, is_store: bool) {
        let side = MatrixType::of(self.type_of(matrix)).map_or(0, |matrix| matrix.side);
        let start = MatrixStart::of(self.module, self.caller, self.info, data.pointer);
        let (Place { pointer, is_inside, room }, stride) = (self.place(data.pointer), self.unsigned(data.stride));
        // The matrix takes `(side - 1) * stride + line` items. The test divides, so that nothing can overflow.
        let [line, strides] = [side / start.map_or(1, |it| it.item_len), side - 1].map(|it| self.number(it));
        let spare = self.binary(room, Subtract, line);
        let widest = self.binary(spare, Divide, strides);
        let tests = [self.binary(line, LessEqual, room), self.binary(stride, LessEqual, widest)];
        let condition = tests.into_iter().fold(is_inside, |all, test| self.binary(all, LogicalAnd, test));

        let (outer, data) = (std::mem::take(&mut self.function.body), CooperativeData { pointer, stride, ..data });
        let (inside, otherwise) = match self.caller.expressions[matrix] {
            Expression::CooperativeLoad { columns, rows, role, .. } if !is_store => {
                let ty = self.type_handle(matrix);
                self.function.result = Some(FunctionResult { ty, binding: None });
                let loaded = self.add(Expression::CooperativeLoad { columns, rows, role, data });
                (Statement::Return { value: Some(loaded) }, Some(self.add(Expression::ZeroValue(ty))))
            }
            _ => (Statement::CooperativeStore { target: self.argument(matrix), data }, None),
        };
        self.function.body.push(inside, Span::UNDEFINED);
        let accept = std::mem::replace(&mut self.function.body, outer);
        self.function.body.push(Statement::If { condition, accept, reject: Block::new() }, Span::UNDEFINED);
        self.function.body.push(Statement::Return { value: otherwise }, Span::UNDEFINED);
    }

    /// Repeats the caller's chain of accesses, since a pointer into a buffer cannot be an argument.
    fn place(&mut self, pointer: Value) -> Place {
        let (base, index) = match self.caller.expressions[pointer] {
            Expression::Access { base, index } => (base, Err(self.unsigned(index))),
            Expression::AccessIndex { base, index } => (base, Ok(index)),
            ref variable => {
                let is_inside = self.add(Expression::Literal(Literal::Bool(true)));
                return Place { pointer: self.add(variable.clone()), is_inside, room: self.number(1) };
            }
        };
        let outer = self.place(base);
        let pointee = self.type_of(base).pointer_base_type().map(|it| it.inner_with(&self.module.types).clone());
        let len = match (pointee, index) {
            (Some(TypeInner::Array { size: ArraySize::Constant(len), .. }), _) => self.number(len.get()),
            (Some(TypeInner::Struct { .. }), Ok(index)) => {
                return Place { pointer: self.add(Expression::AccessIndex { base: outer.pointer, index }), ..outer };
            }
            _ => self.add(Expression::ArrayLength(outer.pointer)),
        };
        let index = index.map_or_else(|computed| computed, |known| self.number(known));
        let in_bounds = self.binary(index, Less, len);
        Place {
            pointer: self.add(Expression::Access { base: outer.pointer, index }),
            is_inside: self.binary(outer.is_inside, LogicalAnd, in_bounds),
            room: self.binary(len, Subtract, index),
        }
    }

    fn type_of(&self, callers: Value) -> &TypeInner {
        self.info[callers].ty.inner_with(&self.module.types)
    }

    fn type_handle(&mut self, callers: Value) -> Handle<Type> {
        let inner = self.type_of(callers).clone();
        self.module.types.insert(Type { name: None, inner }, Span::UNDEFINED)
    }

    /// Adds an argument, for which the caller passes this value of its own.
    fn argument(&mut self, callers: Value) -> Value {
        let ty = self.type_handle(callers);
        self.function.arguments.push(FunctionArgument { name: None, ty, binding: None });
        self.passed.push(callers);
        self.add(Expression::FunctionArgument(self.passed.len() as u32 - 1))
    }

    /// As [`Self::argument`], for an integer. A negative one becomes huge, and so fails the check.
    fn unsigned(&mut self, callers: Value) -> Value {
        let expr = self.argument(callers);
        self.add(Expression::As { expr, target: Scalar::U32 })
    }

    fn number(&mut self, value: u32) -> Value {
        self.add(Expression::Literal(Literal::U32(value)))
    }

    fn binary(&mut self, left: Value, op: BinaryOperator, right: Value) -> Value {
        self.add(Expression::Binary { op, left, right })
    }

    fn add(&mut self, expression: Expression) -> Value {
        let needs_emit = !expression.needs_pre_emit();
        let value = self.function.expressions.append(expression, Span::UNDEFINED);
        if needs_emit {
            self.function.body.push(Statement::Emit(Range::new_from_bounds(value, value)), Span::UNDEFINED);
        }
        value
    }
}

#[cfg(test)]
mod tests {
    use naga::back::msl;
    use naga::valid::{Capabilities, ValidationFlags, Validator};

    use crate::kernel::user::{Choices, Definition};

    /// `tests/kernels` runs such kernels on Vulkan.
    #[test]
    fn checked_matrices_translate_for_metal() {
        let source = "enable wgpu_cooperative_matrix;
            @group(0) @binding(0) var<storage, read_write> y: array<f32>;
            var<workgroup> tiles: array<array<f32, 64>, 2>;
            fn tile(which: i32) -> coop_mat8x8<f32, C> { return coopLoad<coop_mat8x8<f32, C>>(&tiles[which][0]); }
            @compute @workgroup_size(32) fn main() { coopStoreT(tile(1), &y[u32(y[0])], u32(y[1])); }";
        let kernel = Definition::parse(source, "main").unwrap().specialized(Choices::default()).unwrap();
        let module = super::super::module_for_wgpu(&kernel.shader);
        let info = Validator::new(ValidationFlags::all(), Capabilities::COOPERATIVE_MATRIX).validate(&module).unwrap();
        let options = msl::Options { lang_version: (2, 3), ..Default::default() };
        let (text, _) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        let lines = Vec::from_iter(text.lines().map(str::trim));
        for access in ["return NagaCooperativeLoad(", "simdgroup_store("] {
            let at = lines.iter().position(|line| line.starts_with(access)).unwrap();
            assert!(lines[at - 1].starts_with("if ("), "{text}");
        }
    }
}

//! A taint analysis that finds whether a value loaded from a buffer can reach an index, in which case the shader needs
//! bounds checks.
//!
//! An expression is *data* if it depends on any variable but the uniform and the function's own. Each function is
//! analysed until nothing changes. The analysis is conservative: where it cannot tell, it says yes.

use naga::{AddressSpace, Block, Expression, Function, Handle, Module, Statement};
use rustc_hash::FxHashMap;

use super::Shader;
use super::ir::root_of;
use super::user::blocks;

impl Shader {
    /// Whether some index depends on a tensor's elements, by its value or by the branches that led to it.
    pub fn indexes_by_data(&self) -> bool {
        let mut search = Search { module: &self.module, results: FxHashMap::default(), found: false };
        let entry = &self.entry().function;
        search.follow(entry, &vec![false; entry.arguments.len()]);
        search.found
    }
}

struct Search<'a> {
    module: &'a Module,
    /// Whether a function returns data, given which of its arguments are.
    results: FxHashMap<(Handle<Function>, Vec<bool>), bool>,
    /// Whether an index that is data has been found.
    found: bool,
}

/// What is known to be data in one call. A pointer counts as what it points to.
#[derive(Clone, PartialEq)]
struct Marks {
    expressions: Vec<bool>,
    variables: Vec<bool>,
    /// Whether data decides some `break`, `continue` or `return`. If so, every store is taken to depend on data.
    jumps: bool,
    result: bool,
}

impl Search<'_> {
    /// Analyses a call whose `arguments` are data or not, and returns whether its result is data.
    fn follow(&mut self, function: &Function, arguments: &[bool]) -> bool {
        let mut marks = Marks {
            expressions: vec![false; function.expressions.len()],
            variables: vec![false; function.local_variables.len()],
            jumps: false,
            result: false,
        };
        loop {
            let before = marks.clone();
            for (handle, expression) in function.expressions.iter() {
                let is_data = self.is_data(expression, arguments, &marks);
                marks.expressions[handle.index()] |= is_data;
            }
            self.walk(function, &function.body, false, &mut marks);
            if marks == before {
                return marks.result || marks.jumps;
            }
        }
    }

    fn is_data(&mut self, expression: &Expression, arguments: &[bool], marks: &Marks) -> bool {
        let of = |operand: Handle<Expression>| marks.expressions[operand.index()];
        match *expression {
            Expression::Literal(_) | Expression::Constant(_) | Expression::ZeroValue(_) => false,
            // `walk` marks a call's result when it reaches the call.
            Expression::CallResult(_) => false,
            Expression::FunctionArgument(position) => arguments[position as usize],
            Expression::GlobalVariable(global) => self.module.global_variables[global].space != AddressSpace::Uniform,
            Expression::LocalVariable(variable) => marks.variables[variable.index()],
            Expression::Access { base, index } => {
                self.found |= of(index);
                of(base) || of(index)
            }
            Expression::AccessIndex { base: operand, .. }
            | Expression::Load { pointer: operand }
            | Expression::Splat { value: operand, .. }
            | Expression::Swizzle { vector: operand, .. }
            | Expression::Unary { expr: operand, .. }
            | Expression::As { expr: operand, .. }
            | Expression::Relational { argument: operand, .. } => of(operand),
            Expression::Compose { ref components, .. } => components.iter().copied().any(of),
            Expression::Binary { left, right, .. } => of(left) || of(right),
            Expression::Select { condition, accept, reject } => of(condition) || of(accept) || of(reject),
            Expression::Math { arg, arg1, arg2, arg3, .. } => {
                [Some(arg), arg1, arg2, arg3].into_iter().flatten().any(of)
            }
            Expression::CooperativeLoad { data, .. } => {
                self.found |= of(data.stride);
                true
            }
            _ => true,
        }
    }

    /// Marks what the block's statements make data. `steered` says that data decides whether the block runs.
    fn walk(&mut self, function: &Function, block: &Block, steered: bool, marks: &mut Marks) {
        for statement in block {
            let of = |operand: &Handle<Expression>| marks.expressions[operand.index()];
            let steers = match statement {
                Statement::If { condition, .. } | Statement::Switch { selector: condition, .. } => of(condition),
                _ => false,
            };
            match statement {
                Statement::Loop { break_if, .. } => marks.jumps |= break_if.as_ref().is_some_and(of),
                Statement::Break | Statement::Continue => marks.jumps |= steered,
                Statement::Return { value } => {
                    marks.result |= value.as_ref().is_some_and(of);
                    marks.jumps |= steered;
                }
                Statement::Store { pointer, value } if steered || marks.jumps || of(value) => {
                    mark_variable(function, *pointer, marks);
                }
                Statement::CooperativeStore { data, .. } => self.found |= of(&data.stride),
                Statement::Call { function: callee, arguments, result } => {
                    // Whatever is passed by pointer counts as data, on both sides of the call.
                    arguments.iter().for_each(|&argument| mark_variable(function, argument, marks));
                    let key = (*callee, arguments.iter().map(|argument| marks.expressions[argument.index()]).collect());
                    let gives_data = self.results.get(&key).copied().unwrap_or_else(|| {
                        let gives_data = self.follow(&self.module.functions[*callee], &key.1);
                        self.results.insert(key, gives_data);
                        gives_data
                    });
                    result.iter().for_each(|result| marks.expressions[result.index()] |= gives_data);
                }
                _ => {}
            }
            blocks(statement).into_iter().for_each(|inner| self.walk(function, inner, steered || steers, marks));
        }
    }
}

/// Marks the local variable that `pointer` leads into, if it is such a pointer.
fn mark_variable(function: &Function, pointer: Handle<Expression>, marks: &mut Marks) {
    if let Expression::LocalVariable(variable) = *root_of(function, pointer) {
        marks.variables[variable.index()] = true;
    }
}

#[cfg(test)]
mod tests {
    use crate::tests::parse_shader;

    #[test]
    fn data_is_followed_through_variables_calls_branches_and_workgroup_memory() {
        let cases = [
            ("out[i] = x[i + size];", false),
            ("out[twice(i)] = twice(x[i]);", false),
            ("for (var k = 0u; k < size; k++) { if x[k] > 0u { out[k] = 1u; } }", false),
            ("out[x[i]] = 1u;", true),
            ("out[twice(x[i])] = 1u;", true),
            ("out[i] = fetch(x[i]);", true),
            ("var at = 0u; for (var k = 0u; k < size; k++) { out[at] = 1u; at = x[k]; }", true),
            ("var at = 0u; if x[i] > 0u { at = size; } out[at] = 1u;", true),
            ("var at = 0u; loop { if x[i] < at { break; } at++; } out[at] = 1u;", true),
            ("out[pick(x[i])] = 1u;", true),
            ("var at = 0u; fill(&at); out[at] = 1u;", true),
            ("common_word = x[i]; workgroupBarrier(); out[common_word] = 1u;", true),
            ("out[i] = array(1u, 2u)[x[i]];", true),
        ];
        for (body, expected) in cases {
            let text = format!(
                "@group(0) @binding(0) var<uniform> size: u32;
                @group(0) @binding(1) var<storage> x: array<u32>;
                @group(0) @binding(2) var<storage, read_write> out: array<u32>;
                var<workgroup> common_word: u32;
                fn twice(a: u32) -> u32 {{ return 2u * a; }}
                fn fetch(at: u32) -> u32 {{ return x[at]; }}
                fn pick(a: u32) -> u32 {{ if a > 0u {{ return 9u; }} return 0u; }}
                fn fill(place: ptr<function, u32>) {{ *place = x[0]; }}
                @compute @workgroup_size(4) fn main(@builtin(local_invocation_index) i: u32) {{ {body} }}"
            );
            assert_eq!(parse_shader(&text).indexes_by_data(), expected, "{body}");
        }
    }
}

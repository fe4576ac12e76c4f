//! Enforces WGSL's rule on aliasing, which naga does not: a call may not reach one variable by two names if it writes
//! through either.

use naga::valid::GlobalUse as Use;
use naga::{Block, Expression, Function, Handle, Module, Span, Statement};
use rustc_hash::FxHashMap;

use crate::Result;
use crate::error::error;
use crate::kernel::ir::root_of;

/// The variable or parameter that a pointer is derived from, with its index.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Root {
    Parameter(usize),
    Global(usize),
    Local(usize),
}

/// What a function, with all that it calls, reads and writes through each name.
pub(crate) struct Uses {
    pub parameters: Vec<Use>,
    globals: Vec<Use>,
    /// The function's first call that breaks the rule, and the callee.
    aliased_call: Option<(Span, Handle<Function>)>,
}

/// Fails if any call in the valid `module` breaks the rule.
pub(super) fn check(name: &str, text: &str, module: &Module) -> Result<()> {
    let Some((span, callee)) = uses(module).iter().find_map(|uses| uses.aliased_call) else {
        return Ok(());
    };
    Err(error!(
        Kernel,
        "{name}: the WGSL is not valid: the call on line {} gives `{}` a pointer into a variable that it also reaches \
         by another pointer or by name, and writes; pass a copy, or one pointer to the whole variable",
        span.location(text).line_number,
        module.functions[callee].name.as_deref().unwrap_or_default()
    ))
}

/// The uses of each function of a valid module, indexed by its handle, followed by those of the entry points.
pub(crate) fn uses(module: &Module) -> Vec<Uses> {
    let mut all = Vec::new();
    for function in super::functions(module) {
        let mut uses = Uses {
            parameters: vec![Use::empty(); function.arguments.len()],
            globals: vec![Use::empty(); module.global_variables.len()],
            aliased_call: None,
        };
        for (_, expression) in function.expressions.iter() {
            if let Expression::Load { pointer } = *expression {
                uses.note(root(function, pointer), Use::READ);
            }
        }
        uses.note_block(function, &function.body, &all);
        all.push(uses);
    }
    all
}

impl Uses {
    fn note(&mut self, root: Option<Root>, how: Use) {
        match root {
            Some(Root::Parameter(index)) => self.parameters[index] |= how,
            Some(Root::Global(index)) => self.globals[index] |= how,
            Some(Root::Local(_)) | None => {}
        }
    }

    /// Records the block's stores and calls. `callees` has every function that it may call, since naga orders a
    /// function after its callees. Atomics are ignored, as no pointer to one can be passed.
    fn note_block(&mut self, caller: &Function, block: &Block, callees: &[Self]) {
        for (statement, &span) in block.span_iter() {
            super::blocks(statement).into_iter().for_each(|inner| self.note_block(caller, inner, callees));
            match *statement {
                Statement::Store { pointer, .. } => self.note(root(caller, pointer), Use::WRITE),
                Statement::Call { function, ref arguments, .. } => {
                    let callee = &callees[function.index()];
                    let roots: Vec<_> = arguments.iter().map(|&argument| root(caller, argument)).collect();
                    if callee.is_aliased_by(&roots) {
                        self.aliased_call.get_or_insert((span, function));
                    }
                    roots.iter().zip(&callee.parameters).for_each(|(&root, &how)| self.note(root, how));
                    self.globals.iter_mut().zip(&callee.globals).for_each(|(own, &how)| *own |= how);
                }
                _ => {}
            }
        }
    }

    /// Whether a call of this function with pointers from these roots breaks the rule.
    fn is_aliased_by(&self, arguments: &[Option<Root>]) -> bool {
        let mut so_far = FxHashMap::default();
        arguments.iter().zip(&self.parameters).any(|(&root, &how)| {
            let Some(root) = root else { return false };
            let by_name = if let Root::Global(index) = root { self.globals[index] } else { Use::empty() };
            let others = so_far.entry(root).or_insert(by_name);
            let are_both_used = !how.is_empty() && !others.is_empty();
            *others |= how;
            are_both_used && others.contains(Use::WRITE)
        })
    }
}

fn root(function: &Function, pointer: Handle<Expression>) -> Option<Root> {
    match *root_of(function, pointer) {
        Expression::FunctionArgument(index) => Some(Root::Parameter(index as usize)),
        Expression::GlobalVariable(variable) => Some(Root::Global(variable.index())),
        Expression::LocalVariable(variable) => Some(Root::Local(variable.index())),
        _ => None,
    }
}

//! WGSL's rule on aliasing, which naga does not enforce: a call may not reach one variable by two names and write it.

use naga::valid::GlobalUse as Use;
use naga::{Block, Expression, Function, Handle, Module, Span, Statement};
use rustc_hash::FxHashMap;

use crate::Result;
use crate::error::error;

/// What a pointer is derived from, by its position among those of its kind.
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
    /// Its first call that breaks the rule, and the callee.
    aliased_call: Option<(Span, Handle<Function>)>,
}

/// `module` is valid.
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

/// For each function of a valid module by its handle, and then for the entry points.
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

    /// Atomics do not matter: no pointer to one can be passed. A function comes after its `callees`.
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

fn root(function: &Function, mut pointer: Handle<Expression>) -> Option<Root> {
    loop {
        match function.expressions[pointer] {
            Expression::Access { base, .. } | Expression::AccessIndex { base, .. } => pointer = base,
            Expression::FunctionArgument(index) => return Some(Root::Parameter(index as usize)),
            Expression::GlobalVariable(variable) => return Some(Root::Global(variable.index())),
            Expression::LocalVariable(variable) => return Some(Root::Local(variable.index())),
            _ => return None,
        }
    }
}

//! Rewrites a module so that every pointer argument points to a whole variable, because naga's SPIR-V writer panics on
//! a call such as `f(&list[k])`.
//!
//! The element or member is copied to a new variable before the call, and copied back afterwards if the function writes
//! it. That is equivalent, because users' kernels are checked against WGSL's aliasing rule, so the function cannot
//! reach the original in another way.

use naga::valid::GlobalUse;
use naga::{AddressSpace, Arena, Block, Expression, Function, GlobalVariable, Handle, LocalVariable, Module};
use naga::{Span, Statement, Type, TypeInner};

use crate::kernel::user::{aliasing, blocks_mut};

/// For a pointer parameter: the type that it points to, its address space, and whether the function writes through it.
type Pointee = Option<(Handle<Type>, AddressSpace, bool)>;

pub(super) fn with_whole_pointers(mut module: Module) -> Module {
    let pointee = |(argument, how): (&naga::FunctionArgument, GlobalUse)| match module.types[argument.ty].inner {
        TypeInner::Pointer { base, space } => Some((base, space, how.contains(GlobalUse::WRITE))),
        _ => None,
    };
    let signatures: Vec<Vec<Pointee>> = (module.functions.iter().zip(aliasing::uses(&module)))
        .map(|((_, function), uses)| function.arguments.iter().zip(uses.parameters).map(pointee).collect())
        .collect();
    let entries = module.entry_points.iter_mut().map(|entry| &mut entry.function);
    for function in module.functions.iter_mut().map(|(_, function)| function).chain(entries) {
        let mut body = std::mem::take(&mut function.body);
        Caller { signatures: &signatures, globals: &mut module.global_variables, function }.rewrite(&mut body);
        function.body = body;
    }
    module
}

struct Caller<'a> {
    signatures: &'a [Vec<Pointee>],
    globals: &'a mut Arena<GlobalVariable>,
    function: &'a mut Function,
}

impl Caller<'_> {
    fn rewrite(&mut self, block: &mut Block) {
        for (mut statement, span) in std::mem::take(block).span_into_iter() {
            blocks_mut(&mut statement).into_iter().for_each(|inner| self.rewrite(inner));
            let mut after = Block::new();
            if let Statement::Call { function, arguments, .. } = &mut statement {
                for (argument, pointee) in arguments.iter_mut().zip(&self.signatures[function.index()]) {
                    if let Some((ty, space, is_written)) = *pointee
                        && let Expression::Access { .. } | Expression::AccessIndex { .. } =
                            self.function.expressions[*argument]
                    {
                        let whole = self.variable(ty, space, span);
                        self.copy(*argument, whole, block, span);
                        if is_written {
                            self.copy(whole, *argument, &mut after, span);
                        }
                        *argument = whole;
                    }
                }
            }
            block.push(statement, span);
            block.extend_block(after);
        }
    }

    fn variable(&mut self, ty: Handle<Type>, space: AddressSpace, span: Span) -> Handle<Expression> {
        let (name, init) = (None, None);
        let pointer = match space {
            AddressSpace::Function => {
                Expression::LocalVariable(self.function.local_variables.append(LocalVariable { name, ty, init }, span))
            }
            _ => {
                let variable =
                    GlobalVariable { name, space, binding: None, ty, init, memory_decorations: Default::default() };
                Expression::GlobalVariable(self.globals.append(variable, span))
            }
        };
        self.function.expressions.append(pointer, span)
    }

    fn copy(&mut self, from: Handle<Expression>, to: Handle<Expression>, block: &mut Block, span: Span) {
        let value = self.function.expressions.append(Expression::Load { pointer: from }, span);
        block.push(Statement::Emit(self.function.expressions.range_from(value.index())), span);
        block.push(Statement::Store { pointer: to, value }, span);
    }
}

//! Compiles naga IR to a [`Program`]: calls are inlined, and every value becomes one register for each scalar in it.

mod builder;
mod dead_code;
mod expression;
mod invocation;
mod loops;
mod loose;
mod math;
mod memory;
mod packing;
mod pairs;
mod plans;
mod pointer;
mod registers;
mod statement;
mod subgroup;
mod types;

use std::cell::Cell;

use naga::Handle;

use super::program::{Instr, Native, Program, Reg, Region, RegionKind, ScopeId};
use super::{MAX_LANES, operators};
use crate::backend::cpu::Mode;
use crate::error::error;
use crate::kernel::Shader;
use crate::{Error, Result};
use builder::Builder;
use pointer::Pointer;

/// What an expression evaluates to.
#[derive(Clone)]
enum Value {
    /// The scalars of a vector, array or struct, in order.
    Scalars(Vec<Reg>),
    Pointer(Pointer),
}

/// Finds the tuned stand-in, if any, for a function from `f32` to `f32`.
pub(crate) type Natives<'a> = &'a dyn Fn(&str) -> Option<Native>;

struct Compiler<'a> {
    shader: &'a Shader,
    checked: bool,
    natives: Natives<'a>,
    code: Builder,
    globals: Vec<Pointer>,
    regions: Vec<Region>,
    merges_groups: bool,
    /// Whether loops may move their lanes. Not with subgroups, nor with f64s, since a register does not know its width.
    may_compact: Cell<bool>,
}

/// One inlined call.
struct Frame<'a> {
    function: &'a naga::Function,
    info: &'a naga::valid::FunctionInfo,
    arguments: Vec<Value>,
    locals: Vec<Pointer>,
    values: Vec<Option<Value>>,
    scope: ScopeId,
    /// The scopes that `break` and `continue` exit, innermost last.
    breaks: Vec<ScopeId>,
    continues: Vec<ScopeId>,
    /// How many branches and loops surround the statement that is being compiled.
    nesting: usize,
    result: Vec<Reg>,
}

pub(crate) fn compile(shader: &Shader, mode: Mode, natives: Natives) -> Result<Program> {
    let (entry, checked) = (shader.entry(), mode == Mode::Checked);
    let unused = Region { name: String::new(), kind: RegionKind::ReadOnly, has_halves: false };
    // The library's loops end together, and rely on addresses that stay affine.
    let expects_divergence = shader.is_users && !checked;
    let mut compiler = Compiler {
        shader,
        checked,
        natives,
        code: Builder::new(mode == Mode::Loose),
        globals: Vec::new(),
        regions: vec![unused; shader.writable.len() + 1],
        merges_groups: invocation::may_merge(shader),
        may_compact: Cell::new(expects_divergence),
    };
    if shader.invocations() > MAX_LANES as u64 {
        return Err(compiler.unsupported(format!("a workgroup of {:?} invocations", entry.workgroup_size)));
    }
    let info = shader.info.get_entry_point(0);
    for (handle, variable) in shader.module.global_variables.iter() {
        let pointer = compiler.global(variable, info[handle])?;
        compiler.globals.push(pointer);
    }
    let arguments =
        entry.function.arguments.iter().map(|argument| compiler.builtin(argument.ty, argument.binding.as_ref()));
    let arguments = arguments.map(|scalars| scalars.map(Value::Scalars)).collect::<Result<_>>()?;
    compiler.inline(&entry.function, info, arguments)?;

    let Compiler { code, regions, merges_groups, may_compact, .. } = compiler;
    let mut program = code.finish(regions, shader, merges_groups);
    dead_code::remove(&mut program, checked);
    if !checked {
        plans::join_stores(&mut program);
        plans::find_tallies(&mut program);
    }
    if expects_divergence {
        loops::copy_variables(&mut program);
    }
    if may_compact.get() {
        plans::find_carried(&mut program);
    }
    registers::allocate(&mut program);
    Ok(program)
}

impl<'a> Compiler<'a> {
    fn unsupported(&self, what: impl std::fmt::Display) -> Error {
        error!(Kernel, "{}: the CPU interpreter does not support {what}", self.shader.source.name())
    }

    fn call(&mut self, callee: Handle<naga::Function>, arguments: Vec<Value>) -> Result<Vec<Reg>> {
        let module = &self.shader.module;
        let function = &module.functions[callee];
        if !self.code.is_loose
            && function.name.as_deref().is_some_and(|name| self.shader.source.is_identity(name))
            && let [Value::Scalars(value), ..] = &arguments[..]
        {
            return Ok(value.clone());
        }
        if let ([Value::Scalars(scalars)], [parameter]) = (&arguments[..], &function.arguments[..])
            && module.types[parameter.ty].inner == naga::TypeInner::Scalar(naga::Scalar::F32)
            && let Some(native) = function.name.as_deref().and_then(self.natives)
        {
            let to = self.code.register();
            self.code.push(Instr::Native { function: native, to, argument: scalars[0] });
            return Ok(vec![to]);
        }
        self.inline(function, &self.shader.info[callee], arguments)
    }

    fn inline(
        &mut self,
        function: &'a naga::Function,
        info: &'a naga::valid::FunctionInfo,
        arguments: Vec<Value>,
    ) -> Result<Vec<Reg>> {
        let result_kinds =
            function.result.as_ref().map(|result| self.kinds_of(result.ty)).transpose()?.unwrap_or_default();
        let zero = self.code.constant(0);
        let mut frame = Frame {
            function,
            info,
            arguments,
            locals: Vec::new(),
            values: vec![None; function.expressions.len()],
            scope: self.code.scope(),
            breaks: Vec::new(),
            continues: Vec::new(),
            nesting: 0,
            result: result_kinds.iter().map(|_| self.code.variable(zero)).collect(),
        };
        let variables = frame.result.clone();
        for (_, local) in function.local_variables.iter() {
            let initial = local.init.map(|init| self.scalars(&mut frame, init)).transpose()?;
            let pointer = self.variable(local.ty, initial, Some(frame.scope))?;
            frame.locals.push(pointer);
        }
        let outer = self.code.open_block();
        self.block(&mut frame, &function.body)?;
        let body = self.code.close_block(outer);
        self.code.push_scope(frame.scope, body);
        // A function that only returns at its end has replaced the variables by its values.
        Ok(if frame.result == variables {
            variables.iter().map(|&variable| self.code.read(variable)).collect()
        } else {
            frame.result
        })
    }
}

//! Compiles naga IR to a [`LaneProgram`]: calls are inlined, and every value becomes one register for each scalar in
//! it.
//!
//! One walk over the entry point emits the instructions through a [`Builder`], which folds constants as it goes. Passes
//! over the result then remove dead code, find fast paths, and allocate registers.

mod builder;
mod cooperative;
mod dead_code;
mod expression;
mod fast_paths;
mod fusion;
mod invocation;
mod loops;
mod loose;
mod math;
mod memory;
mod packing;
mod pointer;
mod registers;
mod statement;
mod subgroup;
mod types;

use std::cell::Cell;

use naga::Handle;

use super::program::{Instr, LaneProgram, Native, Reg, Region, RegionKind, ScopeId};
use super::{MAX_LANES, operators};
use crate::backend::cpu::Mode;
use crate::error::error;
use crate::kernel::{ScalarType, Shader};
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

/// Finds the tuned code, if any, that replaces the WGSL function from `f32` to `f32` with this name.
pub(crate) type Natives<'a> = &'a dyn Fn(&str) -> Option<Native>;

struct Compiler<'a> {
    shader: &'a Shader,
    /// Whether to emit the instructions that only checked mode needs.
    checked: bool,
    natives: Natives<'a>,
    code: Builder,
    globals: Vec<Pointer>,
    regions: Vec<Region>,
    /// Whether several workgroups may still share a batch.
    merges_groups: bool,
    /// Whether loops may still compact their lanes. Subgroups rule that out, since they depend on the lanes' positions.
    /// So does any `f64`, since compaction moves words and a register does not know its width.
    may_compact: Cell<bool>,
}

/// The compiler's state for one inlined call.
struct Frame<'a> {
    function: &'a naga::Function,
    info: &'a naga::valid::FunctionInfo,
    arguments: Vec<Value>,
    locals: Vec<Pointer>,
    /// The value of each expression that has been compiled, by its handle.
    values: Vec<Option<Value>>,
    /// The scope that `return` exits.
    scope: ScopeId,
    /// The scopes that `break` and `continue` exit, innermost last.
    breaks: Vec<ScopeId>,
    continues: Vec<ScopeId>,
    /// How many branches and loops surround the statement that is being compiled.
    nesting: usize,
    /// The variables that an early `return` assigns to, or the values of the only `return`.
    result: Vec<Reg>,
    result_kinds: Vec<ScalarType>,
}

pub(crate) fn compile(shader: &Shader, mode: Mode, natives: Natives) -> Result<LaneProgram> {
    let (entry, checked) = (shader.entry(), mode == Mode::Checked);
    let unused = Region { name: String::new(), kind: RegionKind::ReadOnly, has_halves: false };
    // In the library's loops all lanes end together, and addresses stay affine, which the passes for divergent loops
    // would spoil.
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
    compiler.expect_whole_subgroups()?;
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
        fast_paths::fuse_stores(&mut program);
        fast_paths::find_accumulators(&mut program);
    }
    if expects_divergence {
        loops::copy_variables(&mut program);
    }
    if may_compact.get() {
        fast_paths::find_carried(&mut program);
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
            return Ok(vec![self.code.emit(|to| Instr::Native { function: native, to, argument: scalars[0] })]);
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
            result_kinds,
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
        // In a function whose only `return` is at its end, that statement has replaced the variables by its values.
        Ok(if frame.result == variables {
            variables.iter().map(|&variable| self.code.read(variable)).collect()
        } else {
            frame.result
        })
    }
}

//! Compiles naga IR to a [`Program`]: calls are inlined, and every value becomes one register for each scalar in it.

mod builder;
mod expression;
mod pairs;
mod pointer;
mod registers;
mod statement;
mod types;

use naga::Handle;

use super::program::{Builtin, Instr, Native, Program, Reg, Region, RegionKind, ScopeId};
use super::{MAX_LANES, operators};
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

pub(crate) fn compile(shader: &Shader, checked: bool, natives: Natives) -> Result<Program> {
    let entry = shader.entry();
    let regions = vec![Region { name: String::new(), kind: RegionKind::ReadOnly }; shader.writable.len() + 1];
    let merges_groups = entry.workgroup_size[1..] == [1, 1];
    let mut compiler =
        Compiler { shader, checked, natives, code: Builder::default(), globals: Vec::new(), regions, merges_groups };
    if entry.workgroup_size.iter().map(|&size| size as usize).product::<usize>() > MAX_LANES {
        return Err(compiler.unsupported(format!("a workgroup of {:?} invocations", entry.workgroup_size)));
    }
    for (_, variable) in shader.module.global_variables.iter() {
        let pointer = compiler.global(variable)?;
        compiler.globals.push(pointer);
    }
    let info = shader.info.get_entry_point(0);
    let arguments =
        entry.function.arguments.iter().map(|argument| compiler.builtin(argument.ty, argument.binding.as_ref()));
    let arguments = arguments.map(|scalars| scalars.map(Value::Scalars)).collect::<Result<_>>()?;
    compiler.inline(&entry.function, info, arguments)?;

    let Compiler { code, regions, merges_groups, .. } = compiler;
    let mut program = code.finish(regions, entry.workgroup_size, merges_groups);
    registers::remove_dead_code(&mut program, checked);
    if !checked {
        registers::join_stores(&mut program);
    }
    registers::allocate(&mut program);
    Ok(program)
}

impl<'a> Compiler<'a> {
    fn unsupported(&self, what: impl std::fmt::Display) -> Error {
        error!(Kernel, "{}: the CPU interpreter does not support {what}", self.shader.source.name())
    }

    fn builtin(&mut self, ty: Handle<naga::Type>, binding: Option<&naga::Binding>) -> Result<Vec<Reg>> {
        let Some(naga::Binding::BuiltIn(builtin)) = binding else {
            let naga::TypeInner::Struct { members, .. } = &self.shader.module.types[ty].inner else {
                return Err(self.unsupported("an argument that is no built-in value"));
            };
            let members = members.iter().map(|member| self.builtin(member.ty, member.binding.as_ref()));
            return Ok(members.collect::<Result<Vec<_>>>()?.concat());
        };
        self.merges_groups &= matches!(builtin, naga::BuiltIn::GlobalInvocationId | naga::BuiltIn::NumWorkGroups);
        let along_axis = match builtin {
            naga::BuiltIn::GlobalInvocationId => Builtin::GlobalId,
            naga::BuiltIn::WorkGroupId => Builtin::GroupId,
            naga::BuiltIn::LocalInvocationId => Builtin::LocalId,
            naga::BuiltIn::NumWorkGroups => Builtin::GroupCount,
            naga::BuiltIn::LocalInvocationIndex => {
                return Ok(vec![self.code.builtin(Builtin::LocalIndex)]);
            }
            other => return Err(self.unsupported(format!("the built-in value {other:?}"))),
        };
        Ok((0..3).map(|axis| self.code.builtin(along_axis(axis))).collect())
    }

    fn call(&mut self, callee: Handle<naga::Function>, arguments: Vec<Value>) -> Result<Vec<Reg>> {
        let module = &self.shader.module;
        let function = &module.functions[callee];
        // The identity, which `shaders/elementwise.wgsl` uses to keep a GPU's compiler from rewriting floats.
        if let Some("opaque_to_driver_f32" | "opaque_to_driver_f64") = function.name.as_deref()
            && let [Value::Scalars(value), _] = &arguments[..]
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

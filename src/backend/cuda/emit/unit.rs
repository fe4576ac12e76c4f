//! The translation unit: the names, types, constants and helper functions that a shader's functions share.
//!
//! Each definition is added on its first use, so the output holds only what the shader needs.

use std::fmt::{Debug, Display};

use naga::{Expression, Handle, Literal, SwitchValue, TypeInner};
use rustc_hash::FxHashSet;

use super::function::Callee;
use super::half;
use super::names::Names;
use super::text::{fill, join};
use super::types::Shape;
use crate::error::error;
use crate::kernel::{ScalarType, Shader};
use crate::{Error, Result};

/// A formula with more characters than this becomes a named helper, which keeps the output readable.
const LONGEST_INLINE: usize = 24;
const PARAMETERS: [&str; 4] = ["a", "b", "c", "d"];

pub(super) struct Unit<'a> {
    pub shader: &'a Shader,
    pub module: &'a naga::Module,
    pub names: Names,
    /// For each type that is a struct, its name and its members' names.
    pub structs: Vec<(String, Vec<String>)>,
    pub globals: Vec<String>,
    pub callees: Vec<Callee>,
    pub stores_halves: bool,
    /// Whether indices into arrays are checked.
    pub checks_bounds: bool,
    constants: Vec<String>,
    defined: FxHashSet<String>,
    definitions: String,
}

/// C code for a scalar or a vector.
pub(super) struct Typed {
    pub code: String,
    pub shape: Shape,
}

fn signed(value: i32) -> String {
    match value {
        // In C, `-2147483648` is the negation of a `long`, not an `int`.
        i32::MIN => "-2147483647 - 1".into(),
        _ => value.to_string(),
    }
}

/// The number that selects a case, or nothing for the default.
pub(super) fn case_value(value: SwitchValue) -> Option<String> {
    match value {
        SwitchValue::I32(value) => Some(signed(value)),
        SwitchValue::U32(value) => Some(format!("{value}u")),
        SwitchValue::Default => None,
    }
}

impl<'a> Unit<'a> {
    pub fn new(shader: &'a Shader) -> Self {
        let module = &shader.module;
        let mut names = Names::default();
        let mut structs = vec![(String::new(), Vec::new()); module.types.len()];
        for (handle, ty) in module.types.iter() {
            if let TypeInner::Struct { .. } = ty.inner {
                structs[handle.index()].0 = names.claim(ty.name.as_deref());
            }
        }
        for (handle, ty) in module.types.iter() {
            if let TypeInner::Struct { members, .. } = &ty.inner {
                // In C++ a member would hide a type of its name.
                let mut scope = names.clone();
                let claimed = members.iter().map(|it| scope.claim(it.name.as_deref()));
                structs[handle.index()].1 = claimed.collect();
            }
        }
        let mut claim = |name: &Option<String>| names.claim(name.as_deref());
        let globals = module.global_variables.iter();
        let globals = globals.map(|(_, it)| claim(&it.name)).collect();
        let constants = module.constants.iter();
        let constants = constants.map(|(_, it)| claim(&it.name)).collect();
        Self {
            shader,
            module,
            names,
            structs,
            globals,
            callees: Vec::new(),
            stores_halves: half::is_stored_in(module),
            checks_bounds: shader.is_users || shader.indexes_by_data(),
            constants,
            defined: FxHashSet::default(),
            definitions: String::new(),
        }
    }

    pub fn definitions(&self) -> &str {
        &self.definitions
    }

    /// The error for a feature of WGSL that the translator does not support.
    pub fn refuse(&self, what: impl Display) -> Error {
        error!(
            Kernel,
            "{}: the CUDA backend cannot translate {what}; rewrite the shader without it, or run it on another device",
            self.shader.source.name()
        )
    }

    /// The error for a shader that exceeds a limit of CUDA. Its kind lets a user's kernel fall back to the CPU.
    pub fn exceed(&self, what: impl Display, most: impl Display) -> Error {
        error!(Unsupported, "{}: the shader has {what}, and CUDA takes at most {most}", self.shader.source.name())
    }

    /// As [`Self::refuse`], for a node of naga's IR, which is named by its enum variant.
    pub fn refuse_variant(&self, what: &str, variant: &impl Debug) -> Error {
        let text = format!("{variant:?}");
        let name = text.split(['(', ' ']).next().unwrap_or_default();
        self.refuse(format_args!("the {what} `{name}`"))
    }

    /// Adds a definition, unless it is there already.
    pub fn define(&mut self, text: &str) {
        if !self.defined.contains(text) {
            self.defined.insert(text.into());
            self.definitions += text;
            self.definitions.push('\n');
        }
    }

    /// Defines a helper function, and returns a call of it. Each argument is a type and its code. `body` is one
    /// expression or statements, in which the parameters are named `a` to `d`.
    pub fn call(&mut self, name: &str, result: &str, arguments: &[(String, &str)], body: &str) -> String {
        let count = arguments.len();
        let parameters = join(count, ", ", |k| format!("{} {}", arguments[k].0, PARAMETERS[k]));
        let head = format!("__device__ inline {result} {name}({parameters})");
        self.define(&if body.contains("return ") {
            format!("{head} {{ {body} }}")
        } else {
            format!("{head} {{ return {body}; }}")
        });
        format!("{name}({})", join(count, ", ", |k| arguments[k].1.into()))
    }

    /// As [`Self::call`], for scalars and vectors. The type of the first argument is added to the helper's name.
    pub fn call_typed(&mut self, name: &str, result: &str, arguments: &[Typed], body: &str) -> String {
        let name = format!("{name}_{}", arguments[0].shape.label());
        let arguments: Vec<(String, &str)> =
            arguments.iter().map(|argument| (self.shape_name(argument.shape), argument.code.as_str())).collect();
        self.call(&name, result, &arguments, body)
    }

    /// Applies a scalar formula to each component of the result. A scalar argument is broadcast.
    pub fn each_component(&mut self, name: &str, formula: &str, arguments: &[Typed], result: Shape) -> String {
        let result_name = self.shape_name(result);
        if result.size > 1 {
            let components = join(result.size, ", ", |k| {
                let scalars: Vec<Typed> = (arguments.iter().zip(PARAMETERS))
                    .map(|(argument, parameter)| Typed {
                        code: argument.shape.component(parameter, k),
                        shape: argument.shape.scalar(),
                    })
                    .collect();
                self.each_component(name, formula, &scalars, result.scalar())
            });
            // The size tells apart helpers whose arguments are all scalars.
            let name = match arguments.iter().all(|argument| argument.shape.size == 1) {
                true => format!("{name}{}", result.size),
                false => name.into(),
            };
            return self.call_typed(&name, &result_name, arguments, &format!("{{{components}}}"));
        }
        if formula.len() <= LONGEST_INLINE && formula.matches('$').count() <= arguments.len() {
            let codes: Vec<&str> = arguments.iter().map(|it| it.code.as_str()).collect();
            let code = fill(formula, &codes);
            // An `f16` result is rounded here, as a helper's `return` would round it.
            return if result.kind == ScalarType::F16 { format!("f16({code})") } else { code };
        }
        self.call_typed(name, &result_name, arguments, &fill(formula, &PARAMETERS))
    }

    pub fn literal(&mut self, literal: Literal) -> Result<String> {
        Ok(match literal {
            Literal::Bool(value) => value.to_string(),
            Literal::U32(value) if value > 0xffff => format!("{value:#x}u"),
            Literal::U32(value) => format!("{value}u"),
            Literal::I32(value) => signed(value),
            Literal::F16(value) => {
                self.define_half();
                half::from_bits(&format!("{:#x}u", value.to_bits()))
            }
            Literal::F32(value) if value.is_finite() => format!("{value:?}f"),
            Literal::F64(value) if value.is_finite() => format!("{value:?}"),
            other => return Err(self.refuse(format_args!("the literal {other:?}"))),
        })
    }

    pub fn constant(&mut self, handle: Handle<naga::Constant>) -> Result<String> {
        let constant = &self.module.constants[handle];
        let name = self.constants[handle.index()].clone();
        let (ty, value) = (self.type_name(constant.ty)?, self.initializer(constant.init)?);
        let qualifiers = match self.module.types[constant.ty].inner {
            // Device code may use a `constexpr` of the host only if it is of a built-in type.
            TypeInner::Scalar(scalar) if scalar != naga::Scalar::F16 => "constexpr",
            _ => "static __device__ const",
        };
        self.define(&format!("{qualifiers} {ty} {name} = {value};"));
        Ok(name)
    }

    /// The code for a module-scope expression. It has no calls, so it can initialise a variable in device memory.
    pub fn initializer(&mut self, handle: Handle<Expression>) -> Result<String> {
        let module = self.module;
        match module.global_expressions[handle] {
            Expression::Literal(literal) => self.literal(literal),
            Expression::Constant(constant) => self.initializer(module.constants[constant].init),
            Expression::ZeroValue(ty) => Ok(format!("{}{{}}", self.type_name(ty)?)),
            Expression::Splat { size, value } => {
                let ty = self.shader.info[handle].inner_with(&module.types);
                let (name, value) = (self.inner_name(ty)?, self.initializer(value)?);
                Ok(format!("{name}{{{}}}", vec![value; size as usize].join(", ")))
            }
            Expression::Compose { ty, ref components } => {
                let mut parts = Vec::new();
                for &component in components {
                    let inner = self.shader.info[component].inner_with(&module.types);
                    parts.push((self.initializer(component)?, inner));
                }
                self.compose(ty, &parts)
            }
            ref other => Err(self.refuse_variant("module-scope expression", other)),
        }
    }
}

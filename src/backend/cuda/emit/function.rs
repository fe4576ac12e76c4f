//! One function's signature and variables, and when its expressions get a name.
//!
//! An expression that is used once is written where it is used. It waits as *pending* until then, and takes a
//! name after all if a statement that could change its value comes first.

use naga::valid::FunctionInfo;
use naga::{Expression, Handle, TypeInner};
use rustc_hash::FxHashMap;

use super::convergence::needs_lanes;
use super::names::Names;
use super::place::Place;
use super::unit::Unit;
use crate::Result;

/// What a call needs to know of a function.
pub(super) struct Callee {
    pub name: String,
    /// The module's variables that it takes after its own arguments.
    pub globals: Vec<String>,
    /// Whether it does more than give a result.
    pub has_effects: bool,
    /// Whether its last argument is the mask of the lanes that call it together.
    pub takes_lanes: bool,
}

pub(super) struct Writer<'u, 'a> {
    pub unit: &'u mut Unit<'a>,
    pub function: &'a naga::Function,
    pub info: &'a FunctionInfo,
    pub arguments: Vec<String>,
    pub locals: Vec<String>,
    pub places: FxHashMap<Handle<Expression>, Place>,
    pub has_effects: bool,
    /// The label that `continue` jumps to in each enclosing loop, if the loop needs one.
    pub continue_labels: Vec<Option<String>>,
    /// Where `lanes` is being tracked, the label at the end of the innermost region.
    pub exit: Option<String>,
    names: Names,
    values: FxHashMap<Handle<Expression>, String>,
    pending: Vec<Handle<Expression>>,
    body: String,
    depth: usize,
}

/// The function's definition.
pub(super) fn write<'a>(
    unit: &mut Unit<'a>,
    function: &'a naga::Function,
    info: &'a FunctionInfo,
) -> Result<(String, Callee)> {
    let name = unit.names.claim(function.name.as_deref());
    let mut names = unit.names.clone();
    let (mut parameters, mut arguments, mut globals) = (Vec::new(), Vec::new(), Vec::new());
    for argument in &function.arguments {
        let name = names.claim(argument.name.as_deref());
        parameters.push(format!("{} {name}", unit.parameter_type(argument.ty)?));
        arguments.push(name);
    }
    for (handle, _) in unit.module.global_variables.iter() {
        if !info[handle].is_empty() {
            for (ty, name) in unit.global_parameters(handle)? {
                parameters.push(format!("{ty} {name}"));
                globals.push(name);
            }
        }
    }
    let takes_lanes = function.body.iter().any(|statement| needs_lanes(statement, &unit.callees));
    parameters.extend(takes_lanes.then(|| "unsigned lanes".into()));
    let result = match &function.result {
        Some(result) => unit.type_name(result.ty)?,
        None => "void".into(),
    };
    let locals = function.local_variables.iter();
    let mut writer = Writer {
        unit,
        function,
        info,
        arguments,
        locals: locals.map(|(_, it)| names.claim(it.name.as_deref())).collect(),
        places: FxHashMap::default(),
        has_effects: false,
        continue_labels: Vec::new(),
        exit: None,
        names,
        values: FxHashMap::default(),
        pending: Vec::new(),
        body: String::new(),
        depth: 1,
    };
    writer.declare_locals()?;
    match takes_lanes {
        true => writer.tracked_body(function.result.as_ref().map(|_| result.as_str()))?,
        false => writer.statements(&function.body)?,
    }
    // A reference that survives inlining would move its target from registers, or the uniform, to local memory.
    let inline = match parameters.iter().any(|parameter| parameter.contains('&')) {
        true => "__forceinline__",
        false => "inline",
    };
    let parameters = parameters.join(", ");
    let text = format!("__device__ {inline} {result} {name}({parameters}) {{\n{}}}\n\n", writer.body);
    let has_effects = writer.has_effects;
    Ok((text, Callee { name, globals, has_effects, takes_lanes }))
}

impl Unit<'_> {
    fn parameter_type(&mut self, ty: Handle<naga::Type>) -> Result<String> {
        match self.module.types[ty].inner {
            // naga takes no pointer to a buffer as an argument, so none needs a guard.
            TypeInner::Pointer { base, .. } => Ok(format!("{}&", self.type_name(base)?)),
            _ => self.type_name(ty),
        }
    }
}

impl<'a> Writer<'_, 'a> {
    fn declare_locals(&mut self) -> Result<()> {
        for (handle, local) in self.function.local_variables.iter() {
            let ty = self.unit.type_name(local.ty)?;
            let value = match local.init {
                Some(init) => self.value(init)?,
                None => "{}".into(),
            };
            self.line(&format!("{ty} {} = {value};", self.locals[handle.index()]));
        }
        Ok(())
    }

    /// Adds a line, indented by the braces that are open.
    pub fn line(&mut self, text: &str) {
        self.depth -= usize::from(text.starts_with('}'));
        self.body += &"    ".repeat(self.depth);
        self.body += text;
        self.body.push('\n');
        self.depth += usize::from(text.ends_with('{'));
    }

    /// An identifier that the function does not have yet.
    pub fn new_name(&mut self, stem: &str) -> String {
        self.names.claim(Some(stem))
    }

    pub fn type_of(&self, handle: Handle<Expression>) -> &'a TypeInner {
        self.info[handle].ty.inner_with(&self.unit.module.types)
    }

    pub fn type_name_of(&mut self, handle: Handle<Expression>) -> Result<String> {
        match self.info[handle].ty.handle() {
            Some(ty) => self.unit.type_name(ty),
            None => self.unit.inner_name(self.type_of(handle)),
        }
    }

    pub fn is_pending(&self, handle: Handle<Expression>) -> bool {
        self.pending.contains(&handle)
    }

    /// The code for an expression, to be written once, before any statement with an effect.
    pub fn value(&mut self, handle: Handle<Expression>) -> Result<String> {
        self.pending.retain(|&other| other != handle);
        match self.values.get(&handle) {
            Some(code) => Ok(code.clone()),
            None => self.expression(handle),
        }
    }

    /// The code for an expression, which may be repeated and kept.
    pub fn stable_value(&mut self, handle: Handle<Expression>) -> Result<String> {
        if self.is_pending(handle) {
            let code = self.value(handle)?;
            self.name(handle, &code)?;
        }
        self.value(handle)
    }

    /// Makes `code`, which has no effect, the expression's value.
    pub fn evaluate(&mut self, handle: Handle<Expression>, code: String) -> Result<()> {
        if self.info[handle].ref_count != 1 || self.function.named_expressions.contains_key(&handle) {
            return self.name(handle, &code);
        }
        self.values.insert(handle, code);
        self.pending.push(handle);
        Ok(())
    }

    /// Computes `code` here, as the expression's value.
    pub fn name(&mut self, handle: Handle<Expression>, code: &str) -> Result<()> {
        let name = match self.function.named_expressions.get(&handle) {
            Some(name) => self.names.claim(Some(name)),
            None => format!("t{}", handle.index()),
        };
        let ty = self.type_name_of(handle)?;
        self.line(&format!("const {ty} {name} = {code};"));
        self.values.insert(handle, name);
        Ok(())
    }

    /// Computes all that is pending.
    pub fn settle(&mut self) -> Result<()> {
        while let Some(&handle) = self.pending.first() {
            self.stable_value(handle)?;
        }
        Ok(())
    }
}

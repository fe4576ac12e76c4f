//! Writes one function's signature and variables, and decides which of its expressions get a C variable.
//!
//! An expression that is used once is written inline at that use, and is *pending* until then. If a statement that
//! could change its value comes first, all pending expressions are stored in variables before that statement.

use naga::valid::FunctionInfo;
use naga::{Expression, Handle, TypeInner};
use rustc_hash::FxHashMap;

use super::convergence::needs_lanes;
use super::names::Names;
use super::place::Place;
use super::unit::Unit;
use crate::Result;

/// An expression of the function that is being translated.
pub(super) type Operand = Handle<Expression>;

/// What a call site needs to know about a translated function.
pub(super) struct Callee {
    pub name: String,
    /// The module-scope variables that the function takes after its own arguments.
    pub globals: Vec<String>,
    /// Whether the function has side effects, so that a call of it cannot be moved.
    pub has_effects: bool,
    /// Whether its last argument is the mask of the lanes that call it together.
    pub takes_lanes: bool,
}

/// The state of one function's translation.
pub(super) struct FunctionWriter<'u, 'a> {
    pub unit: &'u mut Unit<'a>,
    pub function: &'a naga::Function,
    pub info: &'a FunctionInfo,
    pub arguments: Vec<String>,
    pub locals: Vec<String>,
    pub places: FxHashMap<Handle<Expression>, Place>,
    pub has_effects: bool,
    /// The label that `continue` jumps to in each enclosing loop, if the loop needs one.
    pub continue_labels: Vec<Option<String>>,
    /// The exit label of the innermost region, in code that tracks `lanes`. See `convergence`.
    pub exit: Option<String>,
    names: Names,
    values: FxHashMap<Handle<Expression>, String>,
    pending: Vec<Handle<Expression>>,
    body: String,
    depth: usize,
}

/// Translates a function, and returns its definition and what its callers need.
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
    let mut writer = FunctionWriter {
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
    match writer.unit.intrinsic(function, &writer.arguments) {
        Some(statement) => writer.line(&statement),
        None if takes_lanes => writer.tracked_body(function.result.as_ref().map(|_| result.as_str()))?,
        None => writer.statements(&function.body)?,
    }
    // If a function with a reference parameter were not inlined, the target would have to move from registers, or from
    // the uniform, to slow local memory.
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
            // naga does not allow a pointer into a buffer as an argument, so a parameter needs no bounds check.
            TypeInner::Pointer { base, .. } => Ok(format!("{}&", self.type_name(base)?)),
            _ => self.type_name(ty),
        }
    }
}

impl<'a> FunctionWriter<'_, 'a> {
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

    /// The code for an expression. The caller must write it exactly once, and before any statement with a side effect.
    pub fn value(&mut self, handle: Handle<Expression>) -> Result<String> {
        self.pending.retain(|&other| other != handle);
        match self.values.get(&handle) {
            Some(code) => Ok(code.clone()),
            None => self.expression(handle),
        }
    }

    /// The code for an expression, in a form that may be written many times and at any later point.
    pub fn stable_value(&mut self, handle: Handle<Expression>) -> Result<String> {
        if self.is_pending(handle) {
            let code = self.value(handle)?;
            self.name(handle, &code)?;
        }
        self.value(handle)
    }

    /// Sets the expression's value to `code`, which has no side effect. It is left pending if it is used only once.
    pub fn evaluate(&mut self, handle: Handle<Expression>, code: String) -> Result<()> {
        if self.info[handle].ref_count != 1 || self.function.named_expressions.contains_key(&handle) {
            return self.name(handle, &code);
        }
        self.values.insert(handle, code);
        self.pending.push(handle);
        Ok(())
    }

    /// Stores `code` in a new C variable here, and makes that variable the expression's value.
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

    /// Stores every pending expression in a variable.
    pub fn flush_pending(&mut self) -> Result<()> {
        while let Some(&handle) = self.pending.first() {
            self.stable_value(handle)?;
        }
        Ok(())
    }
}

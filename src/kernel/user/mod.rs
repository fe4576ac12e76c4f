//! A user's WGSL kernel, which is checked once and then made into a [`Shader`] for each choice of its `override`s.
//!
//! [`Definition::parse`] limits the text, parses it, corrects naga where it departs from WGSL, validates it, and
//! narrows it to one entry point. [`Definition::specialized`] then gives it the form of the library's own shaders.

pub(crate) mod aliasing;
mod consts;
mod endings;
mod extent;
mod interface;
mod layout;
mod scope;
mod specialize;
mod text;

use std::sync::Arc;

use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

pub(crate) use interface::{Constant, Parameter, Space};

use super::Shader;
use crate::Result;
use crate::cache::Cache;
use crate::error::error;

/// naga and the backends recurse on the source's nesting, with frames of tens of KiB in an unoptimised build.
/// Only the pages that are touched become memory.
const DEEP_STACK_BYTES: usize = 256 << 20;
/// The most shaders cached for one kernel, so that constants that keep changing cannot use up memory.
const MAX_CACHED_SHADERS: usize = 64;

/// One entry point of a checked source, with the parameters and constants that it takes.
pub(crate) struct Definition {
    pub name: String,
    text: String,
    /// Every buffer and `override` that the source declares, used or not.
    pub parameters: Vec<Parameter>,
    pub constants: Vec<Constant>,
    shaders: Cache<Choices, Arc<Specialized>>,
}

/// What distinguishes one shader of a definition from another, and so the key of its cache.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Choices {
    /// The `override`s that were given, in order: each as an index into [`Definition::constants`] and the bits of an
    /// `f64`.
    pub constants: Vec<(usize, u64)>,
    /// The parameters whose binding has more items than their tensor, and how many more. `arrayLength` must not count
    /// those.
    pub padded: Vec<(usize, u32)>,
}

/// A shader made from a definition, with the order in which it binds the definition's parameters.
pub(crate) struct Specialized {
    pub shader: Arc<Shader>,
    /// The parameter that is the shader's uniform, and those that are its storage buffers, in binding order.
    pub uniform: Option<usize>,
    pub storage: Vec<usize>,
    /// A guess at one workgroup's cost, in multiply-adds.
    pub group_work: u64,
}

impl Definition {
    pub fn parse(source: &str, entry: &str) -> Result<Self> {
        let text = text::admit(entry, source)?;
        let definition = on_deep_stack(entry, || {
            let mut module = parse(entry, &text)?;
            extent::check_types(entry, &module)?;
            let info = validate(entry, &text, &module, Capabilities::all())?;
            aliasing::check(entry, &text, &module)?;
            let (mut parameters, mut constants) = interface::declared(&module);
            scope::narrow(entry, &text, &mut module, &info)?;
            interface::mark_used(&module, &mut parameters, &mut constants);
            let shaders = Cache::new(MAX_CACHED_SHADERS);
            Ok(Self { name: entry.into(), text: text.clone(), parameters, constants, shaders })
        })?;
        // A kernel that uses no `override` can be specialised now, so that any error is reported at once.
        if definition.constants.iter().all(|constant| !constant.is_used) {
            definition.specialized(Choices::default())?;
        }
        Ok(definition)
    }

    /// The shader for `choices`, from the cache if it is there. Two threads that miss at once may both make it.
    pub fn specialized(&self, choices: Choices) -> Result<Arc<Specialized>> {
        if let Some(shader) = self.shaders.get(&choices) {
            return Ok(shader);
        }
        let made = on_deep_stack(&self.name, || specialize::specialize(self, &choices))?;
        Ok(self.shaders.insert(choices, Arc::new(made)))
    }
}

/// Runs a compiler on a thread of its own, so that the caller's stack need not be deep enough for a user's source.
pub(crate) fn on_deep_stack<T: Send>(name: &str, compile: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().name("wgtensor-compile".into()).stack_size(DEEP_STACK_BYTES);
        let thread = builder.spawn_scoped(scope, compile).map_err(|cause| {
            error!(OutOfMemory, "{name}: cannot start a thread to compile the kernel on: {cause}").caused_by(cause)
        })?;
        thread.join().unwrap_or_else(|_| Err(error!(Kernel, "{name}: a compiler crashed on this kernel")))
    })
}

fn parse(name: &str, text: &str) -> Result<naga::Module> {
    let module = naga::front::wgsl::parse_str(text)
        .map_err(|fault| error!(Kernel, "{name}: the WGSL is not valid:\n{}", fault.emit_to_string(text)))?;
    let module = super::cooperative::with_stores_after_their_arguments(module);
    layout::with_wgsl_layouts(name, text, endings::without_unreachable_returns(module))
}

fn validate(name: &str, text: &str, module: &naga::Module, capabilities: Capabilities) -> Result<ModuleInfo> {
    let what = match capabilities.is_all() {
        true => "the WGSL is not valid",
        false => "the WGSL uses an extension that kernels do not have",
    };
    (Validator::new(ValidationFlags::all(), capabilities).validate(module))
        .map_err(|fault| error!(Kernel, "{name}: {what}:\n{}", fault.emit_to_string(text)))
}

/// Every function of the module, with the entry points last.
fn functions(module: &naga::Module) -> impl Iterator<Item = &naga::Function> {
    let entries = module.entry_points.iter().map(|entry| &entry.function);
    module.functions.iter().map(|(_, function)| function).chain(entries)
}

/// The blocks directly inside a statement.
pub(crate) fn blocks(statement: &naga::Statement) -> Vec<&naga::Block> {
    match statement {
        naga::Statement::Block(block) => vec![block],
        naga::Statement::If { accept, reject, .. } => vec![accept, reject],
        naga::Statement::Loop { body, continuing, .. } => vec![body, continuing],
        naga::Statement::Switch { cases, .. } => cases.iter().map(|case| &case.body).collect(),
        _ => Vec::new(),
    }
}

pub(crate) fn blocks_mut(statement: &mut naga::Statement) -> Vec<&mut naga::Block> {
    match statement {
        naga::Statement::Block(block) => vec![block],
        naga::Statement::If { accept, reject, .. } => vec![accept, reject],
        naga::Statement::Loop { body, continuing, .. } => vec![body, continuing],
        naga::Statement::Switch { cases, .. } => cases.iter_mut().map(|case| &mut case.body).collect(),
        _ => Vec::new(),
    }
}

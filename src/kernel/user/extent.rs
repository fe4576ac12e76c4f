//! Measures how large and how deeply nested a kernel is once its calls are inlined, and enforces limits on that.
//!
//! The limits keep a source from exhausting a compiler's memory or stack. They were chosen by reasoning, to be far
//! above what a real kernel needs.

use naga::{AddressSpace, ArraySize, Block, Function, Handle, Module, Statement, Type, TypeInner};

use crate::Result;
use crate::error::ensure;
use crate::kernel::Shader;

const MAX_TYPE_DEPTH: u64 = 32;
/// The most members in a type, where a nested struct's members count each time that it appears.
const MAX_MEMBERS: u64 = 1 << 16;
/// The most blocks and calls around one statement.
const MAX_NESTING: u64 = 256;
/// The most statements and scalar results of expressions, together.
const MAX_SIZE: u64 = 1 << 19;
/// The most scalars in one invocation's variables.
const MAX_VARIABLES: u64 = 1 << 15;
/// The most invocations in a workgroup. No GPU allows more.
const MAX_INVOCATIONS: u64 = 1024;
/// The most workgroup memory. No GPU has even a quarter of this.
const MAX_WORKGROUP_BYTES: u64 = 1 << 20;
/// The invocations that share a cooperative matrix on the CPU, on CUDA and on most GPUs.
const MATRIX_LANES: u32 = 32;
/// How many times a loop is assumed to run. It is a guess, since only the order of magnitude of the cost matters.
const GUESSED_ITERATIONS: u64 = 32;

/// Limits the depth and the members of each type, since code that walks a type recurses and visits every member.
pub(super) fn check_types(name: &str, module: &Module) -> Result<()> {
    let mut measured: Vec<(u64, u64)> = Vec::new();
    for (_, ty) in module.types.iter() {
        let parts = match &ty.inner {
            TypeInner::Struct { members, .. } => members.iter().map(|member| member.ty).collect(),
            TypeInner::Array { base, .. } => vec![*base],
            _ => Vec::new(),
        };
        let parts = parts.iter().filter_map(|part| measured.get(part.index()));
        let (depth, members) = parts.fold((0, 1), |whole, part| (whole.0.max(part.0 + 1), whole.1 + part.1));
        ensure!(
            depth <= MAX_TYPE_DEPTH && members <= MAX_MEMBERS,
            Kernel,
            "{name}: the type `{}` nests more than {MAX_TYPE_DEPTH} deep, or has more than {MAX_MEMBERS} members in all",
            ty.name.as_deref().unwrap_or("array")
        );
        measured.push((depth, members));
    }
    Ok(())
}

/// The measures of a piece of code. `work` is its `size` with each loop counted [`GUESSED_ITERATIONS`] times.
#[derive(Clone, Copy, Default)]
struct Extent {
    nesting: u64,
    size: u64,
    variables: u64,
    work: u64,
}

impl Extent {
    fn flat(size: u64) -> Self {
        Self { size, work: size, ..Self::default() }
    }

    fn then(self, next: Self) -> Self {
        Self {
            nesting: self.nesting.max(next.nesting),
            size: self.size.saturating_add(next.size),
            variables: self.variables.saturating_add(next.variables),
            work: self.work.saturating_add(next.work),
        }
    }
}

/// Fails if the shader passes a limit, and otherwise returns an estimate of the work of one workgroup.
pub(super) fn measure(shader: &Shader) -> Result<u64> {
    let (name, module) = (shader.source.name(), &shader.module);
    let mut meter = Meter { module, callees: Vec::new() };
    for (handle, function) in module.functions.iter() {
        let callee = meter.function(function, &shader.info[handle]);
        meter.callees.push(callee);
    }
    let whole = meter.function(&shader.entry().function, shader.info.get_entry_point(0));
    let private = module.global_variables.iter().filter(|(_, variable)| variable.space == AddressSpace::Private);
    let variables = private.fold(whole.variables, |sum, (_, variable)| sum.saturating_add(meter.scalars(variable.ty)));
    for (what, found, most) in [
        ("levels of blocks and calls", whole.nesting, MAX_NESTING),
        ("operations", whole.size, MAX_SIZE),
        ("scalars in its variables", variables, MAX_VARIABLES),
    ] {
        ensure!(
            found <= most,
            Kernel,
            "{name}: with its calls inlined the kernel has {found} {what}, and the most is {most}; split it"
        );
    }
    for (what, found, most) in [
        ("invocations", shader.invocations(), MAX_INVOCATIONS),
        ("bytes of memory", shader.workgroup_bytes(), MAX_WORKGROUP_BYTES),
    ] {
        ensure!(
            found <= most,
            Unsupported,
            "{name}: a workgroup has {found} {what}, and no device takes more than {most}; use smaller workgroups"
        );
    }
    let width = shader.entry().workgroup_size[0];
    ensure!(
        shader.matrices.types.is_empty() || width.is_multiple_of(MATRIX_LANES),
        Kernel,
        "{name}: cooperative matrices need whole subgroups along x, and the workgroup has {width} invocations there; \
         use a multiple of {MATRIX_LANES}"
    );
    Ok(whole.work.saturating_mul(shader.invocations()))
}

struct Meter<'a> {
    module: &'a Module,
    /// The extents of the functions so far, by handle. naga orders a function after all that it calls.
    callees: Vec<Extent>,
}

impl Meter<'_> {
    fn scalars(&self, ty: Handle<Type>) -> u64 {
        self.scalars_in(&self.module.types[ty].inner)
    }

    fn scalars_in(&self, ty: &TypeInner) -> u64 {
        match *ty {
            TypeInner::Vector { size, .. } => size as u64,
            TypeInner::Matrix { columns, rows, .. } => columns as u64 * rows as u64,
            TypeInner::CooperativeMatrix { columns, rows, .. } => {
                columns as u64 * rows as u64 / u64::from(MATRIX_LANES)
            }
            TypeInner::Array { base, size: ArraySize::Constant(count), .. } => {
                self.scalars(base).saturating_mul(count.get().into())
            }
            TypeInner::Struct { ref members, .. } => members.iter().map(|member| self.scalars(member.ty)).sum(),
            _ => 1,
        }
    }

    fn function(&self, function: &Function, info: &naga::valid::FunctionInfo) -> Extent {
        let size_of = |expression: Handle<naga::Expression>| {
            // Indexing a value at run time selects among all its items, so it costs the size of the whole value.
            let whole = match function.expressions[expression] {
                naga::Expression::Access { base, .. } => base,
                _ => expression,
            };
            self.scalars_in(info[whole].ty.inner_with(&self.module.types))
        };
        let unemitted = function.expressions.iter().filter(|(_, expression)| expression.needs_pre_emit());
        let own = Extent {
            size: unemitted.map(|(handle, _)| size_of(handle)).sum(),
            variables: function.local_variables.iter().map(|(_, local)| self.scalars(local.ty)).sum(),
            ..Extent::default()
        };
        own.then(self.block(&function.body, &size_of))
    }

    fn block(&self, block: &Block, size_of: &dyn Fn(Handle<naga::Expression>) -> u64) -> Extent {
        let statement = |statement: &Statement| {
            let own = match *statement {
                Statement::Emit(ref range) => Extent::flat(range.clone().map(size_of).sum()),
                Statement::Call { function, .. } => self.callees[function.index()].then(Extent::flat(1)),
                Statement::Store { value, .. }
                | Statement::WorkGroupUniformLoad { result: value, .. }
                | Statement::Return { value: Some(value) } => Extent::flat(size_of(value)),
                _ => Extent::flat(1),
            };
            let inner = super::blocks(statement).into_iter().map(|inner| self.block(inner, size_of));
            let whole = inner.fold(own, Extent::then);
            let runs = if matches!(statement, Statement::Loop { .. }) { GUESSED_ITERATIONS } else { 1 };
            Extent { work: whole.work.saturating_mul(runs), ..whole }
        };
        let whole = block.iter().map(statement).fold(Extent::default(), Extent::then);
        Extent { nesting: whole.nesting + 1, ..whole }
    }
}

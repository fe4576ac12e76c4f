//! Finds the cooperative matrices in a module, enforces the rules on them that naga does not, and repairs the order in
//! which naga's parser emits their stores.

use naga::valid::{FunctionInfo, ModuleInfo};
use naga::{AddressSpace, Barrier, Block, CooperativeData, CooperativeRole, Expression, Function, Handle, Module};
use naga::{Scalar, Span, Statement, TypeInner, VectorSize};

use super::leaf_types;
use super::user::{blocks, blocks_mut};

/// The type of a cooperative matrix. WGSL has only square ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MatrixType {
    pub side: u32,
    pub scalar: Scalar,
    pub role: CooperativeRole,
}

impl MatrixType {
    pub fn of(ty: &TypeInner) -> Option<Self> {
        match *ty {
            TypeInner::CooperativeMatrix { rows, scalar, role, .. } => Some(Self { side: rows as u32, scalar, role }),
            _ => None,
        }
    }
}

/// The item of an array at which a matrix starts in memory. The stride counts such items too.
pub(crate) struct MatrixStart {
    /// The pointer to the array.
    pub array: Handle<Expression>,
    pub index: ItemIndex,
    /// How many elements an item has: 1 for a scalar, and 2 or 4 for a vector.
    pub item_len: u32,
}

pub(crate) enum ItemIndex {
    Known(u32),
    Computed(Handle<Expression>),
}

impl MatrixStart {
    /// `None` unless `pointer` is to a scalar, a vec2 or a vec4 in an array that a whole subgroup can reach.
    pub fn of(module: &Module, function: &Function, info: &FunctionInfo, pointer: Handle<Expression>) -> Option<Self> {
        let (array, index) = match function.expressions[pointer] {
            Expression::Access { base, index } => (base, ItemIndex::Computed(index)),
            Expression::AccessIndex { base, index } => (base, ItemIndex::Known(index)),
            _ => return None,
        };
        let TypeInner::Pointer { base, space: AddressSpace::Storage { .. } | AddressSpace::WorkGroup } =
            *info[array].ty.inner_with(&module.types)
        else {
            return None;
        };
        let TypeInner::Array { base: item, .. } = module.types[base].inner else {
            return None;
        };
        let item_len = match module.types[item].inner {
            TypeInner::Scalar(_) => 1,
            TypeInner::Vector { size: size @ (VectorSize::Bi | VectorSize::Quad), .. } => size as u32,
            _ => return None,
        };
        Some(Self { array, index, item_len })
    }
}

/// What a shader's cooperative matrices need of a device.
#[derive(Clone, Debug, Default)]
pub(crate) struct MatrixNeeds {
    /// The distinct types. It is empty if the shader has no cooperative matrix.
    pub types: Vec<MatrixType>,
    /// Whether a matrix is loaded from, or stored to, an array of vectors.
    pub vector_arrays: bool,
    /// Whether matrices are added, subtracted or scaled.
    pub arithmetic: bool,
    /// Whether the shader has a `storageBarrier`, and so may pass data between invocations through a buffer.
    pub storage_barriers: bool,
}

/// A broken rule, and the place that breaks it.
pub(super) type Violation = (&'static str, Span);

impl MatrixNeeds {
    /// Surveys a valid module, and checks what a driver would otherwise be left to refuse or to crash on.
    pub(super) fn of(module: &Module, info: &ModuleInfo) -> Result<Self, Violation> {
        for (handle, variable) in module.global_variables.iter() {
            let has_matrix = leaf_types(&module.types, variable.ty).any(|leaf| MatrixType::of(leaf).is_some());
            if has_matrix && variable.space != AddressSpace::Private {
                let rule = "a buffer or a workgroup variable cannot hold a cooperative matrix; use `coopStore`";
                return Err((rule, module.global_variables.get_span(handle)));
            }
        }
        let mut needs = Self::default();
        let functions = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
        let entries = module.entry_points.iter().enumerate().map(|(at, it)| (&it.function, info.get_entry_point(at)));
        for (function, info) in functions.chain(entries) {
            Survey { module, function, info, needs: &mut needs }.function()?;
        }
        Ok(needs)
    }
}

struct Survey<'a> {
    module: &'a Module,
    function: &'a Function,
    info: &'a FunctionInfo,
    needs: &'a mut MatrixNeeds,
}

impl Survey<'_> {
    fn type_of(&self, expression: Handle<Expression>) -> &TypeInner {
        self.info[expression].ty.inner_with(&self.module.types)
    }

    fn function(&mut self) -> Result<(), Violation> {
        let (function, types) = (self.function, &self.module.types);
        let declared = function.local_variables.iter().flat_map(|(_, local)| leaf_types(types, local.ty));
        let computed = function.expressions.iter().map(|(handle, _)| self.info[handle].ty.inner_with(types));
        for ty in declared.chain(computed).filter_map(MatrixType::of) {
            if !self.needs.types.contains(&ty) {
                self.needs.types.push(ty);
            }
        }
        for (handle, expression) in function.expressions.iter() {
            let span = function.expressions.get_span(handle);
            match *expression {
                Expression::CooperativeLoad { ref data, .. } => self.access(data, span)?,
                Expression::CooperativeMultiplyAdd { a, b, c } => self.product([a, b, c], span)?,
                Expression::Binary { .. } => self.needs.arithmetic |= MatrixType::of(self.type_of(handle)).is_some(),
                _ => {}
            }
        }
        self.statements(&function.body)
    }

    fn product(&self, operands: [Handle<Expression>; 3], span: Span) -> Result<(), Violation> {
        match operands.map(|operand| MatrixType::of(self.type_of(operand))) {
            [Some(a), Some(b), Some(c)] if [a.side, b.side] == [c.side; 2] && a.scalar == b.scalar => Ok(()),
            _ => Err(("`coopMultiplyAdd` needs three matrices of one size, and two factors of one type", span)),
        }
    }

    fn statements(&mut self, block: &Block) -> Result<(), Violation> {
        for (statement, &span) in block.span_iter() {
            match statement {
                Statement::CooperativeStore { data, .. } => self.access(data, span)?,
                Statement::ControlBarrier(flags) => self.needs.storage_barriers |= flags.contains(Barrier::STORAGE),
                _ => {}
            }
            blocks(statement).into_iter().try_for_each(|inner| self.statements(inner))?;
        }
        Ok(())
    }

    fn access(&mut self, data: &CooperativeData, span: Span) -> Result<(), Violation> {
        let rule = "a cooperative matrix starts at an item of an array of scalars, vec2 or vec4 in a storage buffer or \
                    in workgroup memory, as in `&tile[i]`";
        let start = MatrixStart::of(self.module, self.function, self.info, data.pointer).ok_or((rule, span))?;
        self.needs.vector_arrays |= start.item_len > 1;
        match self.type_of(data.stride) {
            TypeInner::Scalar(Scalar::U32 | Scalar::I32) => Ok(()),
            _ => Err(("the stride of a cooperative matrix is a `u32` or an `i32`", span)),
        }
    }
}

/// Moves each `coopStore` behind the evaluation of its arguments. naga's parser puts the statement before the `Emit` of
/// the last ones, so its validator or its writers would meet an expression that has no value yet.
pub(super) fn with_stores_after_their_arguments(mut module: Module) -> Module {
    let entries = module.entry_points.iter_mut().map(|entry| &mut entry.function);
    for function in module.functions.iter_mut().map(|(_, function)| function).chain(entries) {
        reorder(&mut function.body);
    }
    module
}

fn reorder(block: &mut Block) {
    block.iter_mut().flat_map(blocks_mut).for_each(reorder);
    let is_early = |pair: &[Statement]| match pair {
        [Statement::CooperativeStore { target, data }, Statement::Emit(range)] => {
            range.clone().any(|emitted| [*target, data.pointer, data.stride].contains(&emitted))
        }
        _ => false,
    };
    if !block.windows(2).any(is_early) {
        return;
    }
    let (mut statements, mut spans): (Vec<_>, Vec<_>) = std::mem::take(block).span_into_iter().unzip();
    for at in 1..statements.len() {
        if is_early(&statements[at - 1..=at]) {
            statements.swap(at - 1, at);
            spans.swap(at - 1, at);
        }
    }
    statements.into_iter().zip(spans).for_each(|(statement, span)| block.push(statement, span));
}

//! Translates WGSL's pointers to C lvalues, each with the bounds check that guards it if it is in a buffer.

use naga::{AddressSpace, ArraySize, Expression, GlobalVariable, Handle, Type, TypeInner};

use super::function::FunctionWriter;
use super::text::operand;
use super::types::{Index, in_slot};
use super::unit::Unit;
use crate::Result;

const BUFFER: &str = "template <class T> struct Buffer { T* data; unsigned count; };";

/// The target of a pointer. Its indices are stored in constants, so the code means the same place wherever it is used.
#[derive(Clone)]
pub(super) struct Place {
    /// An lvalue, or for a runtime-sized array its `Buffer`.
    pub code: String,
    /// The condition under which the place is inside its buffer.
    pub guard: Option<String>,
    /// Whether the place is in a local variable, so that a store to it is no side effect of the function.
    pub is_local: bool,
}

impl Place {
    /// An expression that is `code` if the place is in bounds, and otherwise a zero of type `ty`.
    pub fn or_zero(&self, code: String, ty: &str) -> String {
        match &self.guard {
            Some(guard) => format!("{guard} ? {code} : {ty}{{}}"),
            None => code,
        }
    }

    /// A statement that does `code` unless the place is outside the buffer.
    pub fn guarded(&self, code: &str) -> String {
        match &self.guard {
            Some(guard) => format!("if ({guard}) {code};"),
            None => format!("{code};"),
        }
    }
}

/// The element type and stride of a runtime-sized array.
pub(super) fn runtime_array(inner: &TypeInner) -> Option<(Handle<Type>, u32)> {
    match *inner {
        TypeInner::Array { base, size: ArraySize::Dynamic, stride } => Some((base, stride)),
        _ => None,
    }
}

/// The name of the buffer that holds the runtime-sized array at the end of the struct `name`.
fn tail_name(name: &str) -> String {
    format!("{name}tail")
}

impl<'a> Unit<'a> {
    /// The runtime-sized array at the end of a struct.
    pub fn tail(&self, ty: Handle<Type>) -> Option<&'a naga::StructMember> {
        let types = &self.module.types;
        let TypeInner::Struct { members, .. } = &types[ty].inner else {
            return None;
        };
        members.last().filter(|last| runtime_array(&types[last.ty].inner).is_some())
    }

    /// The `Buffer` type for a storage variable. A type that is not a runtime-sized array is a buffer of one element.
    fn buffer_type(&mut self, ty: Handle<Type>) -> Result<String> {
        let types = &self.module.types;
        let element = match runtime_array(&types[ty].inner) {
            Some((base, _)) => {
                let name = self.type_name(base)?;
                self.slot_name(name, &types[base].inner)
            }
            None => self.type_name(ty)?,
        };
        self.define(BUFFER);
        Ok(format!("Buffer<{element}>"))
    }

    /// The types and names of the parameters through which functions reach a module's variable.
    pub fn global_parameters(&mut self, handle: Handle<GlobalVariable>) -> Result<Vec<(String, String)>> {
        let global = &self.module.global_variables[handle];
        let name = self.globals[handle.index()].clone();
        Ok(match global.space {
            AddressSpace::Private => vec![(format!("{}&", self.type_name(global.ty)?), name)],
            AddressSpace::Uniform => vec![(format!("const {}&", self.type_name(global.ty)?), name)],
            AddressSpace::Storage { .. } => {
                let mut parameters = vec![(self.buffer_type(global.ty)?, name.clone())];
                if let Some(tail) = self.tail(global.ty) {
                    parameters.push((self.buffer_type(tail.ty)?, tail_name(&name)));
                }
                parameters
            }
            AddressSpace::WorkGroup => {
                let ty = self.type_name(global.ty)?;
                self.define(&format!("__shared__ {ty} {name};"));
                Vec::new()
            }
            AddressSpace::Handle => return Err(self.refuse("textures and samplers")),
            ref other => return Err(self.refuse_variant("address space", other)),
        })
    }
}

impl FunctionWriter<'_, '_> {
    pub fn is_pointer(&self, handle: Handle<Expression>) -> bool {
        self.type_of(handle).pointer_space().is_some()
    }

    pub fn place(&mut self, pointer: Handle<Expression>) -> Result<Place> {
        if let Some(place) = self.places.get(&pointer) {
            return Ok(place.clone());
        }
        match self.function.expressions[pointer] {
            Expression::LocalVariable(local) => {
                Ok(Place { code: self.locals[local.index()].clone(), guard: None, is_local: true })
            }
            Expression::GlobalVariable(global) => Ok(self.root(pointer, &self.unit.globals[global.index()])),
            Expression::FunctionArgument(index) => Ok(self.root(pointer, &self.arguments[index as usize])),
            Expression::AccessIndex { base, index } => self.inner_place(base, Index::Known(index)),
            Expression::Access { base, index } => {
                self.stable_value(index)?;
                let index = self.index(index)?;
                self.inner_place(base, index)
            }
            ref other => Err(self.unit.refuse_variant("pointer expression", other)),
        }
    }

    /// The place of a module-scope variable or a pointer argument.
    fn root(&self, pointer: Handle<Expression>, name: &str) -> Place {
        let is_only_element = matches!(
            *self.type_of(pointer),
            TypeInner::Pointer { base, space: AddressSpace::Storage { .. } }
                if runtime_array(&self.unit.module.types[base].inner).is_none()
        );
        Place {
            code: if is_only_element { format!("{name}.data[0]") } else { name.into() },
            guard: is_only_element.then(|| format!("{name}.count > 0u")),
            is_local: false,
        }
    }

    fn inner_place(&mut self, base: Handle<Expression>, index: Index) -> Result<Place> {
        let types = &self.unit.module.types;
        let mut place = self.place(base)?;
        let ty = match *self.type_of(base) {
            TypeInner::Pointer { base, .. } => base,
            TypeInner::ValuePointer { size: Some(size), scalar, .. } => {
                let vector = TypeInner::Vector { size, scalar };
                place.code = self.unit.element(&place.code, &vector, index)?;
                return Ok(place);
            }
            ref other => return Err(self.unit.refuse_variant("indexed type", other)),
        };
        if let Some((element, _)) = runtime_array(&types[ty].inner) {
            let index = match index {
                Index::Known(index) => format!("{index}u"),
                Index::Computed(index) => index,
            };
            place.guard = self.unit.checks_bounds.then(|| format!("{} < {}.count", operand(&index), place.code));
            place.code = in_slot(format!("{}.data[{index}]", place.code), &types[element].inner);
            return Ok(place);
        }
        place.code = match (&types[ty].inner, index) {
            (TypeInner::Struct { members, .. }, Index::Known(index)) => {
                if index as usize + 1 == members.len() && self.unit.tail(ty).is_some() {
                    place.guard = None;
                    tail_name(place.code.trim_end_matches(".data[0]"))
                } else {
                    self.unit.member(&place.code, ty, index as usize)
                }
            }
            (container, index) => self.unit.element(&place.code, container, index)?,
        };
        Ok(place)
    }

    /// The lvalue through which a place is loaded or stored. For an atomic it is `volatile`, so that the compiler does
    /// not keep its value in a register.
    pub fn accessed(&mut self, pointer: Handle<Expression>, place: &Place) -> Result<String> {
        if let TypeInner::Pointer { base, .. } = *self.type_of(pointer)
            && let TypeInner::Atomic(scalar) = self.unit.module.types[base].inner
        {
            let ty = self.unit.kind(scalar)?.c();
            return Ok(format!("*(volatile {ty}*)&{}", place.code));
        }
        Ok(place.code.clone())
    }
}

//! Variables and pointers, and the loads and stores through them.
//!
//! Calls are inlined, so a pointer's variable is always known at compile time. Only its index is a run-time value.

use std::rc::Rc;

use naga::valid::GlobalUse;
use naga::{AddressSpace, AtomicFunction, Handle, Span, TypeInner};

use super::Compiler;
use super::memory::ScalarLocation;
use super::operators;
use super::types::Packing;
use crate::Result;
use crate::backend::cpu::interp::MAX_LANES;
use crate::backend::cpu::interp::program::{Atomic, Instr, MachineValue, Masking, Reg, Region, RegionKind, ScopeId};
use crate::kernel::ScalarType;

/// The most scalars that a user's variable may have and still live in registers. There, a store at an index that
/// differs among lanes takes one pass for each scalar. The value is an estimate.
const MAX_REGISTER_SCALARS: usize = 16;

/// Points to a value of type `ty`, at position `index + offset` of a variable.
#[derive(Clone)]
pub(super) struct Pointer {
    backing: Backing,
    pub ty: TypeInner,
    index: Reg,
    offset: u32,
}

/// Where a variable lives.
#[derive(Clone)]
enum Backing {
    Registers { variables: Rc<[Reg]>, owner: Option<ScopeId> },
    Memory { region: usize, packing: Packing },
}

impl Pointer {
    fn packing(&self) -> Packing {
        match self.backing {
            Backing::Registers { .. } => Packing::Registers,
            Backing::Memory { packing, .. } => packing,
        }
    }

    /// The location of the pointee's scalar at `offset`, for a pointer into `region`.
    fn location(&self, region: usize, (kind, offset): (ScalarType, u32), span: Span) -> ScalarLocation {
        let (offset, atomic) = (self.offset.wrapping_add(offset), matches!(self.ty, TypeInner::Atomic(_)));
        ScalarLocation { region, packing: self.packing(), index: self.index, offset, kind, atomic, span }
    }
}

impl Compiler<'_> {
    /// Declares a module-scope variable, and returns a pointer to it.
    pub(super) fn global(&mut self, variable: &naga::GlobalVariable, uses: GlobalUse) -> Result<Pointer> {
        let ty = self.inner(variable.ty);
        let host = if self.holds(variable.ty, naga::Scalar::F16) { Packing::HostHalves } else { Packing::Host };
        let binding =
            variable.binding.as_ref().map(|at| at.binding as usize).filter(|&binding| binding < self.regions.len());
        let (region, kind, packing) = match (variable.space, binding) {
            (AddressSpace::Private, _) => {
                let initial = variable.init.map(|init| self.constant_expression(init)).transpose()?;
                // A table that is never written stays in registers, however long it is, since each of them is uniform.
                return match uses.contains(GlobalUse::WRITE) {
                    true => self.variable(variable.ty, initial, None),
                    false => self.in_registers(variable.ty, initial, None),
                };
            }
            (AddressSpace::WorkGroup, _) => {
                self.merges_groups = false;
                let words = self.size(&ty, Packing::Words)? as usize;
                (self.regions.len(), RegionKind::Workgroup { words }, Packing::Words)
            }
            (AddressSpace::Storage { access }, Some(binding)) if access.contains(naga::StorageAccess::STORE) => {
                (binding, RegionKind::ReadWrite, host)
            }
            (AddressSpace::Storage { .. } | AddressSpace::Uniform, Some(binding)) => {
                (binding, RegionKind::ReadOnly, host)
            }
            (space, _) => {
                return Err(self.unsupported(format!("a variable in the {space:?} address space")));
            }
        };
        let name = variable.name.clone().unwrap_or_default();
        let described = Region { name, kind, has_halves: packing == Packing::HostHalves };
        match self.regions.get_mut(region) {
            Some(slot) => *slot = described,
            None => self.regions.push(described),
        }
        Ok(self.pointer_to(Backing::Memory { region, packing }, variable.ty))
    }

    /// A pointer to the whole of a variable.
    fn pointer_to(&mut self, backing: Backing, ty: Handle<naga::Type>) -> Pointer {
        Pointer { backing, ty: self.inner(ty), index: self.code.constant(0), offset: 0 }
    }

    /// Declares a variable that each invocation has, which starts as `initial` or as zeros.
    pub(super) fn variable(
        &mut self,
        ty: Handle<naga::Type>,
        initial: Option<Vec<Reg>>,
        owner: Option<ScopeId>,
    ) -> Result<Pointer> {
        let (inner, packing) = (self.inner(ty), Packing::Registers);
        let rows = self.size(&inner, packing)? as usize;
        // The library's shaders index their arrays uniformly, which costs nothing in registers.
        if rows <= MAX_REGISTER_SCALARS || !self.shader.is_users {
            return self.in_registers(ty, initial, owner);
        }
        // Rows are padded by a cache line. Otherwise all the scalars of one lane would map to the same cache set.
        let row_words = (MAX_LANES << usize::from(self.holds(ty, naga::Scalar::F64))) as u32 + 16;
        let backing = Backing::Memory { region: self.regions.len(), packing };
        let kind = RegionKind::Private { rows, row_words };
        self.regions.push(Region { name: String::new(), kind, has_halves: false });
        let pointer = self.pointer_to(backing, ty);
        let initial = initial.map_or_else(|| self.zeros(ty), Ok)?;
        self.store(&pointer, initial, Span::UNDEFINED)?;
        Ok(pointer)
    }

    fn in_registers(
        &mut self,
        ty: Handle<naga::Type>,
        initial: Option<Vec<Reg>>,
        owner: Option<ScopeId>,
    ) -> Result<Pointer> {
        let initial = initial.map_or_else(|| self.zeros(ty), Ok)?;
        let variables = initial.into_iter().map(|value| self.code.variable(value)).collect();
        Ok(self.pointer_to(Backing::Registers { variables, owner }, ty))
    }

    pub(super) fn member_pointer(&mut self, base: Pointer, index: u32, span: Span) -> Result<Pointer> {
        if !matches!(base.ty, TypeInner::Struct { .. }) {
            let index = self.code.constant(index.into());
            return self.item_pointer(base, index, span);
        }
        let (ty, offset) = self.part(&base.ty, index, base.packing())?;
        Ok(Pointer { ty, offset: base.offset.wrapping_add(offset), ..base })
    }

    pub(super) fn item_pointer(&mut self, base: Pointer, index: Reg, span: Span) -> Result<Pointer> {
        let items = self.items(&base.ty, base.packing())?;
        if self.checked {
            let mut len = self.len(&base)?;
            // A binding may be padded past its tensor's end, and those items are out of bounds too.
            if let (None, Backing::Memory { region, .. }) = (items.count, &base.backing)
                && let Some(&padding) = self.shader.padding_items.get(region.wrapping_sub(1))
            {
                len = self.code.apply_const(operators::SUBTRACT, len, padding);
            }
            self.check_bound(index, len, span);
        }
        let scaled = self.code.apply_const(operators::MULTIPLY, index, items.stride);
        Ok(match self.code.constant_value(scaled) {
            Some(offset) => Pointer { ty: items.ty, offset: base.offset.wrapping_add(offset as u32), ..base },
            None => Pointer { ty: items.ty, index: self.code.apply(operators::ADD, &[base.index, scaled]), ..base },
        })
    }

    /// In checked mode, emits a check that `index < len`, unless constants prove it.
    pub(super) fn check_bound(&mut self, index: Reg, len: Reg, span: Span) {
        let proved =
            self.code.constant_value(index).zip(self.code.constant_value(len)).is_some_and(|(index, len)| index < len);
        if self.checked && !proved {
            self.code.push(Instr::CheckBound { index, len, span });
        }
    }

    /// The number of items that a pointer to an array, vector or matrix points to.
    pub(super) fn len(&mut self, pointer: &Pointer) -> Result<Reg> {
        let items = self.items(&pointer.ty, pointer.packing())?;
        Ok(match (items.count, &pointer.backing) {
            (None, Backing::Memory { region, packing }) => {
                let words = self.code.builtin(MachineValue::RegionWords(*region));
                let units = self.code.apply_const(operators::MULTIPLY, words, 4 / packing.host_unit().unwrap_or(4));
                let units = self.code.apply_const(operators::SUBTRACT, units, pointer.offset);
                self.code.apply_const(operators::DIVIDE, units, items.stride)
            }
            (count, _) => self.code.constant(count.unwrap_or(0).into()),
        })
    }

    /// How far a pointer to floats of `width` bytes is from the start of its variable, in bytes as a GPU would count them.
    pub(super) fn byte_offset(&mut self, pointer: &Pointer, width: u8) -> Reg {
        let position = self.code.apply_const(operators::ADD, pointer.index, pointer.offset);
        self.code.apply_const(operators::MULTIPLY, position, pointer.packing().host_unit().unwrap_or(width.into()))
    }

    pub(super) fn load(&mut self, pointer: &Pointer, span: Span) -> Result<Vec<Reg>> {
        let scalars = self.scalars_in(&pointer.ty, pointer.packing())?;
        let load_scalar = |(kind, offset): (ScalarType, u32)| match &pointer.backing {
            Backing::Memory { region, .. } => self.load_scalar(pointer.location(*region, (kind, offset), span)),
            Backing::Registers { variables, .. } => {
                let choices = variables.get(pointer.offset.wrapping_add(offset) as usize..).unwrap_or_default();
                match (self.code.constant_value(pointer.index), choices) {
                    (Some(_), [variable, ..]) => self.code.read(*variable),
                    _ => self.extract(pointer.index, choices, kind),
                }
            }
        };
        Ok(scalars.into_iter().map(load_scalar).collect())
    }

    /// Returns a register that holds `choices[index]`.
    pub(super) fn extract(&mut self, index: Reg, choices: &[Reg], kind: ScalarType) -> Reg {
        self.code.emit(|to| Instr::Extract { to, index, choices: choices.to_vec(), wide: kind == ScalarType::F64 })
    }

    pub(super) fn store(&mut self, pointer: &Pointer, values: Vec<Reg>, span: Span) -> Result<()> {
        for ((kind, offset), from) in self.scalars_in(&pointer.ty, pointer.packing())?.into_iter().zip(values) {
            match &pointer.backing {
                Backing::Memory { region, .. } => {
                    self.store_scalar(pointer.location(*region, (kind, offset), span), from)
                }
                Backing::Registers { variables, owner } => {
                    let masking = Masking { wide: kind == ScalarType::F64, owner: *owner };
                    let choices = variables.get(pointer.offset.wrapping_add(offset) as usize..).unwrap_or_default();
                    if let (Some(_), [variable, ..]) = (self.code.constant_value(pointer.index), choices) {
                        self.code.assign(*variable, from, masking);
                    } else {
                        self.code.known.retain(|variable, _| !choices.contains(variable));
                        self.code.push(Instr::Insert {
                            from,
                            index: pointer.index,
                            choices: choices.to_vec(),
                            masking,
                        });
                    }
                }
            }
        }
        Ok(())
    }

    /// Emits an atomic operation, and returns the register with the word's old value.
    pub(super) fn atomic(
        &mut self,
        pointer: &Pointer,
        function: AtomicFunction,
        operands: [Reg; 2],
        span: Span,
    ) -> Result<Reg> {
        let (Backing::Memory { region, .. }, TypeInner::Atomic(scalar @ (naga::Scalar::U32 | naga::Scalar::I32))) =
            (&pointer.backing, &pointer.ty)
        else {
            return Err(self.unsupported("atomics other than u32 and i32"));
        };
        let kind = self.kind(*scalar)?;
        let function = match (function, kind) {
            (AtomicFunction::Min, ScalarType::I32) => Atomic::SignedMin,
            (AtomicFunction::Max, ScalarType::I32) => Atomic::SignedMax,
            _ => Atomic::Wgsl(function),
        };
        Ok(self.update_scalar(pointer.location(*region, (kind, 0), span), function, operands))
    }
}

//! Pointers, which exist only at compile time, and the loads and stores through them.

use std::rc::Rc;

use naga::valid::GlobalUse;
use naga::{AddressSpace, AtomicFunction, Handle, Span, TypeInner};

use super::Compiler;
use super::memory::Spot;
use super::operators;
use super::types::Packing;
use crate::Result;
use crate::backend::cpu::interp::MAX_LANES;
use crate::backend::cpu::interp::program::{Atomic, Builtin, Instr, Keep, Reg, Region, RegionKind, ScopeId};
use crate::kernel::Kind;

/// In registers, a store at an index that differs among lanes takes a pass for each scalar of the variable.
const MAX_REGISTER_SCALARS: usize = 16;

/// A value of type `ty`, at `index + offset` in its home.
#[derive(Clone)]
pub(super) struct Pointer {
    home: Home,
    pub ty: TypeInner,
    index: Reg,
    offset: u32,
}

#[derive(Clone)]
enum Home {
    Registers { variables: Rc<[Reg]>, owner: Option<ScopeId> },
    Memory { region: usize, packing: Packing },
}

impl Pointer {
    fn packing(&self) -> Packing {
        match self.home {
            Home::Registers { .. } => Packing::Registers,
            Home::Memory { packing, .. } => packing,
        }
    }

    /// One of its scalars, if it points into `region`.
    fn spot(&self, region: usize, (kind, offset): (Kind, u32), span: Span) -> Spot {
        let (offset, atomic) = (self.offset.wrapping_add(offset), matches!(self.ty, TypeInner::Atomic(_)));
        Spot { region, packing: self.packing(), index: self.index, offset, kind, atomic, span }
    }
}

impl Compiler<'_> {
    pub(super) fn global(&mut self, variable: &naga::GlobalVariable, uses: GlobalUse) -> Result<Pointer> {
        let ty = self.inner(variable.ty);
        let host = if self.holds(&ty, naga::Scalar::F16) { Packing::HostHalves } else { Packing::Host };
        let binding =
            variable.binding.as_ref().map(|at| at.binding as usize).filter(|&binding| binding < self.regions.len());
        let (region, kind, packing) = match (variable.space, binding) {
            (AddressSpace::Private, _) => {
                let initial = variable.init.map(|init| self.constant_expression(init)).transpose()?;
                // A table that nothing writes is uniform in registers, however long it is.
                return match uses.contains(GlobalUse::WRITE) {
                    true => self.variable(variable.ty, initial, None),
                    false => self.in_registers(variable.ty, initial, None),
                };
            }
            (AddressSpace::WorkGroup, _) => {
                self.merges_groups = false;
                (
                    self.regions.len(),
                    RegionKind::Workgroup { words: self.size(&ty, Packing::Words)? as usize },
                    Packing::Words,
                )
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
        Ok(Pointer { home: Home::Memory { region, packing }, ty, index: self.code.constant(0), offset: 0 })
    }

    /// A variable of each invocation, which starts as `initial` or as zeros.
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
        // One cache line more, or a lane's scalars would all compete for one set of the cache.
        let row_words = (MAX_LANES << usize::from(self.holds(&inner, naga::Scalar::F64))) as u32 + 16;
        let home = Home::Memory { region: self.regions.len(), packing };
        self.regions.push(Region {
            name: String::new(),
            kind: RegionKind::Private { rows, row_words },
            has_halves: false,
        });
        let pointer = Pointer { home, ty: inner, index: self.code.constant(0), offset: 0 };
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
        Ok(Pointer {
            home: Home::Registers { variables, owner },
            ty: self.inner(ty),
            index: self.code.constant(0),
            offset: 0,
        })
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
            if let (None, Home::Memory { region, .. }) = (items.count, &base.home)
                && let Some(&padding) = self.shader.padding_items.get(region.wrapping_sub(1))
            {
                len = self.code.apply_with(operators::SUBTRACT, len, padding);
            }
            self.check_bound(index, len, span);
        }
        let scaled = self.code.apply_with(operators::MULTIPLY, index, items.stride);
        Ok(match self.code.constant_value(scaled) {
            Some(offset) => Pointer { ty: items.ty, offset: base.offset.wrapping_add(offset as u32), ..base },
            None => Pointer { ty: items.ty, index: self.code.apply(operators::ADD, &[base.index, scaled]), ..base },
        })
    }

    pub(super) fn check_bound(&mut self, index: Reg, len: Reg, span: Span) {
        let proved =
            self.code.constant_value(index).zip(self.code.constant_value(len)).is_some_and(|(index, len)| index < len);
        if self.checked && !proved {
            self.code.push(Instr::Bound { index, len, span });
        }
    }

    /// The number of items that a pointer to an array, vector or matrix points to.
    pub(super) fn len(&mut self, pointer: &Pointer) -> Result<Reg> {
        let items = self.items(&pointer.ty, pointer.packing())?;
        Ok(match (items.count, &pointer.home) {
            (None, Home::Memory { region, packing }) => {
                let words = self.code.builtin(Builtin::RegionWords(*region));
                let units = self.code.apply_with(operators::MULTIPLY, words, 4 / packing.host_unit().unwrap_or(4));
                let units = self.code.apply_with(operators::SUBTRACT, units, pointer.offset);
                self.code.apply_with(operators::DIVIDE, units, items.stride)
            }
            (count, _) => self.code.constant(count.unwrap_or(0).into()),
        })
    }

    pub(super) fn load(&mut self, pointer: &Pointer, span: Span) -> Result<Vec<Reg>> {
        let scalars = self.scalars_in(&pointer.ty, pointer.packing())?;
        let load_scalar = |(kind, offset): (Kind, u32)| match &pointer.home {
            Home::Memory { region, .. } => self.load_scalar(pointer.spot(*region, (kind, offset), span)),
            Home::Registers { variables, .. } => {
                let choices = variables.get(pointer.offset.wrapping_add(offset) as usize..).unwrap_or_default();
                match (self.code.constant_value(pointer.index), choices) {
                    (Some(_), [variable, ..]) => self.code.read(*variable),
                    _ => self.pick(pointer.index, choices, kind),
                }
            }
        };
        Ok(scalars.into_iter().map(load_scalar).collect())
    }

    pub(super) fn pick(&mut self, index: Reg, choices: &[Reg], kind: Kind) -> Reg {
        let to = self.code.register();
        self.code.push(Instr::Pick { to, index, choices: choices.to_vec(), wide: kind == Kind::F64 });
        to
    }

    pub(super) fn store(&mut self, pointer: &Pointer, values: Vec<Reg>, span: Span) -> Result<()> {
        for ((kind, offset), from) in self.scalars_in(&pointer.ty, pointer.packing())?.into_iter().zip(values) {
            match &pointer.home {
                Home::Memory { region, .. } => self.store_scalar(pointer.spot(*region, (kind, offset), span), from),
                Home::Registers { variables, owner } => {
                    let keep = Keep { wide: kind == Kind::F64, owner: *owner };
                    let choices = variables.get(pointer.offset.wrapping_add(offset) as usize..).unwrap_or_default();
                    if let (Some(_), [variable, ..]) = (self.code.constant_value(pointer.index), choices) {
                        self.code.assign(*variable, from, keep);
                    } else {
                        self.code.known.retain(|variable, _| !choices.contains(variable));
                        self.code.push(Instr::Place { from, index: pointer.index, choices: choices.to_vec(), keep });
                    }
                }
            }
        }
        Ok(())
    }

    /// Gives the word's old value.
    pub(super) fn atomic(
        &mut self,
        pointer: &Pointer,
        function: AtomicFunction,
        operands: [Reg; 2],
        span: Span,
    ) -> Result<Reg> {
        let (Home::Memory { region, .. }, TypeInner::Atomic(scalar @ (naga::Scalar::U32 | naga::Scalar::I32))) =
            (&pointer.home, &pointer.ty)
        else {
            return Err(self.unsupported("atomics other than u32 and i32"));
        };
        let kind = self.kind(*scalar)?;
        let function = match (function, kind) {
            (AtomicFunction::Add, _) => Atomic::Add,
            (AtomicFunction::Subtract, _) => Atomic::Subtract,
            (AtomicFunction::And, _) => Atomic::And,
            (AtomicFunction::InclusiveOr, _) => Atomic::Or,
            (AtomicFunction::ExclusiveOr, _) => Atomic::Xor,
            (AtomicFunction::Min, Kind::I32) => Atomic::SignedMin,
            (AtomicFunction::Max, Kind::I32) => Atomic::SignedMax,
            (AtomicFunction::Min, _) => Atomic::Min,
            (AtomicFunction::Max, _) => Atomic::Max,
            (AtomicFunction::Exchange { compare: None }, _) => Atomic::Exchange,
            (AtomicFunction::Exchange { compare: Some(_) }, _) => Atomic::CompareExchange,
        };
        Ok(self.update_scalar(pointer.spot(*region, (kind, 0), span), function, operands))
    }
}

//! Pointers, which exist only at compile time, and the loads and stores through them.

use std::rc::Rc;

use naga::{AddressSpace, Handle, Span, TypeInner};

use super::Compiler;
use super::operators::{self, Kind};
use super::types::Packing;
use crate::Result;
use crate::backend::cpu::interp::program::{Access, Builtin, Instr, Keep, Reg, Region, RegionKind, ScopeId};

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

    fn access(&self, region: usize, (kind, offset): (Kind, u32), span: Span) -> Access {
        let atomic = matches!(self.ty, TypeInner::Atomic(_));
        Access {
            region,
            address: self.index,
            offset: self.offset.wrapping_add(offset),
            wide: kind == Kind::F64,
            atomic,
            span,
        }
    }
}

impl Compiler<'_> {
    pub(super) fn global(&mut self, variable: &naga::GlobalVariable) -> Result<Pointer> {
        let ty = self.inner(variable.ty);
        let binding =
            variable.binding.as_ref().map(|at| at.binding as usize).filter(|&binding| binding < self.regions.len());
        let (region, kind, packing) = match (variable.space, binding) {
            (AddressSpace::Private, _) => {
                let initial = variable.init.map(|init| self.constant_expression(init)).transpose()?;
                return self.variable(variable.ty, initial, None);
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
                (binding, RegionKind::ReadWrite, Packing::Host)
            }
            (AddressSpace::Storage { .. } | AddressSpace::Uniform, Some(binding)) => {
                (binding, RegionKind::ReadOnly, Packing::Host)
            }
            (space, _) => {
                return Err(self.unsupported(format!("a variable in the {space:?} address space")));
            }
        };
        let described = Region { name: variable.name.clone().unwrap_or_default(), kind };
        match self.regions.get_mut(region) {
            Some(slot) => *slot = described,
            None => self.regions.push(described),
        }
        Ok(Pointer { home: Home::Memory { region, packing }, ty, index: self.code.constant(0), offset: 0 })
    }

    /// A variable in registers, which starts as `initial` or as zeros.
    pub(super) fn variable(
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
            let len = self.len(&base)?;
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
            (None, Home::Memory { region, .. }) => {
                let words = self.code.builtin(Builtin::RegionWords(*region));
                let words = self.code.apply_with(operators::SUBTRACT, words, pointer.offset);
                self.code.apply_with(operators::DIVIDE, words, items.stride)
            }
            (count, _) => self.code.constant(count.unwrap_or(0).into()),
        })
    }

    pub(super) fn load(&mut self, pointer: &Pointer, span: Span) -> Result<Vec<Reg>> {
        let scalars = self.scalars_in(&pointer.ty, pointer.packing())?;
        let load_scalar = |(kind, offset): (Kind, u32)| match &pointer.home {
            Home::Memory { region, .. } => self.code.load(pointer.access(*region, (kind, offset), span), *region == 0),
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
                Home::Memory { region, .. } => {
                    self.code.push(Instr::Store { from, access: pointer.access(*region, (kind, offset), span) })
                }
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
        function: naga::AtomicFunction,
        operands: [Reg; 2],
        span: Span,
    ) -> Result<Reg> {
        let (Home::Memory { region, .. }, TypeInner::Atomic(scalar @ (naga::Scalar::U32 | naga::Scalar::I32))) =
            (&pointer.home, &pointer.ty)
        else {
            return Err(self.unsupported("atomics other than u32 and i32"));
        };
        let (kind, to) = (self.kind(*scalar)?, self.code.register());
        let (update, clears_bits) = (operators::atomic(function, kind), function == naga::AtomicFunction::And);
        self.code.push(Instr::Atomic {
            to,
            operands,
            update,
            clears_bits,
            access: pointer.access(*region, (kind, 0), span),
        });
        Ok(to)
    }
}

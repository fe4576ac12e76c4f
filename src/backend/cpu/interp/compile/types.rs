//! Where the scalars of a WGSL type lie: in registers, in a buffer, or in workgroup memory.

use naga::{Handle, TypeInner};

use super::Compiler;
use crate::Result;
use crate::kernel::Kind;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Packing {
    /// One position for each scalar.
    Registers,
    /// Words, with no padding.
    Words,
    /// Words, as WGSL lays the type out in a buffer.
    Host,
    /// The same in half words, for a type with an f16 in it.
    HostHalves,
}

impl Packing {
    /// The size of a position, where the layout is WGSL's.
    pub fn host_unit(self) -> Option<u32> {
        match self {
            Self::Host => Some(4),
            Self::HostHalves => Some(2),
            Self::Registers | Self::Words => None,
        }
    }
}

/// The parts of a vector, matrix or array, which are all alike.
pub(super) struct Items {
    pub ty: TypeInner,
    pub stride: u32,
    /// `None` for an array as long as its buffer.
    pub count: Option<u32>,
}

impl Compiler<'_> {
    pub(super) fn inner(&self, ty: Handle<naga::Type>) -> TypeInner {
        self.shader.module.types[ty].inner.clone()
    }

    pub(super) fn kind(&self, scalar: naga::Scalar) -> Result<Kind> {
        if scalar == naga::Scalar::F64 {
            self.may_compact.set(false);
        }
        Kind::of(scalar).ok_or_else(|| self.unsupported(format!("{}-bit {:?} values", scalar.width * 8, scalar.kind)))
    }

    pub(super) fn holds(&self, ty: &TypeInner, wanted: naga::Scalar) -> bool {
        match ty {
            TypeInner::Struct { members, .. } => members.iter().any(|it| self.holds(&self.inner(it.ty), wanted)),
            TypeInner::Array { base, .. } => self.holds(&self.inner(*base), wanted),
            other => other.scalar() == Some(wanted),
        }
    }

    pub(super) fn kinds_of(&self, ty: Handle<naga::Type>) -> Result<Vec<Kind>> {
        Ok(self.scalars_in(&self.inner(ty), Packing::Registers)?.into_iter().map(|(kind, _)| kind).collect())
    }

    /// Each scalar of a type, and its offset.
    pub(super) fn scalars_in(&self, ty: &TypeInner, packing: Packing) -> Result<Vec<(Kind, u32)>> {
        let count = match ty {
            TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) => {
                return Ok(vec![(self.kind(*scalar)?, 0)]);
            }
            TypeInner::Struct { members, .. } => members.len() as u32,
            _ => self
                .items(ty, packing)?
                .count
                .ok_or_else(|| self.unsupported("a whole array of run-time size as a value"))?,
        };
        let mut scalars = Vec::new();
        for index in 0..count {
            let (part, start) = self.part(ty, index, packing)?;
            scalars.extend(self.scalars_in(&part, packing)?.into_iter().map(|(kind, offset)| (kind, start + offset)));
        }
        Ok(scalars)
    }

    /// The positions that a type takes, unless it is packed as in a buffer.
    pub(super) fn size(&self, ty: &TypeInner, packing: Packing) -> Result<u32> {
        match ty {
            TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) => {
                Ok(if scalar.width == 8 && packing != Packing::Registers { 2 } else { 1 })
            }
            TypeInner::Struct { members, .. } => {
                members.iter().map(|member| self.size(&self.inner(member.ty), packing)).sum()
            }
            _ => self.items(ty, packing).map(|items| items.stride * items.count.unwrap_or(0)),
        }
    }

    pub(super) fn items(&self, ty: &TypeInner, packing: Packing) -> Result<Items> {
        let (item, host_bytes, count) = match *ty {
            TypeInner::Vector { size, scalar } => (TypeInner::Scalar(scalar), scalar.width.into(), Some(size.into())),
            TypeInner::Matrix { columns, rows, scalar } => {
                let column_bytes = u32::from(rows).next_power_of_two() * u32::from(scalar.width);
                (TypeInner::Vector { size: rows, scalar }, column_bytes, Some(columns.into()))
            }
            TypeInner::Array { base, size: naga::ArraySize::Constant(count), stride } => {
                (self.inner(base), stride, Some(count.get()))
            }
            TypeInner::Array { base, size: naga::ArraySize::Dynamic, stride } => (self.inner(base), stride, None),
            _ => return Err(self.unsupported(format!("the type {ty:?}"))),
        };
        let stride = packing.host_unit().map_or_else(|| self.size(&item, packing), |unit| Ok(host_bytes / unit))?;
        Ok(Items { ty: item, stride, count })
    }

    /// The type and offset of a member or item.
    pub(super) fn part(&self, ty: &TypeInner, index: u32, packing: Packing) -> Result<(TypeInner, u32)> {
        let TypeInner::Struct { members, .. } = ty else {
            return self.items(ty, packing).map(|items| (items.ty, items.stride.wrapping_mul(index)));
        };
        let (before, member) = (&members[..index as usize], &members[index as usize]);
        let offset = match packing.host_unit() {
            Some(unit) => member.offset / unit,
            None => before.iter().map(|member| self.size(&self.inner(member.ty), packing)).sum::<Result<u32>>()?,
        };
        Ok((self.inner(member.ty), offset))
    }
}

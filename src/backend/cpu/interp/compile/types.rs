//! The layout of a WGSL type's scalars: in registers, in a buffer, or in workgroup memory.

use naga::{Handle, TypeInner};

use super::Compiler;
use crate::Result;
use crate::backend::cpu::interp::SUBGROUP_LANES;
use crate::kernel::{ScalarType, leaf_types};

/// A layout, with the unit in which it counts positions.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Packing {
    /// One position for each scalar.
    Registers,
    /// Words, with no padding.
    Words,
    /// Words, as WGSL lays the type out in a buffer.
    Host,
    /// Half words, as WGSL lays the type out in a buffer. It is used for a type with an f16 in it.
    HostHalves,
}

impl Packing {
    /// The bytes in one position, if the layout is that of a buffer.
    pub fn host_unit(self) -> Option<u32> {
        match self {
            Self::Host => Some(4),
            Self::HostHalves => Some(2),
            Self::Registers | Self::Words => None,
        }
    }
}

/// The items of an array, the components of a vector, or the columns of a matrix.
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

    /// The kind of a scalar type. Every type passes through here, so this is also where an `f64` rules out compaction.
    pub(super) fn kind(&self, scalar: naga::Scalar) -> Result<ScalarType> {
        if scalar == naga::Scalar::F64 {
            self.may_compact.set(false);
        }
        ScalarType::of(scalar)
            .ok_or_else(|| self.unsupported(format!("{}-bit {:?} values", scalar.width * 8, scalar.kind)))
    }

    /// Whether any scalar in the type is `wanted`.
    pub(super) fn holds(&self, ty: Handle<naga::Type>, wanted: naga::Scalar) -> bool {
        leaf_types(&self.shader.module.types, ty).any(|leaf| leaf.scalar() == Some(wanted))
    }

    pub(super) fn kinds_of(&self, ty: Handle<naga::Type>) -> Result<Vec<ScalarType>> {
        Ok(self.scalars_in(&self.inner(ty), Packing::Registers)?.into_iter().map(|(kind, _)| kind).collect())
    }

    /// Each scalar of a type, and its offset.
    pub(super) fn scalars_in(&self, ty: &TypeInner, packing: Packing) -> Result<Vec<(ScalarType, u32)>> {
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

    /// The number of positions that a type takes. It ignores padding, so it is not for the layouts of buffers.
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
            // Its items are its fragments. It is never in a buffer.
            TypeInner::CooperativeMatrix { columns, rows, scalar, .. } => {
                (TypeInner::Scalar(scalar), 0, Some(columns as u32 * rows as u32 / SUBGROUP_LANES as u32))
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

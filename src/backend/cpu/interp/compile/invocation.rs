//! Compiles WGSL's built-in values, such as `global_invocation_id`, to arithmetic on the lane number.
//!
//! The interpreter runs a batch of invocations in lockstep, and an invocation's lane number is its position in that
//! batch. A batch is one workgroup, or several *merged* workgroups, which are consecutive along x and never along y or
//! z. naga's `BuiltIn` is what the shader asks for, and [`MachineValue`] is what the interpreter provides.

use naga::{Binding, BuiltIn, Handle, Type, TypeInner};

use super::{Compiler, operators};
use crate::Result;
use crate::backend::cpu::interp::SUBGROUP_LANES;
use crate::backend::cpu::interp::program::{MachineValue, Reg};
use crate::kernel::Shader;

/// A workgroup no larger than one SIMD vector is merged even if that makes its id vary among the lanes, since a batch
/// so small would be all overhead. Chosen by reasoning.
const TINY_GROUP: u64 = 16;

/// Whether the entry point's built-in arguments allow merging workgroups into one batch.
///
/// Subgroup values forbid it. Workgroup ids and local ids allow it only for a tiny workgroup, because in a merged batch
/// they are no longer uniform or affine, and arithmetic on them then loops over the lanes. Workgroup memory, barriers
/// and subgroup operations rule merging out later, as the compiler meets them.
pub(super) fn may_merge(shader: &Shader) -> bool {
    let allows = |binding: &Option<Binding>| match binding {
        None | Some(Binding::BuiltIn(BuiltIn::GlobalInvocationId | BuiltIn::NumWorkGroups)) => true,
        Some(Binding::BuiltIn(BuiltIn::WorkGroupId | BuiltIn::LocalInvocationId | BuiltIn::LocalInvocationIndex)) => {
            shader.invocations() <= TINY_GROUP
        }
        _ => false,
    };
    shader.entry().function.arguments.iter().all(|argument| match &shader.module.types[argument.ty].inner {
        TypeInner::Struct { members, .. } => members.iter().all(|member| allows(&member.binding)),
        _ => allows(&argument.binding),
    })
}

impl Compiler<'_> {
    /// Compiles an argument of the entry point: a built-in value, or a struct of them.
    pub(super) fn builtin(&mut self, ty: Handle<Type>, binding: Option<&Binding>) -> Result<Vec<Reg>> {
        let Some(Binding::BuiltIn(builtin)) = binding else {
            let TypeInner::Struct { members, .. } = &self.shader.module.types[ty].inner else {
                return Err(self.unsupported("an argument that is no built-in value"));
            };
            let members = members.iter().map(|member| self.builtin(member.ty, member.binding.as_ref()));
            return Ok(members.collect::<Result<Vec<_>>>()?.concat());
        };
        let (lane, width) = (self.code.builtin(MachineValue::Lane), SUBGROUP_LANES as u32);
        Ok(match builtin {
            BuiltIn::GlobalInvocationId => (0..3).map(|axis| self.global_id(axis)).collect(),
            BuiltIn::WorkGroupId => (0..3).map(|axis| self.group_id(axis)).collect(),
            BuiltIn::LocalInvocationId => (0..3).map(|axis| self.local_id(axis)).collect(),
            BuiltIn::NumWorkGroups => (0..3).map(|axis| self.code.builtin(MachineValue::GroupCount(axis))).collect(),
            BuiltIn::LocalInvocationIndex => vec![self.local_index()],
            BuiltIn::SubgroupSize => vec![self.code.constant(width.into())],
            BuiltIn::NumSubgroups => vec![self.code.constant(self.shader.invocations().div_ceil(width.into()))],
            BuiltIn::SubgroupId => vec![self.code.apply_const(operators::DIVIDE, lane, width)],
            BuiltIn::SubgroupInvocationId => vec![self.subgroup_lane()],
            other => return Err(self.unsupported(format!("the built-in value {other:?}"))),
        })
    }

    /// The invocation's position in its subgroup.
    pub(super) fn subgroup_lane(&mut self) -> Reg {
        let lane = self.code.builtin(MachineValue::Lane);
        self.code.apply_const(operators::REMAINDER, lane, SUBGROUP_LANES as u32)
    }

    fn local_index(&mut self) -> Reg {
        let lane = self.code.builtin(MachineValue::Lane);
        match self.merges_groups {
            true => self.code.apply_const(operators::REMAINDER, lane, self.shader.invocations() as u32),
            false => lane,
        }
    }

    fn local_id(&mut self, axis: usize) -> Reg {
        let (size, index) = (self.shader.entry().workgroup_size, self.local_index());
        // If the workgroup lies wholly along this axis, the id is the index. A workgroup of one invocation would pass
        // that test on every axis, and is left to the general formula, which folds to the constant 0.
        if u64::from(size[axis]) == self.shader.invocations() && size[axis] > 1 {
            return index;
        }
        let outer = self.code.apply_const(operators::DIVIDE, index, size[..axis].iter().product());
        self.code.apply_const(operators::REMAINDER, outer, size[axis])
    }

    /// The offset of the lane's workgroup from the batch's first, along `axis`. Workgroups are merged only along x.
    fn groups_ahead(&mut self, axis: usize) -> Reg {
        let lane = self.code.builtin(MachineValue::Lane);
        match self.merges_groups && axis == 0 {
            true => self.code.apply_const(operators::DIVIDE, lane, self.shader.invocations() as u32),
            false => self.code.constant(0),
        }
    }

    fn group_id(&mut self, axis: usize) -> Reg {
        let (first, ahead) = (self.code.builtin(MachineValue::FirstGroup(axis)), self.groups_ahead(axis));
        self.code.apply(operators::ADD, &[first, ahead])
    }

    fn global_id(&mut self, axis: usize) -> Reg {
        let size = self.shader.entry().workgroup_size[axis];
        // For one-dimensional workgroups the offset in the batch is the lane number itself. That keeps the id affine
        // (`base + lane * stride`), so arithmetic on it is done once for the whole batch.
        let in_batch = if axis == 0 && u64::from(size) == self.shader.invocations() {
            self.code.builtin(MachineValue::Lane)
        } else {
            let (ahead, local) = (self.groups_ahead(axis), self.local_id(axis));
            let start = self.code.apply_const(operators::MULTIPLY, ahead, size);
            self.code.apply(operators::ADD, &[start, local])
        };
        let first = self.code.builtin(MachineValue::FirstGroup(axis));
        let start = self.code.apply_const(operators::MULTIPLY, first, size);
        self.code.apply(operators::ADD, &[start, in_batch])
    }
}

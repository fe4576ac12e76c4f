//! Gives C types the sizes and offsets of WGSL's, with explicit padding that an assignment never writes.

use naga::proc::IndexableLength;
use naga::{AddressSpace, ArraySize, Handle, Type, TypeInner};

use super::unit::Unit;
use crate::Result;

impl Unit<'_> {
    /// The layout unit, in which gaps, offsets and strides are counted: its C type and its size in bytes.
    pub fn layout_unit(&self) -> (&'static str, u32) {
        if self.stores_halves { ("unsigned short", 2) } else { ("unsigned", 4) }
    }

    /// Defines `padding<N>`, which takes N layout units.
    pub fn define_padding(&mut self) {
        self.define(&format!(
            "// Assigning a value leaves its padding as it was.\n\
             template <int N> struct padding {{ {} words[N]; __device__ void operator=(const padding&) {{}} }};",
            self.layout_unit().0
        ));
    }

    /// Defines `padded<T>`, an array element that holds a vec3 and the room of a fourth component.
    pub fn define_padded(&mut self) {
        self.define_padding();
        let three = 3 * self.layout_unit().1;
        self.define(&format!(
            "template <class T> struct padded {{ T value; padding<(sizeof(T) + {}) / {three}> unused; }};",
            three - 1
        ));
    }

    /// The length of an array that is not runtime-sized.
    pub fn length(&self, size: ArraySize) -> Result<u32> {
        match size.resolve(self.module.to_ctx()) {
            Ok(IndexableLength::Known(count)) => Ok(count),
            _ => Err(self.refuse("an array sized by an `override` that has no value")),
        }
    }

    /// The layout units of padding after each member of a struct. Layout is visible only in buffers, so a struct that
    /// is in no buffer gets no padding.
    pub fn gaps(&self, ty: Handle<Type>) -> Vec<u32> {
        let module = self.module;
        let TypeInner::Struct { ref members, span } = module.types[ty].inner else {
            return Vec::new();
        };
        let in_buffer = module.global_variables.iter().any(|(_, global)| {
            matches!(global.space, AddressSpace::Uniform | AddressSpace::Storage { .. }) && self.contains(global.ty, ty)
        });
        let gap = |index: usize| {
            let member = &members[index];
            let end = member.offset + module.types[member.ty].inner.size(module.to_ctx());
            let next = members.get(index + 1).map_or(span, |next| next.offset);
            if in_buffer { next.saturating_sub(end) / self.layout_unit().1 } else { 0 }
        };
        (0..members.len()).map(gap).collect()
    }

    fn contains(&self, outer: Handle<Type>, ty: Handle<Type>) -> bool {
        outer == ty
            || match self.module.types[outer].inner {
                TypeInner::Array { base, .. } => self.contains(base, ty),
                TypeInner::Struct { ref members, .. } => members.iter().any(|member| self.contains(member.ty, ty)),
                _ => false,
            }
    }
}

//! Describes the cooperative matrices of a device, for the lowering of shaders that use its matrix units.

use std::fmt;

/// The square cooperative matrices that a device multiplies with F32 sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CooperativeMatrices {
    /// The number of rows and of columns: 8 or 16.
    pub side: u32,
    /// Whether the factors may be `f16`.
    pub f16: bool,
    /// Whether the factors may be `f32`, and keep all their bits.
    pub f32: bool,
    /// The widest subgroup that a shader may get, at most 64. A workgroup of `n * subgroup` invocations has at least
    /// `n` subgroups, and has more if the driver makes them narrower.
    pub subgroup: u32,
    /// Whether a matrix may be loaded from, and stored to, an array of `vec4`. The stride then counts vectors.
    pub vec4_arrays: bool,
}

impl CooperativeMatrices {
    /// Matrices as NVIDIA's GPUs have them, with any side. The CPU's interpreter runs these, in subgroups as wide.
    pub const fn of_halves(side: u32) -> Self {
        Self { side, f16: true, f32: false, subgroup: 32, vec4_arrays: true }
    }
}

impl fmt::Display for CooperativeMatrices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { side, subgroup, .. } = self;
        let factors = [(self.f16, "f16"), (self.f32, "f32")].into_iter().filter_map(|(has, name)| has.then_some(name));
        let factors = Vec::from_iter(factors).join(" or ");
        let arrays = if self.vec4_arrays { "scalars or vectors" } else { "scalars" };
        write!(f, "{side}×{side} of {factors} with f32 sums, from arrays of {arrays}, in subgroups of up to {subgroup}")
    }
}

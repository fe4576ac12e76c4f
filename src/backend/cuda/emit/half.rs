//! Defines WGSL's `f16` without CUDA's headers. It is a struct of 16 bits, which converts to `float` for arithmetic and
//! is rounded when it converts back.

use super::unit::Unit;

/// `to_half` and `from_half`, which the tuned kernels use too.
pub(super) const CONVERSIONS: &str = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/half.cuh"));

/// A `__shared__` variable needs the trivial constructor, and a constant in device memory needs the `constexpr` one.
const TYPE: &str = "struct Bits {};
struct f16 {
    unsigned short bits;
    f16() = default;
    __device__ constexpr f16(Bits, unsigned a) : bits((unsigned short)a) {}
    __device__ f16(float a) : bits((unsigned short)to_half(a)) {}
    __device__ operator float() const { return from_half(bits); }
};";

/// The `f16` that has the low 16 bits of `word`.
pub(super) fn from_bits(word: &str) -> String {
    format!("f16(Bits{{}}, {word})")
}

/// Whether the module has a type with `f16` in it. If so, offsets and padding count 16-bit units.
pub(super) fn is_stored_in(module: &naga::Module) -> bool {
    module.types.iter().any(|(_, ty)| ty.inner.scalar() == Some(naga::Scalar::F16))
}

impl Unit<'_> {
    /// Defines `to_half` and `from_half`, between a `float` and the bits of an `f16`.
    pub fn define_half_conversions(&mut self) {
        self.define(CONVERSIONS);
    }

    pub fn define_half(&mut self) {
        self.define(CONVERSIONS);
        self.define(TYPE);
    }
}

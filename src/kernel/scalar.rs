//! The scalar types that a shader may have, for the backends that read naga's IR themselves.

use naga::Scalar;

/// The type of one scalar in a shader. Tensors have more types, which shaders build from these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScalarType {
    Bool,
    U32,
    I32,
    /// Computed in `F32`, and rounded after each op.
    F16,
    F32,
    F64,
}

impl ScalarType {
    /// `None` for naga's other types, such as 64-bit integers.
    pub fn of(scalar: Scalar) -> Option<Self> {
        Some(match scalar {
            Scalar::BOOL => Self::Bool,
            Scalar::U32 => Self::U32,
            Scalar::I32 => Self::I32,
            Scalar::F16 => Self::F16,
            Scalar::F32 => Self::F32,
            Scalar::F64 => Self::F64,
            _ => return None,
        })
    }
}

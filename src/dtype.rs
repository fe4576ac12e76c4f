//! Element types, and the Rust types that stand for them.

use half::{bf16, f16};

/// The type of a tensor's elements.
///
/// There is no type promotion: an op does not convert operands of different dtypes to a common one. Use
/// [`Tensor::cast`](crate::Tensor::cast) for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float.
    F32,
    /// IEEE 16-bit float. Ops compute in `f32` internally, and round the result back to F16.
    F16,
    /// 16-bit float with `f32`'s range. Ops compute in `f32` internally, and round the result back to BF16.
    BF16,
    /// 64-bit float. On a GPU without `f64`, an op that needs F64 arithmetic runs on the CPU, and its result is copied
    /// back. The tensors stay on the GPU.
    F64,
    /// 32-bit signed integer.
    I32,
    /// 32-bit unsigned integer. Ops that return positions, such as `argmax` and `sort`, return them as U32.
    U32,
    /// 64-bit signed integer. Shaders compute it as two 32-bit words, so unlike F64 it needs no support from the GPU.
    I64,
    /// 8-bit unsigned integer.
    U8,
    /// 8-bit signed integer.
    I8,
    /// True or false, in one byte.
    Bool,
}

impl DType {
    /// The bytes that one element takes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    /// Whether this is one of the four floating-point types.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16 | Self::F64)
    }

    /// The dtype that shaders compute and accumulate this one in.
    pub(crate) const fn widened(self) -> Self {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            Self::I8 => Self::I32,
            Self::U8 => Self::U32,
            other => other,
        }
    }

    /// The least and greatest value of an integer dtype or Bool.
    pub(crate) const fn integer_range(self) -> Option<(i64, i64)> {
        match self {
            Self::I32 => Some((i32::MIN as i64, i32::MAX as i64)),
            Self::U32 => Some((0, u32::MAX as i64)),
            Self::I64 => Some((i64::MIN, i64::MAX)),
            Self::U8 => Some((0, u8::MAX as i64)),
            Self::I8 => Some((i8::MIN as i64, i8::MAX as i64)),
            Self::Bool => Some((0, 1)),
            Self::F32 | Self::F16 | Self::BF16 | Self::F64 => None,
        }
    }
}

impl std::fmt::Display for DType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// A Rust type that a tensor can hold: `f32`, [`f16`](struct@f16), [`bf16`], `f64`, `i32`, `u32`, `i64`, `u8`, `i8` or `bool`.
///
/// It is sealed: no other type can implement it.
#[expect(private_bounds)]
pub trait Element: Stored + Copy + std::fmt::Debug + PartialEq + Send + Sync + 'static {
    /// The dtype of a tensor of these.
    const DTYPE: DType;
}

/// How an element is stored in a buffer. This trait is private, which seals [`Element`] and hides these items from
/// users.
pub(crate) trait Stored: bytemuck::NoUninit {
    /// A type of the same size for which every bit pattern is valid.
    type Raw: bytemuck::Pod + Send;
    fn from_raw(raw: Vec<Self::Raw>) -> Vec<Self>;
}

macro_rules! numeric_elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
        impl Stored for $rust {
            type Raw = Self;
            fn from_raw(raw: Vec<Self>) -> Vec<Self> {
                raw
            }
        }
    )*};
}
numeric_elements!(f32 => F32, f16 => F16, bf16 => BF16, f64 => F64, i32 => I32, u32 => U32, i64 => I64, u8 => U8, i8 => I8);

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl Stored for bool {
    type Raw = u8;
    fn from_raw(raw: Vec<u8>) -> Vec<Self> {
        raw.into_iter().map(|byte| byte != 0).collect()
    }
}

//! The scalar operands of ops. A scalar keeps its exact value until an op converts it to a tensor's dtype.

use half::{bf16, f16};

use crate::error::error;
use crate::{DType, Result};

/// Any Rust number or `bool`. An op converts it to the dtype of the tensor that it is used with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scalar(pub(crate) Number);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Number {
    Integer(i128),
    Float(f64),
}

impl Scalar {
    pub(crate) fn is_integer(self) -> bool {
        matches!(self.0, Number::Integer(_))
    }

    pub(crate) fn to_f64(self) -> f64 {
        match self.0 {
            Number::Integer(value) => value as f64,
            Number::Float(value) => value,
        }
    }

    /// The value, if the integer dtype or Bool holds it exactly.
    pub(crate) fn to_integer(self, op: &str, dtype: DType) -> Result<i64> {
        let whole = match self.0 {
            Number::Integer(value) => Some(value),
            Number::Float(value) => (value.fract() == 0.0).then_some(value as i128),
        };
        whole
            .and_then(|value| i64::try_from(value).ok())
            .zip(dtype.integer_range())
            .and_then(|(value, (least, greatest))| (least..=greatest).contains(&value).then_some(value))
            .ok_or_else(|| {
                error!(
                    DType,
                    "{op}: {dtype} cannot hold {self} exactly; cast the tensor first, as in `x.cast(DType::F32)`"
                )
            })
    }

    /// The value rounded to `dtype`, as the bits of `dtype.widened()`.
    pub(crate) fn to_bits(self, op: &str, dtype: DType) -> Result<u64> {
        Ok(match (dtype, self.0) {
            (DType::F64, _) => self.to_f64().to_bits(),
            (DType::F32, Number::Integer(value)) => (value as f32).to_bits().into(),
            (DType::F32, Number::Float(value)) => (value as f32).to_bits().into(),
            (DType::F16, _) => f16::from_f32(self.round_to_odd()).to_f32().to_bits().into(),
            (DType::BF16, _) => bf16::from_f32(self.round_to_odd()).to_f32().to_bits().into(),
            _ => self.to_integer(op, dtype)? as u64,
        })
    }

    /// The value rounded to `dtype`. The low bytes of the result are the element as a buffer stores it.
    pub(crate) fn to_stored(self, op: &str, dtype: DType) -> Result<u64> {
        match dtype {
            DType::F16 => Ok(f16::from_f32(self.round_to_odd()).to_bits().into()),
            DType::BF16 => Ok(bf16::from_f32(self.round_to_odd()).to_bits().into()),
            _ => self.to_bits(op, dtype),
        }
    }

    /// The element of `dtype` that these little-endian bytes hold.
    pub(crate) fn from_stored(bytes: &[u8], dtype: DType) -> Self {
        let bits = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        match dtype {
            DType::F16 => f16::from_bits(bits as u16).into(),
            DType::BF16 => bf16::from_bits(bits as u16).into(),
            DType::F32 => f32::from_bits(bits as u32).into(),
            DType::F64 => f64::from_bits(bits).into(),
            DType::I8 => (bits as i8).into(),
            DType::I32 => (bits as i32).into(),
            DType::I64 => (bits as i64).into(),
            DType::U8 | DType::U32 | DType::Bool => bits.into(),
        }
    }

    /// Rounds to `f32` toward zero, and sets the last bit if that was inexact. Rounding this again to a half type gives
    /// the same result as rounding the exact value once, which rounding to nearest twice would not.
    fn round_to_odd(self) -> f32 {
        let nearest = self.to_f64() as f32;
        let overshoot = match self.0 {
            Number::Integer(value) => (nearest.abs() as u128).partial_cmp(&value.unsigned_abs()),
            Number::Float(value) => f64::from(nearest.abs()).partial_cmp(&value.abs()),
        };
        match overshoot {
            Some(std::cmp::Ordering::Greater) => f32::from_bits((nearest.to_bits() - 1) | 1),
            Some(std::cmp::Ordering::Less) => f32::from_bits(nearest.to_bits() | 1),
            _ => nearest,
        }
    }
}

impl std::fmt::Display for Scalar {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            Number::Integer(value) => write!(f, "{value}"),
            Number::Float(value) => write!(f, "{value:?}"),
        }
    }
}

macro_rules! scalars_from {
    ($variant:ident, |$value:ident| $convert:expr, $($rust:ty),*) => {$(
        impl From<$rust> for Scalar {
            fn from($value: $rust) -> Self {
                Self(Number::$variant($convert))
            }
        }
    )*};
}
scalars_from!(Integer, |value| value.into(), bool, i8, i16, i32, i64, u8, u16, u32, u64);
scalars_from!(Integer, |value| value as i128, isize, usize);
scalars_from!(Integer, |value| value, i128);
scalars_from!(Float, |value| value.into(), f16, bf16, f32);
scalars_from!(Float, |value| value, f64);

impl From<u128> for Scalar {
    fn from(value: u128) -> Self {
        // Only a float dtype can hold a value beyond `i128`, and it would round the value anyway.
        Self(i128::try_from(value).map_or(Number::Float(value as f64), Number::Integer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded(value: impl Into<Scalar>, dtype: DType) -> f32 {
        f32::from_bits(value.into().to_bits("test", dtype).unwrap() as u32)
    }

    #[test]
    fn half_types_round_once() {
        assert_eq!(rounded(2_049.000_000_001, DType::F16), 2050.0);
        assert_eq!(rounded(2049, DType::F16), 2048.0);
        assert_eq!(rounded((1_i64 << 60) + (1 << 52) + 1, DType::BF16), ((1_i64 << 60) + (1 << 53)) as f32);
        assert_eq!(rounded(1e300, DType::BF16), f32::INFINITY);
        assert_eq!(rounded(-1e-300, DType::F16).to_bits(), (-0.0_f32).to_bits());
    }

    #[test]
    fn integers_refuse_what_they_cannot_hold() {
        for number in [Scalar::from(0.5), 256.into(), (-1).into(), f64::NAN.into(), f64::INFINITY.into()] {
            assert!(number.to_bits("test", DType::U8).is_err(), "{number}");
        }
        assert!(Scalar::from(2_f64.powi(63)).to_bits("test", DType::I64).is_err());
        assert_eq!(Scalar::from(255.0).to_bits("test", DType::U8).unwrap(), 255);
    }
}

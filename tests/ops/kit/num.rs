//! A host-side element of any dtype, and each dtype's rules for rounding, saturating and wrapping.

use std::cmp::Ordering;
use std::fmt;

use wgtensor::DType::{self, *};
use wgtensor::Scalar;

/// An element on the host. A Bool is the integer 0 or 1.
#[derive(Clone, Copy, PartialEq)]
pub enum Num {
    Float(f64),
    Int(i64),
}

impl Num {
    pub fn float(self) -> f64 {
        match self {
            Num::Float(x) => x,
            Num::Int(i) => i as f64,
        }
    }

    pub fn int(self) -> i64 {
        match self {
            Num::Float(x) => x as i64,
            Num::Int(i) => i,
        }
    }

    pub fn is_true(self) -> bool {
        self.float() != 0.0
    }

    pub fn is_nan(self) -> bool {
        self.float().is_nan()
    }

    pub fn times(self, other: Num) -> Num {
        match (self, other) {
            (Num::Int(a), Num::Int(b)) => Num::Int(a.wrapping_mul(b)),
            _ => Num::Float(self.float() * other.float()),
        }
    }

    /// IEEE 754's partial order, which gives `None` if either number is NaN.
    pub fn compare(self, other: Num) -> Option<Ordering> {
        match (self, other) {
            (Num::Int(a), Num::Int(b)) => Some(a.cmp(&b)),
            _ => self.float().partial_cmp(&other.float()),
        }
    }

    /// The order of `sort`, with NaN as the largest.
    pub fn sort_order(self, other: Num) -> Ordering {
        self.compare(other).unwrap_or_else(|| self.is_nan().cmp(&other.is_nan()))
    }

    pub fn minimum(self, other: Num) -> Num {
        if other.is_nan() || other.compare(self) == Some(Ordering::Less) { other } else { self }
    }

    pub fn maximum(self, other: Num) -> Num {
        if other.is_nan() || other.compare(self) == Some(Ordering::Greater) { other } else { self }
    }

    /// Equality of bits, except that all NaNs are alike.
    pub fn is_identical(self, other: Num) -> bool {
        match (self, other) {
            (Num::Float(a), Num::Float(b)) => a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan()),
            _ => self == other,
        }
    }
}

impl fmt::Debug for Num {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Num::Float(x) => x.fmt(f),
            Num::Int(i) => i.fmt(f),
        }
    }
}

impl From<bool> for Num {
    fn from(truth: bool) -> Num {
        Num::Int(truth.into())
    }
}

impl From<Num> for Scalar {
    fn from(number: Num) -> Scalar {
        match number {
            Num::Float(x) => x.into(),
            Num::Int(i) => i.into(),
        }
    }
}

/// The properties of a dtype, written independently of the library so that the tests can check the library's.
pub trait DTypeRules: Copy {
    /// A float dtype's number of fraction bits and smallest normal exponent, or `None` for other dtypes.
    fn format(self) -> Option<(i32, i32)>;
    /// An integer's lowest and highest value.
    fn range(self) -> (i64, i64);
    /// Converts `number` to this dtype by the rules of `Tensor::cast`.
    fn fit(self, number: Num) -> Num;

    fn holds_floats(self) -> bool {
        self.format().is_some()
    }

    /// The gap between a float's neighbouring values around `x`.
    fn ulp(self, x: f64) -> f64 {
        let (bits, lowest) = self.format().expect("a float dtype");
        let exponent = (x.to_bits() >> 52 & 0x7ff) as i32 - 1023;
        libm::ldexp(1.0, exponent.max(lowest) - bits)
    }
}

impl DTypeRules for DType {
    fn format(self) -> Option<(i32, i32)> {
        match self {
            F16 => Some((10, -14)),
            BF16 => Some((7, -126)),
            F32 => Some((23, -126)),
            F64 => Some((52, -1022)),
            _ => None,
        }
    }

    fn range(self) -> (i64, i64) {
        match self {
            I32 => (i32::MIN.into(), i32::MAX.into()),
            U32 => (0, u32::MAX.into()),
            I64 => (i64::MIN, i64::MAX),
            U8 => (0, 255),
            I8 => (-128, 127),
            Bool => (0, 1),
            _ => panic!("{self:?} is no integer"),
        }
    }

    fn fit(self, number: Num) -> Num {
        match (self, number) {
            (Bool, _) => number.is_true().into(),
            (F64, _) => Num::Float(number.float()),
            (F32 | F16 | BF16, Num::Float(x)) => Num::Float(round(x, self)),
            (F32 | F16 | BF16, Num::Int(i)) => Num::Float(round(to_odd_float(i), self)),
            (_, Num::Float(x)) => Num::Int((x as i64).clamp(self.range().0, self.range().1)),
            (I32, Num::Int(i)) => Num::Int((i as i32).into()),
            (U32, Num::Int(i)) => Num::Int((i as u32).into()),
            (U8, Num::Int(i)) => Num::Int((i as u8).into()),
            (I8, Num::Int(i)) => Num::Int((i as i8).into()),
            (_, Num::Int(_)) => number,
        }
    }
}

/// Rounds to the nearest value of `dtype`, ties to even, in one step.
fn round(x: f64, dtype: DType) -> f64 {
    if dtype == F32 || !x.is_finite() {
        return (x as f32).into();
    }
    let ulp = dtype.ulp(x);
    let rounded = (x / ulp).round_ties_even() * ulp;
    let largest = if dtype == F16 { 65504.0 } else { f32::MAX.into() };
    if rounded.abs() > largest { f64::INFINITY.copysign(x) } else { rounded }
}

/// Converts to f64 with round-to-odd: the dropped bits are folded into a sticky bit, which prevents double rounding
/// when the result is rounded again to a narrower float.
fn to_odd_float(i: i64) -> f64 {
    let magnitude = i.unsigned_abs();
    if magnitude < 1 << 53 {
        return i as f64;
    }
    let kept = magnitude >> 11 | u64::from(magnitude & 0x7ff != 0);
    (kept as f64 * 2048.0).copysign(i as f64)
}

//! Compares a result with a reference's values, and an error with what its message should say.

use test_support::{Outcome, fail};
use wgtensor::check::contract::{allowed_error, smallest_normal};
use wgtensor::{DType, ErrorKind, Result, Tensor};

use super::{Array, DTypeRules, Num, for_each_index};

/// One expected element, before it is rounded to the result's dtype.
#[derive(Clone, Copy, Debug)]
pub struct Want {
    pub value: Num,
    /// The magnitude that the tolerance is relative to, if it is larger than the value's own. For a sum it is the sum
    /// of the terms' magnitudes, so that cancellation does not demand impossible precision.
    ///
    /// When it is set, 0 and -0 also count as equal.
    pub scale: Option<f64>,
    /// See `Contract::rounds_terms`.
    pub rounds_terms: bool,
}

/// The result of a reference implementation.
pub type Expected = Array<Want>;

impl Want {
    pub fn scaled(value: f64, scale: f64) -> Want {
        Want { scale: Some(scale), ..Num::Float(value).into() }
    }

    /// Accepts either sign of zero, for ops such as `maximum(0, -0)` that may return either operand.
    pub fn either_zero(value: Num) -> Want {
        Want { scale: Some(0.0), ..value.into() }
    }
}

impl From<Num> for Want {
    fn from(value: Num) -> Want {
        Want { value, scale: None, rounds_terms: false }
    }
}

impl From<Array> for Expected {
    fn from(array: Array) -> Expected {
        array.map(array.dtype, Want::from)
    }
}

/// An accurate sum for the references. Integers wrap. Floats are added in f64 with compensation (Knuth's two-sum).
#[derive(Clone, Copy, Default)]
pub struct Sum {
    integer: i64,
    rounded: f64,
    /// The total of the rounding errors in `rounded`.
    lost: f64,
    /// The sum of the terms' absolute values.
    pub magnitude: f64,
}

impl Sum {
    pub fn of(terms: impl IntoIterator<Item = f64>) -> Sum {
        let mut sum = Sum::default();
        terms.into_iter().for_each(|term| sum.add(Num::Float(term)));
        sum
    }

    pub fn add(&mut self, term: Num) {
        match term {
            Num::Int(i) => self.integer = self.integer.wrapping_add(i),
            Num::Float(x) => {
                let next = self.rounded + x;
                let taken = next - self.rounded;
                self.lost += (self.rounded - (next - taken)) + (x - taken);
                self.rounded = next;
                self.magnitude += x.abs();
            }
        }
    }

    pub fn add_product(&mut self, a: Num, b: Num) {
        self.add(a.times(b));
    }

    pub fn total(&self) -> f64 {
        if self.rounded.is_finite() { self.rounded + self.lost } else { self.rounded }
    }

    /// The sum as an expected element, with its tolerance relative to `magnitude`.
    pub fn want(&self, dtype: DType) -> Want {
        if dtype.holds_floats() { Want::scaled(self.total(), self.magnitude) } else { Num::Int(self.integer).into() }
    }
}

/// The index of the first wrong element, and a message that describes it and counts the others.
pub struct Mismatch {
    pub index: Vec<usize>,
    pub message: String,
}

/// Compares `actual` with `expected` by the rules in `docs/ops.md`. `tolerance` is in units of f32's epsilon times the
/// scale, and 0 asks for the correctly rounded result.
pub fn compare(actual: &Array, expected: &Expected, tolerance: f64) -> Option<Mismatch> {
    if (actual.dtype, &actual.shape) != (expected.dtype, &expected.shape) {
        let message =
            format!("got {:?} {:?}, not {:?} {:?}", actual.dtype, actual.shape, expected.dtype, expected.shape);
        return Some(Mismatch { index: vec![], message });
    }
    let (dtype, len) = (expected.dtype, expected.values.len());
    let mut wrong = (0..len).filter(|&i| !agrees(actual.values[i], expected.values[i], dtype, tolerance));
    let first = wrong.next()?;
    let mut index = vec![];
    for_each_index(&actual.shape, &mut |i| {
        if actual.position(i) == first {
            index = i.to_vec();
        }
    });
    let (got, want) = (actual.values[first], expected.values[first]);
    let message = format!(
        "{} of {len} wrong; at {index:?} got {got:?}, not {:?} (off by {:.1e} of the scale)",
        wrong.count() + 1,
        dtype.fit(want.value),
        (got.float() - want.value.float()).abs() / scale_of(want),
    );
    Some(Mismatch { index, message })
}

fn scale_of(want: Want) -> f64 {
    want.value.float().abs().max(want.scale.unwrap_or(0.0))
}

fn agrees(actual: Num, want: Want, dtype: DType, tolerance: f64) -> bool {
    let rounded = dtype.fit(want.value);
    if actual.is_identical(rounded) {
        return true;
    }
    let (actual, exact) = (actual.float(), want.value.float());
    if !dtype.holds_floats() || !exact.is_finite() {
        return false;
    }
    if tolerance == 0.0 {
        // Even an exact op may flush a subnormal result to zero.
        let is_flushed = exact != 0.0 && exact.abs() < smallest_normal(dtype);
        let is_other_zero = exact == 0.0 && want.scale.is_some();
        return actual == 0.0 && (is_flushed || is_other_zero);
    }
    let bound = allowed_error(dtype, tolerance, want.rounds_terms, exact, scale_of(want));
    // An infinity is right if a value within the tolerance would overflow to it.
    if actual.is_infinite() {
        return dtype.fit(Num::Float(exact + bound.copysign(actual))).float() == actual;
    }
    (actual - exact).abs() <= bound
}

/// Downloads `tensor` and checks it with [`compare`]. A failure's message starts with `what`.
pub fn assert_within(what: &str, tensor: &Tensor, expected: &Expected, tolerance: f64) -> Outcome {
    match compare(&Array::download(tensor)?, expected, tolerance) {
        Some(wrong) => fail(format!("{what}: {}", wrong.message)),
        None => Ok(()),
    }
}

/// Asserts that each element is within `absolute` of its entry in `expected`. A NaN matches a NaN.
#[track_caller]
pub fn assert_values(tensor: &Tensor, expected: &[f64], absolute: f64) -> Outcome {
    let actual: Vec<f64> = Array::download(tensor)?.values.iter().map(|n| n.float()).collect();
    let close = |(a, e): (&f64, &f64)| a == e || (a - e).abs() <= absolute || (a.is_nan() && e.is_nan());
    if actual.len() == expected.len() && actual.iter().zip(expected).all(close) {
        return Ok(());
    }
    fail(format!("{}: got {actual:?}, not {expected:?}", std::panic::Location::caller()))
}

/// Asserts that `result` is an error of this `kind`, whose message starts with `op` and contains each of `named`.
#[track_caller]
pub fn refuses<T>(result: Result<T>, kind: ErrorKind, op: &str, named: &[&str]) {
    let Err(error) = result else {
        panic!("{op} gave no {kind:?} error");
    };
    let message = error.to_string();
    assert_eq!(error.kind(), kind, "{message}");
    assert!(message.starts_with(op), "{message:?} does not open with {op}");
    for value in named {
        assert!(message.contains(value), "{message:?} does not name {value}");
    }
}

//! Computes a case's expected result once, and compares each device's result with it, element by element.

use super::case::{Arguments, Case, Reference};
use super::contract::{Contract, allowed_error, smallest_normal};
use crate::layout::index_of;
use crate::scalar::Number;
use crate::{DType, Device, Result, Scalar, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Passed,
    /// The result is right, but the CPU computed some of it.
    FellBack,
    /// The device has no F64, and may not fall back.
    Unsupported,
    Mismatch,
    /// The op gave no result.
    Error,
}

/// How one case went on one device.
#[derive(Clone, Debug)]
pub struct Finding {
    pub status: Status,
    /// The deviation of the element whose error is largest relative to what it is allowed.
    pub worst: Option<Deviation>,
    pub problem: Option<String>,
}

/// One element's absolute error, and the most that it may be.
#[derive(Clone, Copy, Debug, Default)]
pub struct Deviation {
    pub error: f64,
    pub allowed: f64,
}

impl Deviation {
    /// The error as a fraction of the allowed error. Above 1, the element is wrong.
    pub fn share(self) -> f64 {
        if self.error == 0.0 { 0.0 } else { self.error / self.allowed }
    }
}

impl Finding {
    pub fn of_error(problem: impl ToString) -> Self {
        Self { status: Status::Error, worst: None, problem: Some(problem.to_string()) }
    }
}

/// An element of the true result.
struct ExpectedElement {
    exact: Scalar,
    /// `exact` rounded to the result's dtype, in which it may overflow to infinity.
    rounded: Scalar,
    allowed: f64,
}

/// A case's inputs and its true result, worked out once for all devices.
pub struct Expected<'a> {
    case: &'a Case,
    inputs: Vec<Tensor>,
    dtype: DType,
    shape: Vec<usize>,
    elements: Vec<ExpectedElement>,
}

impl<'a> Expected<'a> {
    /// Where the op is not exact, `reference` computes in F64, so that its own error takes none of the tolerance.
    pub fn of(case: &'a Case, reference: &Device) -> Result<Self> {
        let inputs = case.inputs.iter().zip(0..).map(|(input, seed)| input.values(seed, reference));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let scale = match &case.reference {
            Reference::Computed(scale) => scale,
            &Reference::Stated { dtype, ref values, within } => {
                let number = |value| if dtype.is_float() { Scalar::from(value) } else { Scalar::from(value as i64) };
                let wanted = |&value| ExpectedElement { exact: number(value), rounded: number(value), allowed: within };
                let elements = values.iter().map(wanted).collect();
                return Ok(Self { case, inputs, dtype, shape: vec![values.len()], elements });
            }
        };
        let tolerance = case.tolerance();
        let rounds_terms = tolerance > 0.0 && Contract::of(case.op).rounds_terms;
        let narrow = inputs.first().map(Tensor::dtype).filter(|dtype| tolerance > 0.0 && dtype.is_float());
        let widen = |x: &Tensor| x.cast(if narrow.is_some() && x.dtype().is_float() { DType::F64 } else { x.dtype() });
        let tensors = inputs.iter().map(widen).collect::<Result<_>>()?;
        let arguments = Arguments { tensors, device: reference.clone() };
        let result = (case.call)(&arguments)?;
        let (dtype, shape) = (narrow.unwrap_or(result.dtype()), result.shape().to_vec());
        let scales = match scale.as_ref().filter(|_| dtype.is_float()) {
            Some(scale) => scale(&case.call, &arguments, &result)?.cast(DType::F64)?.broadcast_to(&shape)?.to_vec()?,
            None => vec![0.0; result.len()],
        };
        let wanted = |((exact, rounded), scale): ((Scalar, _), _)| {
            let allowed = match exact.0 {
                Number::Float(exact) if !exact.is_finite() => 0.0,
                Number::Float(exact) if tolerance > 0.0 => allowed_error(dtype, tolerance, rounds_terms, exact, scale),
                Number::Float(exact) if exact.abs() < smallest_normal(dtype) => exact.abs(),
                _ => 0.0,
            };
            ExpectedElement { exact, rounded, allowed }
        };
        let elements = result.to_scalars()?.zip(result.cast(dtype)?.to_scalars()?).zip(scales).map(wanted).collect();
        Ok(Self { case, inputs, dtype, shape, elements })
    }

    /// Runs the case on `device`, which nothing else may use meanwhile, since its fallbacks are counted.
    pub fn judge(&self, device: &Device) -> Finding {
        let fallbacks = device.stats().fallbacks;
        let has_f64 = self.dtype == DType::F64 || self.inputs.iter().any(|input| input.dtype() == DType::F64);
        let mut finding = match self.run(device).and_then(|result| self.compare(&result)) {
            Err(fault) if has_f64 && fault.kind() == crate::ErrorKind::Unsupported => {
                Finding { status: Status::Unsupported, worst: None, problem: None }
            }
            outcome => outcome.unwrap_or_else(Finding::of_error),
        };
        if finding.status == Status::Passed && device.stats().fallbacks > fallbacks {
            finding.status = Status::FellBack;
        }
        finding
    }

    fn run(&self, device: &Device) -> Result<Tensor> {
        let placed = self.case.inputs.iter().zip(&self.inputs).map(|(input, values)| input.place(values, device));
        (self.case.call)(&Arguments { tensors: placed.collect::<Result<_>>()?, device: device.clone() })
    }

    fn compare(&self, result: &Tensor) -> Result<Finding> {
        let (dtype, shape) = (result.dtype(), result.shape());
        if (dtype, shape) != (self.dtype, &self.shape) {
            let problem = format!("the result is {dtype} {shape:?}, not {} {:?}", self.dtype, self.shape);
            return Ok(Finding { status: Status::Mismatch, worst: None, problem: Some(problem) });
        }
        // The elements are widened on the host, so the device under test runs no cast.
        let found: Vec<Scalar> = result.to_scalars()?.collect();
        let deviations = || found.iter().zip(&self.elements).map(|(&found, wanted)| wanted.deviation(found));
        let worst = deviations().enumerate().max_by(|(_, a), (_, b)| a.share().total_cmp(&b.share()));
        let problem = worst.filter(|(_, worst)| worst.share() > 1.0).map(|(position, _)| {
            format!(
                "{} of {} elements are wrong; the worst, {:?}, is {} and should be {}",
                deviations().filter(|deviation| deviation.share() > 1.0).count(),
                found.len(),
                index_of(position, shape),
                found[position],
                self.elements[position].rounded,
            )
        });
        let status = if problem.is_some() { Status::Mismatch } else { Status::Passed };
        Ok(Finding { status, worst: Some(worst.unwrap_or_default().1), problem })
    }
}

impl ExpectedElement {
    fn deviation(&self, found: Scalar) -> Deviation {
        let error = match (found.0, self.exact.0) {
            (Number::Integer(found), Number::Integer(exact)) => found.abs_diff(exact) as f64,
            (Number::Float(found), Number::Float(exact)) if found.is_finite() && exact.is_finite() => {
                (found - exact).abs()
            }
            (Number::Float(found), Number::Float(exact)) if found.is_nan() && exact.is_nan() => 0.0,
            _ if found == self.rounded => 0.0,
            _ => f64::INFINITY,
        };
        Deviation { error, allowed: self.allowed }
    }
}

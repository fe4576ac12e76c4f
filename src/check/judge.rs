//! Computes a case's expected result once, and compares each device's result with it, element by element.

use super::case::{Arguments, Case, Reference};
use super::contract::{allowed_error, smallest_normal};
use crate::half::{bf16, f16};
use crate::{DType, Device, Element, Result, Tensor};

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

/// An element of any dtype, with no rounding.
#[derive(Clone, Copy, PartialEq)]
enum Number {
    Float(f64),
    Integer(i64),
}

/// An element of the true result.
struct ExpectedElement {
    exact: Number,
    /// `exact` rounded to the result's dtype, in which it may overflow to infinity.
    rounded: Number,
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
                let number =
                    |value| if dtype.is_float() { Number::Float(value) } else { Number::Integer(value as i64) };
                let wanted = |&value| ExpectedElement { exact: number(value), rounded: number(value), allowed: within };
                let elements = values.iter().map(wanted).collect();
                return Ok(Self { case, inputs, dtype, shape: vec![values.len()], elements });
            }
        };
        let tolerance = case.tolerance();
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
        let wanted = |((exact, rounded), scale)| {
            let allowed = match exact {
                Number::Float(exact) if !exact.is_finite() => 0.0,
                Number::Float(exact) if tolerance > 0.0 => allowed_error(dtype, tolerance, exact, scale),
                Number::Float(exact) if exact.abs() < smallest_normal(dtype) => exact.abs(),
                _ => 0.0,
            };
            ExpectedElement { exact, rounded, allowed }
        };
        let elements = read(&result)?.into_iter().zip(read(&result.cast(dtype)?)?).zip(scales).map(wanted).collect();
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
        let found = read(result)?;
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
    fn deviation(&self, found: Number) -> Deviation {
        let error = match (found, self.exact) {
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

impl std::fmt::Display for Number {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Integer(value) => write!(f, "{value}"),
        }
    }
}

/// Reads a tensor and widens its elements on the host, so that the device under test runs no cast.
fn read(tensor: &Tensor) -> Result<Vec<Number>> {
    fn floats<T: Element + Into<f64>>(tensor: &Tensor) -> Result<Vec<Number>> {
        Ok(tensor.to_vec::<T>()?.into_iter().map(|value| Number::Float(value.into())).collect())
    }
    fn integers<T: Element + Into<i64>>(tensor: &Tensor) -> Result<Vec<Number>> {
        Ok(tensor.to_vec::<T>()?.into_iter().map(|value| Number::Integer(value.into())).collect())
    }
    match tensor.dtype() {
        DType::F32 => floats::<f32>(tensor),
        DType::F16 => floats::<f16>(tensor),
        DType::BF16 => floats::<bf16>(tensor),
        DType::F64 => floats::<f64>(tensor),
        DType::I32 => integers::<i32>(tensor),
        DType::U32 => integers::<u32>(tensor),
        DType::U8 => integers::<u8>(tensor),
        DType::I8 => integers::<i8>(tensor),
        DType::Bool => integers::<bool>(tensor),
        _ => integers::<i64>(tensor),
    }
}

fn index_of(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = shape.to_vec();
    for size in index.iter_mut().rev() {
        (*size, position) = (position % *size, position / *size);
    }
    index
}

//! The interface between a benchmark case and the code that times it, and how a result is verified.

use std::time::Duration;

use wgtensor::{DType, Device, ErrorKind, Result, Tensor, testing};

/// The allowed error of an F16 or BF16 result, as a fraction of its largest magnitude. One ulp of BF16 is up to 0.8%.
const HALF_TOLERANCE: f64 = 1e-2;

pub struct Case {
    pub name: String,
    /// The floating-point operations in one run, for a case that is bound by arithmetic.
    pub flops: Option<f64>,
    /// The dtype of the case's arithmetic, on which a device's speed depends.
    pub dtype: DType,
    /// Makes the inputs and the expected result. This is slow, so it is skipped if no device will run the case.
    pub prepare: Box<dyn FnOnce() -> Result<Box<dyn Workload>>>,
}

pub trait Workload {
    /// The fewest bytes that one run must read and write.
    fn bytes(&self) -> Option<f64>;

    /// Puts the inputs on `device`, and returns the function to time. A workload that supports it cancels a run that
    /// takes longer than `timeout`.
    fn load(&self, device: &Device, timeout: Duration) -> Result<Run<'_>>;

    /// Compares the tensors of an [`Output`] with the expected ones. The error describes the mismatch.
    fn verify(&self, results: &[Tensor]) -> Result<(), String>;
}

/// Launches one run's work. It may return before the device has finished.
pub type Run<'a> = Box<dyn Fn() -> Result<Output> + 'a>;

pub enum Output {
    Device(Vec<Tensor>),
    Host(Vec<f32>),
}

impl Output {
    pub fn tensors(&self) -> Result<Vec<Tensor>> {
        match self {
            Self::Device(tensors) => Ok(tensors.clone()),
            Self::Host(values) => Ok(vec![Tensor::from_slice(values, [values.len()], &Device::cpu())?]),
        }
    }
}

/// An expected result, with the absolute error that is allowed.
pub struct Reference {
    pub tensor: Tensor,
    allowed: f64,
}

impl Reference {
    /// `tolerance` is a fraction of the tensor's largest finite magnitude. Integers must match exactly.
    pub fn new(tensor: Tensor, tolerance: f64) -> Result<Self> {
        if !tensor.dtype().is_float() || tensor.is_empty() {
            return Ok(Self { tensor, allowed: 0.0 });
        }
        let magnitudes = tensor.abs()?;
        let largest = magnitudes.lt(f64::INFINITY)?.where_cond(&magnitudes, 0)?.max(..)?;
        Ok(Self { tensor, allowed: tolerance * largest.cast(DType::F64)?.to_scalar::<f64>()? })
    }

    /// As [`Self::new`], but F16 and BF16 results get at least [`HALF_TOLERANCE`].
    pub fn by_dtype(tensor: Tensor, tolerance: f64) -> Result<Self> {
        let is_half = matches!(tensor.dtype(), DType::F16 | DType::BF16);
        Self::new(tensor, if is_half { tolerance.max(HALF_TOLERANCE) } else { tolerance })
    }

    pub fn check(&self, result: &Tensor) -> Result<(), String> {
        testing::check_close(result, &self.tensor, 0.0, self.allowed).map_err(|error| match error.kind() {
            ErrorKind::Mismatch | ErrorKind::Shape | ErrorKind::DType => format!("a wrong result: {error}"),
            _ => error.to_string(),
        })
    }
}

//! What the race needs to know of a case, and how a result is verified.

use std::time::Duration;

use wgtensor::{DType, Device, ErrorKind, Result, Tensor, testing};

/// For F16 and BF16 results, as a share of the largest value. One ulp of BF16 is up to 0.8%.
const HALF_TOLERANCE: f64 = 1e-2;

pub struct Case {
    pub name: String,
    /// Floating-point operations in one run, where they are what limits it.
    pub flops: Option<f64>,
    /// That of its arithmetic, on which a device's speed depends.
    pub dtype: DType,
    /// Makes the inputs and the right result, which is not worth doing unless a device will run the case.
    pub prepare: Box<dyn FnOnce() -> Result<Box<dyn Workload>>>,
}

pub trait Workload {
    /// The least that one run must read and write.
    fn bytes(&self) -> Option<f64>;

    /// Puts the inputs on `device`. A run that can be cancelled is, once it has taken longer than `patience`.
    fn load(&self, device: &Device, patience: Duration) -> Result<Run<'_>>;

    /// The error says what is wrong with the tensors of an [`Output`].
    fn verify(&self, results: &[Tensor]) -> Result<(), String>;
}

/// Launches all of the work, and need not wait for it.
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

/// A right result, and how far from it another may be.
pub struct Reference {
    pub tensor: Tensor,
    allowed: f64,
}

impl Reference {
    /// `tolerance` is a share of the largest finite magnitude. Integers must be equal.
    pub fn new(tensor: Tensor, tolerance: f64) -> Result<Self> {
        if !tensor.dtype().is_float() || tensor.is_empty() {
            return Ok(Self { tensor, allowed: 0.0 });
        }
        let magnitudes = tensor.abs()?;
        let largest = magnitudes.lt(f64::INFINITY)?.where_cond(&magnitudes, 0)?.max(..)?;
        Ok(Self { tensor, allowed: tolerance * largest.cast(DType::F64)?.to_scalar::<f64>()? })
    }

    /// With `tolerance` for F32, and a wider one for the halves.
    pub fn by_dtype(tensor: Tensor, tolerance: f64) -> Result<Self> {
        let is_half = matches!(tensor.dtype(), DType::F16 | DType::BF16);
        Self::new(tensor, if is_half { HALF_TOLERANCE } else { tolerance })
    }

    pub fn hold(&self, result: &Tensor) -> Result<(), String> {
        testing::check_close(result, &self.tensor, 0.0, self.allowed).map_err(|fault| match fault.kind() {
            ErrorKind::Mismatch | ErrorKind::Shape | ErrorKind::DType => format!("a wrong result: {fault}"),
            _ => fault.to_string(),
        })
    }
}

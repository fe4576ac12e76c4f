//! A case of the suite: one call of an op, its inputs, and the reference that its result is compared with.

use std::ops::Deref;

use super::contract::Contract;
use super::input::Input;
use crate::{DType, Device, Result, Tensor};

/// The op name of a case that runs a chain of exact elementwise ops. The chain's result must be exact too.
pub const CHAIN: &str = "chain";

/// A case's inputs on one device.
pub struct Arguments {
    pub tensors: Vec<Tensor>,
    pub device: Device,
}

impl Deref for Arguments {
    type Target = [Tensor];
    fn deref(&self) -> &[Tensor] {
        &self.tensors
    }
}

/// Runs the op under test.
pub type OpFn = dyn Fn(&Arguments) -> Result<Tensor> + Send + Sync;
/// Computes the magnitude that a tolerance is relative to (the Scale column of `docs/ops.md`), from the op, its arguments
/// and the true result.
pub type ScaleFn = dyn Fn(&OpFn, &Arguments, &Tensor) -> Result<Tensor> + Send + Sync;

/// Where the expected result comes from.
pub enum Reference {
    /// The reference device computes it, and the op's tolerance applies.
    Computed(Option<Box<ScaleFn>>),
    /// It is a vector written out in the source, so it checks the CPU too. `within` is the largest absolute error.
    Stated { dtype: DType, values: Vec<f64>, within: f64 },
}

pub struct Case {
    pub op: &'static str,
    pub inputs: Vec<Input>,
    pub call: Box<OpFn>,
    pub reference: Reference,
    remark: String,
    /// The number of terms whose rounding errors may add up. It is 0 where they are expected to cancel.
    terms: usize,
    /// See [`Self::with_input_error`].
    input_error: f64,
}

impl Case {
    pub fn new(
        op: &'static str,
        inputs: impl Into<Vec<Input>>,
        call: impl Fn(&Arguments) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self {
            op,
            inputs: inputs.into(),
            call: Box::new(call),
            reference: Reference::Computed(None),
            remark: String::new(),
            terms: 0,
            input_error: 0.0,
        }
    }

    /// Adds a remark to the case's name, for what the inputs' shapes and dtypes do not show.
    pub fn remark(self, remark: impl Into<String>) -> Self {
        Self { remark: remark.into(), ..self }
    }

    /// Marks a sum of this many terms of one sign. Their rounding errors may add up, so the tolerance grows with `terms`.
    pub fn of_one_sign(self, terms: usize) -> Self {
        Self { terms, ..self.remark("one sign") }
    }

    /// Allows for a device that changes each input of an F32 product, convolution or attention by up to this fraction,
    /// as it may under `tf32` and `bf16`. Any other case stays as it is.
    pub fn with_input_error(self, input_error: f64) -> Self {
        let is_product = ["matmul", "einsum", "linear", "conv", "attention"].iter().any(|op| self.op.starts_with(op));
        let is_f32 = self.inputs.first().is_some_and(|input| input.dtype == DType::F32);
        if is_product && is_f32 { Self { input_error, ..self } } else { self }
    }

    pub fn scale(self, scale: impl Fn(&OpFn, &Arguments, &Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self { reference: Reference::Computed(Some(Box::new(scale))), ..self }
    }

    /// Makes exactly these values the expected result.
    pub fn gives(self, dtype: DType, values: impl Into<Vec<f64>>) -> Self {
        self.gives_within(dtype, values, 0.0)
    }

    /// As [`Self::gives`], with an absolute error of at most `within`.
    pub fn gives_within(self, dtype: DType, values: impl Into<Vec<f64>>, within: f64) -> Self {
        Self { reference: Reference::Stated { dtype, values: values.into(), within }, ..self }
    }

    /// The tolerance from the op's [`Contract`]; 0 means exact.
    pub fn tolerance(&self) -> f64 {
        // Each term of a product has two rounded factors.
        let rounding = 2.0 * self.input_error / f64::from(f32::EPSILON);
        if self.op == CHAIN { 0.0 } else { Contract::of(self.op).bound(self.terms) + rounding }
    }

    /// A name such as `matmul F32 65x33 33x67 transposed`, which describes the first two inputs.
    pub fn name(&self) -> String {
        let mut words = vec![self.op.to_owned()];
        let mut last_dtype = None;
        for input in self.inputs.iter().take(2) {
            if last_dtype.replace(input.dtype) != Some(input.dtype) {
                words.push(input.dtype.to_string());
            }
            words.push(input.to_string());
        }
        let name = words.join(" ");
        if self.remark.is_empty() { name } else { format!("{name}, {}", self.remark) }
    }
}

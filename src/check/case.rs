//! One call of an op, and what its result is held to.

use std::ops::Deref;

use super::contract::Contract;
use super::input::Input;
use crate::{DType, Device, Result, Tensor};

/// In place of an op's name, for a chain of exact ops, which is itself exact.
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

pub type Call = dyn Fn(&Arguments) -> Result<Tensor> + Send + Sync;
/// The Scale column of `docs/ops.md`, from the call, its arguments and the true result.
pub type Scale = dyn Fn(&Call, &Arguments, &Tensor) -> Result<Tensor> + Send + Sync;

pub enum Truth {
    /// What the reference device gives, to the op's documented tolerance.
    Computed(Option<Box<Scale>>),
    /// A vector that no code of ours computed, to an absolute error.
    Stated { dtype: DType, values: Vec<f64>, within: f64 },
}

pub struct Case {
    pub op: &'static str,
    pub inputs: Vec<Input>,
    pub call: Box<Call>,
    pub truth: Truth,
    remark: String,
    /// The terms whose rounding errors may add up.
    terms: usize,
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
            truth: Truth::Computed(None),
            remark: String::new(),
            terms: 0,
        }
    }

    /// Adds to the name what the inputs do not show.
    pub fn remark(self, remark: impl Into<String>) -> Self {
        Self { remark: remark.into(), ..self }
    }

    /// For a sum of this many terms of one sign, which is held to the op's whole tolerance and not only its constant part.
    pub fn of_one_sign(self, terms: usize) -> Self {
        Self { terms, ..self.remark("one sign") }
    }

    pub fn scale(self, scale: impl Fn(&Call, &Arguments, &Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self { truth: Truth::Computed(Some(Box::new(scale))), ..self }
    }

    pub fn gives(self, dtype: DType, values: impl Into<Vec<f64>>, within: f64) -> Self {
        Self { truth: Truth::Stated { dtype, values: values.into(), within }, ..self }
    }

    /// As `docs/ops.md` states it; 0 is exact.
    pub fn tolerance(&self) -> f64 {
        if self.op == CHAIN { 0.0 } else { Contract::of(self.op).bound(self.terms) }
    }

    /// Such as `matmul F32 65x33 33x67 transposed`. It shows no more than two inputs.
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

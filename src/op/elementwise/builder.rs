//! Building the elementwise ops that other ops include in their plans.

use super::{Chain, Step};
use crate::DType;
use crate::op::{Function, Op, Spec};

/// Builds a chain that takes one running value through a series of steps, all computed in one dtype.
///
/// The op's inputs are the operands in the order in which they were given. Each is broadcast to the first one's shape.
pub(in crate::op) struct ChainBuilder {
    chain: Chain,
    /// The position of the step that holds the running value.
    value: u8,
    dtype: DType,
    inputs: Vec<Spec>,
}

impl ChainBuilder {
    /// Starts from the elements of `first`, cast to `dtype`.
    pub fn new(first: &Spec, dtype: DType) -> Self {
        let mut builder = Self { chain: Chain::default(), value: 0, dtype, inputs: Vec::new() };
        builder.value = builder.load(first.clone());
        builder
    }

    /// Replaces the value with `function(value, operand)`, if there is an operand.
    pub fn combine(mut self, function: &'static str, operand: Option<&Spec>) -> Self {
        if let Some(operand) = operand {
            let other = self.load(operand.broadcast(self.inputs[0].shape()));
            self.value = self.chain.push_call(Function::known(function, self.dtype), &[self.value, other]);
        }
        self
    }

    /// Replaces the value with `function(value)`, if there is a function.
    pub fn apply(mut self, function: Option<&'static Function>) -> Self {
        self.value = function.map_or(self.value, |function| self.chain.push_call(function, &[self.value]));
        self
    }

    /// The op that casts the value to the dtype of `output`, and stores it there.
    pub fn into_op(mut self, output: Spec) -> Op {
        self.chain.push_cast(self.value, output.dtype);
        self.chain.into_op(self.inputs, output)
    }

    fn load(&mut self, input: Spec) -> u8 {
        let loaded = self.chain.push(Step::Load { input: self.inputs.len() as u8, dtype: input.dtype });
        self.inputs.push(input);
        self.chain.push_cast(loaded, self.dtype)
    }
}

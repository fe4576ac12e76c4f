//! What a model says of its inputs and outputs.

use std::fmt;

use crate::DType;

/// One input or output of a [`Model`](super::Model). It displays as `input_ids: I64 [batch, sequence]`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ValueInfo {
    /// Its name in the model.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Its axes, or `None` if the model does not say how many there are.
    pub shape: Option<Vec<Dim>>,
}

/// The size of one axis, as a model declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dim {
    /// Always this size.
    Fixed(usize),
    /// A size that each run chooses, such as `batch`.
    Named(String),
    /// Any size.
    Unknown,
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Named(name) => f.pad(name),
            Self::Unknown => f.pad("?"),
        }
    }
}

impl fmt::Display for ValueInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, dtype, shape } = self;
        let Some(shape) = shape else { return write!(f, "{name}: {dtype} of any shape") };
        let sizes: Vec<String> = shape.iter().map(Dim::to_string).collect();
        write!(f, "{name}: {dtype} [{}]", sizes.join(", "))
    }
}

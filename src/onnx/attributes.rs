//! A node's attributes. Getters record what was taken, so that one that is not implemented is never ignored.

use std::cell::Cell;

use crate::error::error;
use crate::{DType, Result, Tensor};

/// The value of one attribute.
#[derive(Clone)]
pub(super) enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    String(String),
    Strings(Vec<String>),
    /// On the host device.
    Tensor(Tensor),
}

#[derive(Clone)]
struct Entry {
    name: String,
    value: Attribute,
    taken: Cell<bool>,
}

/// Each getter gives `None` for an absent attribute, and an error for one of another type. Errors name the attribute,
/// and the loader adds the node.
#[derive(Clone, Default)]
pub(super) struct Attributes(Vec<Entry>);

macro_rules! getters {
    ($($getter:ident -> $result:ty, $what:literal, $pattern:pat => $value:expr;)*) => {$(
        pub fn $getter(&self, name: &str) -> Result<Option<$result>> {
            match self.take(name) {
                None => Ok(None),
                Some($pattern) => Ok(Some($value)),
                Some(_) => Err(error!(Format, "the attribute `{name}` must be {}", $what)),
            }
        }
    )*};
}

impl Attributes {
    /// These attributes, with `name` set to `value`.
    pub fn with(mut self, name: &str, value: Attribute) -> Self {
        self.0.retain(|entry| entry.name != name);
        self.0.push(Entry { name: name.to_owned(), value, taken: Cell::new(false) });
        self
    }

    /// The attribute, of whatever type. It now counts as implemented.
    pub fn take(&self, name: &str) -> Option<&Attribute> {
        let entry = self.0.iter().find(|entry| entry.name == name)?;
        entry.taken.set(true);
        Some(&entry.value)
    }

    getters! {
        int -> i64, "an integer", Attribute::Int(value) => *value;
        ints -> &[i64], "a list of integers", Attribute::Ints(values) => values;
        float -> f32, "a float", Attribute::Float(value) => *value;
        floats -> &[f32], "a list of floats", Attribute::Floats(values) => values;
        string -> &str, "a string", Attribute::String(value) => value;
        strings -> &[String], "a list of strings", Attribute::Strings(values) => values;
        tensor -> &Tensor, "a tensor", Attribute::Tensor(value) => value;
    }

    pub fn int_or(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.int(name)?.unwrap_or(default))
    }

    pub fn float_or(&self, name: &str, default: f32) -> Result<f32> {
        Ok(self.float(name)?.unwrap_or(default))
    }

    pub fn string_or<'a>(&'a self, name: &str, default: &'a str) -> Result<&'a str> {
        Ok(self.string(name)?.unwrap_or(default))
    }

    /// An integer that stands for a truth value.
    pub fn flag_or(&self, name: &str, default: bool) -> Result<bool> {
        match self.int_or(name, default.into())? {
            value @ (0 | 1) => Ok(value == 1),
            value => Err(error!(Format, "the attribute `{name}` must be 0 or 1, not {value}")),
        }
    }

    /// An integer that stands for an element type.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.int(name)?.map(dtype_of).transpose()
    }

    /// As in `attributes.required("axis", Attributes::int)?`.
    pub fn required<'a, T>(&'a self, name: &str, getter: fn(&'a Self, &str) -> Result<Option<T>>) -> Result<T> {
        getter(self, name)?.ok_or_else(|| error!(Format, "the attribute `{name}` is required, and missing"))
    }

    /// Each attribute's name and numbers, if all are integers or lists of them.
    pub fn as_integers(&self) -> Option<Vec<(String, Vec<i64>)>> {
        let integers = |entry: &Entry| match &entry.value {
            Attribute::Int(value) => Some((entry.name.clone(), vec![*value])),
            Attribute::Ints(values) => Some((entry.name.clone(), values.clone())),
            _ => None,
        };
        self.0.iter().map(integers).collect()
    }

    /// Fails if there is an attribute that no getter has asked for.
    pub fn expect_all_taken(&self) -> Result<()> {
        match self.0.iter().find(|entry| !entry.taken.get()) {
            Some(entry) => Err(error!(Unsupported, "the attribute `{}` is not implemented at this opset", entry.name)),
            None => Ok(()),
        }
    }
}

/// The dtype for a number of ONNX's `TensorProto.DataType`.
pub(super) fn dtype_of(code: i64) -> Result<DType> {
    let name = match code {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        12 => return Ok(DType::U32),
        16 => return Ok(DType::BF16),
        4 => "uint16",
        5 => "int16",
        8 => "string",
        13 => "uint64",
        14 | 15 => "complex",
        17..=20 | 24 => "float8",
        21 => "uint4",
        22 => "int4",
        23 => "float4",
        25 => "uint2",
        26 => "int2",
        _ => return Err(error!(Format, "{code} is not an ONNX element type")),
    };
    Err(error!(Unsupported, "the element type {name} is not supported; export the model with another"))
}

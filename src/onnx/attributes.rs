//! A node's attributes. Each getter marks its attribute as taken, and the loader refuses a node that has one left over.
//! So an attribute that we do not implement is an error, and is never silently ignored.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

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
    /// The tensor is on the host device.
    Tensor(Tensor),
}

struct NamedAttribute {
    name: String,
    value: Attribute,
    taken: AtomicBool,
}

/// The attributes of one node. Each getter returns `None` if the attribute is absent, and an error if it has another
/// type. An error names the attribute, and the loader adds the node's name.
#[derive(Default)]
pub(super) struct Attributes(Vec<NamedAttribute>);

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
        self.0.push(NamedAttribute { name: name.to_owned(), value, taken: AtomicBool::new(false) });
        self
    }

    /// Returns the attribute, whatever its type, and marks it as taken.
    pub fn take(&self, name: &str) -> Option<&Attribute> {
        let entry = self.0.iter().find(|entry| entry.name == name)?;
        entry.taken.store(true, Relaxed);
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

    /// Reads an integer attribute that must be 0 or 1.
    pub fn flag_or(&self, name: &str, default: bool) -> Result<bool> {
        match self.int_or(name, default.into())? {
            value @ (0 | 1) => Ok(value == 1),
            value => Err(error!(Format, "the attribute `{name}` must be 0 or 1, not {value}")),
        }
    }

    /// Reads an integer attribute that names an element type.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.int(name)?.map(dtype_of).transpose()
    }

    /// Reads an attribute that must be present, as in `attributes.required("axis", Attributes::int)?`.
    pub fn required<'a, T>(&'a self, name: &str, getter: fn(&'a Self, &str) -> Result<Option<T>>) -> Result<T> {
        getter(self, name)?.ok_or_else(|| error!(Format, "the attribute `{name}` is required, and missing"))
    }

    /// The name and the numbers of each attribute, or `None` unless all are integers or lists of integers.
    pub fn as_integers(&self) -> Option<Vec<(String, Vec<i64>)>> {
        let integers = |entry: &NamedAttribute| match &entry.value {
            Attribute::Int(value) => Some((entry.name.clone(), vec![*value])),
            Attribute::Ints(values) => Some((entry.name.clone(), values.clone())),
            _ => None,
        };
        self.0.iter().map(integers).collect()
    }

    /// A text that two nodes share only if their attributes are the same. It is `None` if one holds several elements
    /// as a tensor.
    pub fn to_key(&self) -> Option<String> {
        let text = |entry: &NamedAttribute| {
            let value = match &entry.value {
                Attribute::Int(value) => format!("{value}"),
                Attribute::Ints(values) => format!("{values:?}"),
                Attribute::Float(value) => format!("f{}", value.to_bits()),
                Attribute::Floats(values) => format!("f{:?}", bytemuck::cast_slice::<f32, u32>(values)),
                Attribute::String(value) => format!("{value:?}"),
                Attribute::Strings(values) => format!("{values:?}"),
                Attribute::Tensor(tensor) if tensor.len() > 1 => return None,
                Attribute::Tensor(tensor) => {
                    format!("{}{:?}{:?}", tensor.dtype(), tensor.shape(), tensor.to_bytes().ok()?)
                }
            };
            Some(format!(" {:?}={value}", entry.name))
        };
        self.0.iter().map(text).collect()
    }

    /// Fails if there is an attribute that no getter has asked for.
    pub fn expect_all_taken(&self) -> Result<()> {
        match self.0.iter().find(|entry| !entry.taken.load(Relaxed)) {
            Some(entry) => Err(error!(Unsupported, "the attribute `{}` is not implemented at this opset", entry.name)),
            None => Ok(()),
        }
    }
}

/// Our dtypes, under their numbers in ONNX's `TensorProto.DataType`.
const DTYPE_CODES: [(i64, DType); 10] = {
    use DType::*;
    [(1, F32), (2, U8), (3, I8), (6, I32), (7, I64), (9, Bool), (10, F16), (11, F64), (12, U32), (16, BF16)]
};

/// The number by which ONNX names `dtype`.
pub(super) fn code_of(dtype: DType) -> i64 {
    DTYPE_CODES.iter().find(|entry| entry.1 == dtype).map_or(0, |entry| entry.0)
}

/// The dtype that ONNX names by `code`.
pub(super) fn dtype_of(code: i64) -> Result<DType> {
    if let Some(&(_, dtype)) = DTYPE_CODES.iter().find(|entry| entry.0 == code) {
        return Ok(dtype);
    }
    let name = match code {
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
    Err(error!(
        Unsupported,
        "the element type {name} is not supported; use a variant of the model without it, such as its F32 file"
    ))
}

//! The table of the scalar functions in `shaders/scalar/`. A dtype has an op if those files define the op's function
//! for it.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::{F32, SCALAR};
use crate::error::error;
use crate::{DType, Result};

/// A WGSL function named `<op>_<class>` or `cast_<from>_to_<to>`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Function {
    pub name: &'static str,
    /// The name without its last underscore and what follows.
    pub op: &'static str,
    pub gives_bool: bool,
}

/// Every function, keyed by the two halves of its name around the last underscore.
static FUNCTIONS: LazyLock<FxHashMap<(&str, &str), Function>> = LazyLock::new(|| {
    let items = SCALAR.iter().chain([&F32]).flat_map(|file| file.library().items());
    items
        .filter_map(|item| {
            let (op, class) = item.name.rsplit_once('_')?;
            Some(((op, class), Function { name: item.name, op, gives_bool: item.declaration().contains("-> bool") }))
        })
        .collect()
});

impl Function {
    /// The function of the op `op` for `dtype`.
    pub fn find(op: &'static str, dtype: DType) -> Result<&'static Self> {
        let class = if dtype.is_float() { "float" } else { suffix(dtype.widened()) };
        FUNCTIONS.get(&(op, class)).ok_or_else(|| {
            let example = if FUNCTIONS.contains_key(&(op, "float")) { DType::F32 } else { DType::I32 };
            error!(DType, "{op}: is not defined for {dtype}; cast first, as in `x.cast(DType::{example})`")
        })
    }

    /// The function of an op that `dtype` is known to have.
    pub fn known(op: &'static str, dtype: DType) -> &'static Self {
        Self::find(op, dtype).unwrap_or(&Self::MISSING)
    }

    /// The function that takes a `from`, in the type that it is computed in, and rounds or wraps it to a value of `to`.
    pub fn cast(from: DType, to: DType) -> &'static Self {
        let stem = match from {
            DType::F32 | DType::F16 | DType::BF16 => "cast_f32_to",
            DType::F64 => "cast_f64_to",
            DType::I32 | DType::I8 => "cast_i32_to",
            DType::U32 | DType::U8 => "cast_u32_to",
            DType::I64 => "cast_i64_to",
            DType::Bool => "cast_bool_to",
        };
        FUNCTIONS.get(&(stem, suffix(to))).unwrap_or(&Self::MISSING)
    }

    /// The name of each op, and its number of operands.
    #[cfg(test)]
    pub fn ops() -> std::collections::BTreeMap<&'static str, usize> {
        let items = SCALAR.iter().chain([&F32]).flat_map(|file| file.library().items());
        let op = |item: &crate::kernel::Item<'static>| {
            let (op, class) = item.name.rsplit_once('_')?;
            let is_op = ["float", "i32", "u32", "i64", "bool"].contains(&class) && !op.starts_with("cast_");
            is_op.then(|| (op, item.declaration().matches(':').count()))
        };
        items.filter_map(op).collect()
    }

    /// What a lookup gives if the function does not exist. A shader that calls it fails with a `Kernel` error, so
    /// nothing panics.
    const MISSING: Self = Self { name: "missing_scalar_function", op: "missing", gives_bool: false };
}

fn suffix(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "f32",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F64 => "f64",
        DType::I32 => "i32",
        DType::U32 => "u32",
        DType::I64 => "i64",
        DType::U8 => "u8",
        DType::I8 => "i8",
        DType::Bool => "bool",
    }
}

//! Converts the type that a graph declares for a value into a [`ValueInfo`].

use super::proto;
use crate::Result;
use crate::error::{ensure, error};
use crate::layout::MAX_RANK;
use crate::onnx::attributes::dtype_of;
use crate::onnx::{Dim, ValueInfo};

/// Fails unless the value is declared as a tensor of one of our dtypes.
pub(super) fn value_info(declared: &proto::ValueInfo) -> Result<ValueInfo> {
    let value_type = declared.value_type.as_ref().ok_or_else(|| error!(Format, "it has no declared type"))?;
    let tensor = (value_type.tensor.as_ref())
        .ok_or_else(|| error!(Unsupported, "it is a sequence, a map or an optional, and only tensors are supported"))?;
    check_rank(tensor.shape.as_ref().map_or(0, |shape| shape.dims.len()))?;
    let shape = tensor.shape.as_ref().map(|shape| shape.dims.iter().map(dim).collect());
    Ok(ValueInfo { name: declared.name.clone(), dtype: dtype_of(tensor.element_type.into())?, shape })
}

pub(super) fn check_rank(rank: usize) -> Result<()> {
    ensure!(rank <= MAX_RANK, Shape, "it has rank {rank}, and the most is {MAX_RANK}");
    Ok(())
}

fn dim(dimension: &proto::Dimension) -> Dim {
    // Some exporters write -1 for a size that varies.
    match dimension.size.map(usize::try_from) {
        Some(Ok(size)) => Dim::Fixed(size),
        _ if dimension.name.is_empty() => Dim::Unknown,
        _ => Dim::Named(dimension.name.clone()),
    }
}

//! Small tensors that operators compute on the host, such as positions and offsets, and helpers for their shapes.

use crate::{Device, Element, Result, Tensor};

/// The vector whose element at each position is `value_at(position)`.
pub(super) fn table<T: Element>(len: usize, device: &Device, value_at: impl Fn(usize) -> T) -> Result<Tensor> {
    Tensor::from_elements("a table", &[len], device, (0..len).map(value_at))
}

/// 0, 1, 2 and so on, as I64.
pub(super) fn positions(len: usize, device: &Device) -> Result<Tensor> {
    table(len, device, |position| position as i64)
}

/// Reshapes a vector so that it broadcasts along `axis` of a tensor of this rank.
pub(super) fn along(vector: &Tensor, axis: usize, rank: usize) -> Result<Tensor> {
    vector.reshape((0..rank).map(|other| if other == axis { vector.len() } else { 1 }).collect::<Vec<_>>())
}

/// The product of these sizes.
pub(super) fn volume(sizes: &[usize]) -> usize {
    sizes.iter().product()
}

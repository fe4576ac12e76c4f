//! Tensors that operators compute on the host: positions, strides and masks.

use crate::{Device, Element, Result, Tensor};

/// A vector of `value_at` each position.
pub(super) fn table<T: Element>(len: usize, device: &Device, value_at: impl Fn(usize) -> T) -> Result<Tensor> {
    Tensor::from_elements("a table", &[len], device, (0..len).map(value_at))
}

/// 0, 1, 2 and so on, as I64.
pub(super) fn positions(len: usize, device: &Device) -> Result<Tensor> {
    table(len, device, |position| position as i64)
}

/// A vector laid along one axis of a tensor of `rank`, ready to broadcast.
pub(super) fn along(vector: &Tensor, axis: usize, rank: usize) -> Result<Tensor> {
    vector.reshape((0..rank).map(|other| if other == axis { vector.len() } else { 1 }).collect::<Vec<_>>())
}

/// The number of elements under these axes of a tensor.
pub(super) fn volume(sizes: &[usize]) -> usize {
    sizes.iter().product()
}

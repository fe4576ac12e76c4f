//! Small tensors that operators compute on the host: positions, strides and masks.

use crate::{Device, Element, Result, Tensor};

/// A vector of `value_at` each position.
pub(super) fn table<T: Element + bytemuck::Zeroable>(
    len: usize,
    device: &Device,
    value_at: impl Fn(usize) -> T,
) -> Result<Tensor> {
    let mut values: Vec<T> = device.host_vec("a table", len)?;
    values.iter_mut().enumerate().for_each(|(position, value)| *value = value_at(position));
    Tensor::from_vec(values, [len], device)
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

//! Reads a tensor's elements, in any of their encodings, from the file straight into its buffer.

use std::path::Path;

use super::wire::{DELIMITED, VARINT, Wire};
use super::{external, proto};
use crate::error::{ensure, error};
use crate::layout::{Shape, checked_shape};
use crate::onnx::attributes::dtype_of;
use crate::onnx::host::host;
use crate::{DType, Device, Result, Tensor};

/// The fields of a `TensorProto` that hold elements.
const FLOAT_DATA: u64 = 4;
const INT32_DATA: u64 = 5;
const INT64_DATA: u64 = 7;
const RAW_DATA: u64 = 9;
const DOUBLE_DATA: u64 = 10;
const UINT64_DATA: u64 = 11;

/// What a model's sparse tensors may take once they are dense, since a small file can ask for any size.
const MAX_SPARSE_BYTES: u64 = 4 << 30;

pub(super) struct Weights<'a> {
    wire: Wire<'a>,
    /// The model's file, if it has one.
    path: Option<&'a Path>,
    sparse_bytes: u64,
}

impl<'a> Weights<'a> {
    pub fn new(wire: Wire<'a>, path: Option<&'a Path>) -> Self {
        Self { wire, path, sparse_bytes: 0 }
    }

    pub fn dense(&mut self, tensor: &proto::Tensor, device: &Device) -> Result<Tensor> {
        let (shape, dtype) = (shape_of(&tensor.dims)?, dtype_of(tensor.data_type.into())?);
        let len = shape.iter().product::<usize>() as u64;
        if tensor.is_external {
            let mut file = external::open_data(tensor, len * dtype.size() as u64, self.path)?;
            return Tensor::read_into(&shape, dtype, device, |target| file.read(target));
        }
        let miscounted = || error!(Format, "its data is not the {len} {dtype} elements of its shape, {:?}", &shape[..]);
        // No encoding takes less than a byte for each, so the file's size bounds the allocation.
        if len > tensor.end.saturating_sub(tensor.start) {
            return Err(miscounted());
        }
        Tensor::read_into(&shape, dtype, device, |target| match self.read_elements(tensor, dtype, target)? {
            true => Ok(()),
            false => Err(miscounted()),
        })
    }

    /// Whether the tensor's elements filled `target` exactly.
    fn read_elements(&mut self, tensor: &proto::Tensor, dtype: DType, mut target: &mut [u8]) -> Result<bool> {
        let typed = match dtype {
            DType::F32 => FLOAT_DATA,
            DType::F64 => DOUBLE_DATA,
            DType::I64 => INT64_DATA,
            DType::U32 => UINT64_DATA,
            DType::I32 | DType::U8 | DType::I8 | DType::Bool | DType::F16 | DType::BF16 => INT32_DATA,
        };
        let wire = &mut self.wire;
        wire.seek(tensor.start)?;
        while let Some(field) = wire.field(tensor.end)? {
            if field.number != RAW_DATA && field.number != typed {
                wire.seek(field.end)?;
            } else if matches!(field.number, RAW_DATA | FLOAT_DATA | DOUBLE_DATA) {
                let len = usize::try_from(field.end - wire.position).unwrap_or(usize::MAX);
                let Some(part) = target.split_off_mut(..len) else { return Ok(false) };
                wire.read(part)?;
            } else if matches!(field.wire_type, VARINT | DELIMITED) {
                while wire.position < field.end {
                    let Some(element) = target.split_off_mut(..dtype.size()) else { return Ok(false) };
                    element.copy_from_slice(&wire.varint()?.to_le_bytes()[..dtype.size()]);
                }
            }
            if wire.position != field.end {
                return Err(wire.damaged());
            }
        }
        Ok(target.is_empty())
    }

    pub fn sparse(&mut self, tensor: &proto::SparseTensor, device: &Device) -> Result<Tensor> {
        let shape = shape_of(&tensor.dims)?;
        let (values, indices) = (self.dense(&tensor.values, host()?)?, self.dense(&tensor.indices, host()?)?);
        let (len, size) = (shape.iter().product::<usize>(), values.dtype().size());
        self.sparse_bytes += len as u64 * size as u64;
        ensure!(
            self.sparse_bytes <= MAX_SPARSE_BYTES,
            Unsupported,
            "the model's sparse tensors take more than {MAX_SPARSE_BYTES} bytes; save them dense"
        );
        // An index is one number that counts through the whole tensor, or one for each axis.
        let sizes = match *indices.shape() {
            [count] if count == values.len() => std::slice::from_ref(&len),
            [count, rank] if count == values.len() && rank == shape.len() && rank > 0 => &shape[..],
            _ => return Err(error!(Format, "{} values do not go with indices {:?}", values.len(), indices.shape())),
        };
        let (elements, indices) = (values.to_bytes()?, indices.cast(DType::I64)?.to_vec::<i64>()?);
        Tensor::read_into(&shape, values.dtype(), device, |target| {
            target.fill(0);
            for (element, index) in elements.chunks(size).zip(indices.chunks(sizes.len())) {
                let at = index.iter().zip(sizes).try_fold(0, |at, (&index, &size)| {
                    usize::try_from(index).ok().filter(|&index| index < size).map(|index| at * size + index)
                });
                let at = at.ok_or_else(|| error!(Format, "the index {index:?} is outside {:?}", &shape[..]))?;
                target[at * size..][..size].copy_from_slice(element);
            }
            Ok(())
        })
    }
}

fn shape_of(dims: &[i64]) -> Result<Shape> {
    let size = |&size: &i64| usize::try_from(size).map_err(|_| error!(Format, "an axis has the size {size}"));
    checked_shape("load", &dims.iter().map(size).collect::<Result<Vec<_>>>()?)
}

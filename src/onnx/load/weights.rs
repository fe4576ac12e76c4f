//! Reads a tensor's elements, in any of their encodings, from the file straight into its buffer.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::wire::{DELIMITED, NEXT_PART, VARINT};
use super::{declared, external, limits, proto};
use crate::error::error;
use crate::io::reader::Reader;
use crate::layout::{Shape, checked_shape};
use crate::onnx::attributes::dtype_of;
use crate::onnx::host::host;
use crate::{DType, Device, Error, Result, Tensor};

/// The fields of a `TensorProto` that hold elements.
const FLOAT_DATA: u64 = 4;
const INT32_DATA: u64 = 5;
const INT64_DATA: u64 = 7;
const RAW_DATA: u64 = 9;
const DOUBLE_DATA: u64 = 10;
const UINT64_DATA: u64 = 11;

/// A tensor in the file whose elements have not been read yet.
#[derive(Clone, Copy)]
pub(super) enum Stored<'a> {
    Dense(&'a proto::Tensor),
    Sparse(&'a proto::SparseTensor),
}

pub(super) struct Weights<'a> {
    reader: Reader<'a>,
    /// The model's file, if it has one.
    path: Option<&'a Path>,
    /// The memory that all the tensors announced so far will take.
    bytes: u64,
    /// For each external data file, how many of its bytes the tensors use. The rest of the file does not count towards
    /// the limit on weights, so pointing at a large unrelated file cannot raise that limit.
    external: HashMap<PathBuf, u64>,
    /// The sum of `external`, plus the length of the model's own file.
    file_bytes: u64,
}

impl<'a> Weights<'a> {
    pub fn new(reader: Reader<'a>, path: Option<&'a Path>) -> Self {
        Self { file_bytes: reader.len, reader, path, bytes: 0, external: HashMap::new() }
    }

    /// Checks that the files are long enough to hold a tensor, and adds it to the totals. Every tensor is announced
    /// before it is read, and all initializers are announced before the first of them is read.
    pub fn announce(&mut self, stored: Stored) -> Result<()> {
        let (dims, data_type) = match stored {
            Stored::Dense(tensor) => (&tensor.dims, tensor.data_type),
            Stored::Sparse(tensor) => (&tensor.dims, tensor.values.data_type),
        };
        let (shape, dtype) = (shape_of(dims)?, dtype_of(data_type.into())?);
        let len = shape.iter().product::<usize>() as u64;
        let bytes = len * dtype.size() as u64;
        self.bytes += bytes;
        match stored {
            Stored::Dense(tensor) if tensor.is_external => {
                let (data, path) = external::open_data(tensor, bytes, self.path)?;
                let used = self.external.entry(path).or_default();
                let more = bytes.min(data.len.saturating_sub(*used));
                *used += more;
                self.file_bytes = self.file_bytes.saturating_add(more);
                Ok(())
            }
            // No encoding takes less than a byte for each element.
            Stored::Dense(tensor) if len > tensor.end.saturating_sub(tensor.start) => Err(miscounted(&shape, dtype)),
            Stored::Dense(_) => Ok(()),
            Stored::Sparse(tensor) => {
                [&tensor.values, &tensor.indices].into_iter().try_for_each(|part| self.announce(Stored::Dense(part)))
            }
        }
    }

    /// Fails if the announced tensors would take far more memory than their files' size can explain.
    pub fn check_total(&self) -> Result<()> {
        limits::check_weights(self.bytes, self.file_bytes)
    }

    pub fn read(&mut self, stored: Stored, device: &Device) -> Result<Tensor> {
        match stored {
            Stored::Dense(tensor) => self.dense(tensor, device),
            Stored::Sparse(tensor) => self.sparse(tensor, device),
        }
    }

    fn dense(&mut self, tensor: &proto::Tensor, device: &Device) -> Result<Tensor> {
        let (shape, dtype) = (shape_of(&tensor.dims)?, dtype_of(tensor.data_type.into())?);
        Tensor::written_by("load", &shape, dtype, device, |target| {
            if tensor.is_external {
                return external::open_data(tensor, target.len() as u64, self.path)?.0.fill(target, NEXT_PART);
            }
            self.read_elements(tensor, dtype, target)?.then_some(()).ok_or_else(|| miscounted(&shape, dtype))
        })
    }

    /// Reads raw or typed data into `target`, and returns whether the data had exactly the right length.
    fn read_elements(&mut self, tensor: &proto::Tensor, dtype: DType, mut target: &mut [u8]) -> Result<bool> {
        let typed = match dtype {
            DType::F32 => FLOAT_DATA,
            DType::F64 => DOUBLE_DATA,
            DType::I64 => INT64_DATA,
            DType::U32 => UINT64_DATA,
            DType::I32 | DType::U8 | DType::I8 | DType::Bool | DType::F16 | DType::BF16 => INT32_DATA,
        };
        let reader = &mut self.reader;
        reader.seek(tensor.start)?;
        while let Some(field) = reader.field(tensor.end)? {
            if field.number != RAW_DATA && field.number != typed {
                reader.seek(field.end)?;
            } else if matches!(field.number, RAW_DATA | FLOAT_DATA | DOUBLE_DATA) {
                let len = usize::try_from(field.end - reader.position).unwrap_or(usize::MAX);
                let Some(part) = target.split_off_mut(..len) else { return Ok(false) };
                reader.fill(part, NEXT_PART)?;
            } else if matches!(field.wire_type, VARINT | DELIMITED) {
                while reader.position < field.end {
                    let Some(element) = target.split_off_mut(..dtype.size()) else { return Ok(false) };
                    element.copy_from_slice(&reader.varint()?.to_le_bytes()[..dtype.size()]);
                }
            }
            if reader.position != field.end {
                return Err(reader.damaged());
            }
        }
        Ok(target.is_empty())
    }

    fn sparse(&mut self, tensor: &proto::SparseTensor, device: &Device) -> Result<Tensor> {
        let shape = shape_of(&tensor.dims)?;
        let (values, indices) = (self.dense(&tensor.values, host()?)?, self.dense(&tensor.indices, host()?)?);
        let (len, size) = (shape.iter().product::<usize>(), values.dtype().size());
        // ONNX allows two forms of indices: one linear index for each value, or one coordinate for each axis.
        let sizes = match *indices.shape() {
            [count] if count == values.len() => std::slice::from_ref(&len),
            [count, rank] if count == values.len() && rank == shape.len() && rank > 0 => &shape[..],
            _ => return Err(error!(Format, "{} values do not go with indices {:?}", values.len(), indices.shape())),
        };
        let (elements, indices) = (values.to_bytes()?, indices.cast(DType::I64)?.to_vec::<i64>()?);
        Tensor::written_by("load", &shape, values.dtype(), device, |target| {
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

/// Whether two tensors are equal bit for bit. They are compared in chunks, so that neither is copied whole.
pub(super) fn are_identical(a: &Tensor, b: &Tensor) -> Result<bool> {
    const PART: usize = 1 << 16;
    if (a.dtype(), a.shape()) != (b.dtype(), b.shape()) {
        return Ok(false);
    }
    for start in (0..a.len()).step_by(PART) {
        let part = |x: &Tensor| x.reshape([x.len()])?.narrow(0, start, PART.min(x.len() - start))?.to_bytes();
        if part(a)? != part(b)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn miscounted(shape: &[usize], dtype: DType) -> Error {
    let len: usize = shape.iter().product();
    error!(Format, "its data is not the {len} {dtype} elements of its shape, {shape:?}")
}

fn shape_of(dims: &[i64]) -> Result<Shape> {
    declared::check_rank(dims.len())?;
    let size = |&size: &i64| usize::try_from(size).map_err(|_| error!(Format, "an axis has the size {size}"));
    checked_shape("load", &dims.iter().map(size).collect::<Result<Vec<_>>>()?)
}

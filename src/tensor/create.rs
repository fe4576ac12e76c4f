//! Constructors of tensors: from host data, filled with one value, as a range, or random.

use ndarray::{ArrayBase, Data, Dimension};

use super::pending_chain::{PendingChain, Term};
use super::{Tensor, run_all};
use crate::device::Waiting;
use crate::error::{ensure, error};
use crate::layout::{MAX_ELEMENTS, checked_shape};
use crate::op::{Random, Spec};
use crate::scalar::Number;
use crate::{DType, Device, Element, Result, Scalar};

impl Tensor {
    /// A copy of `data`, which is in row-major order.
    ///
    /// ```
    /// use wgtensor::{DType, Device, Tensor};
    ///
    /// let device = Device::auto()?;
    /// let x = Tensor::from_slice(&[1, 2, 3, 4, 5, 6], [2, 3], &device)?;
    /// assert_eq!((x.shape(), x.dtype()), (&[2, 3][..], DType::I32));
    /// assert_eq!(Tensor::arange(0, 1, 0.25, DType::F32, &device)?.to_vec::<f32>()?, [0.0, 0.25, 0.5, 0.75]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn from_slice<T: Element>(data: &[T], shape: impl AsRef<[usize]>, device: &Device) -> Result<Tensor> {
        Self::upload("from_slice", bytemuck::cast_slice(data), shape.as_ref(), T::DTYPE, device)
    }

    /// A tensor of `data`, which is in row-major order.
    pub fn from_vec<T: Element>(data: Vec<T>, shape: impl AsRef<[usize]>, device: &Device) -> Result<Tensor> {
        Self::upload("from_vec", bytemuck::cast_slice(&data), shape.as_ref(), T::DTYPE, device)
    }

    /// A copy of an array in any layout.
    pub fn from_ndarray<S, D>(array: &ArrayBase<S, D>, device: &Device) -> Result<Tensor>
    where
        S: Data<Elem: Element>,
        D: Dimension,
    {
        let op = "from_ndarray";
        let (shape, dtype) = (checked_shape(op, array.shape())?, S::Elem::DTYPE);
        if let Some(data) = array.as_slice() {
            return Self::upload(op, bytemuck::cast_slice(data), &shape, dtype, device);
        }
        Self::from_elements(op, &shape, device, array.iter().copied())
    }

    /// A tensor of values that the host computes, in row-major order. There must be one for each element.
    pub(crate) fn from_elements<T: Element>(
        op: &str,
        shape: &[usize],
        device: &Device,
        values: impl IntoIterator<Item = T>,
    ) -> Result<Tensor> {
        Self::written_by(op, shape, T::DTYPE, device, |bytes| {
            for (slot, value) in bytes.chunks_exact_mut(size_of::<T>()).zip(values) {
                slot.copy_from_slice(bytemuck::bytes_of(&value));
            }
            Ok(())
        })
    }

    /// A tensor of little-endian elements at any alignment. For Bool, any byte but 0 is true.
    pub(crate) fn from_bytes(bytes: &[u8], shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
        if dtype != DType::Bool || bytes.iter().all(|&byte| byte <= 1) {
            return Self::upload("load", bytes, shape, dtype, device);
        }
        Self::upload("load", bytes, shape, DType::U8, device)?.cast(DType::Bool)?.eval()
    }

    /// Allocates a tensor, and then calls `write`, which must fill in all of its little-endian elements.
    pub(crate) fn written_by(
        op: &str,
        shape: &[usize],
        dtype: DType,
        device: &Device,
        write: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Tensor> {
        let spec = Spec::dense(dtype, checked_shape(op, shape)?);
        let buffer = device.upload_with(op, spec.bytes(), dtype, |bytes| {
            write(bytes)?;
            if dtype == DType::Bool {
                bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
            Ok(())
        })?;
        Ok(Self::from_buffer(buffer, spec, device))
    }

    pub(super) fn upload(op: &str, bytes: &[u8], shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
        let spec = Spec::dense(dtype, checked_shape(op, shape)?);
        ensure!(
            spec.bytes() == bytes.len() as u64,
            Shape,
            "{op}: the shape {shape:?} takes {} elements, and {} were given",
            spec.layout.len(),
            bytes.len() / dtype.size()
        );
        Ok(Self::from_buffer(device.upload(op, bytes, dtype)?, spec, device))
    }

    /// A tensor of zeros.
    pub fn zeros(shape: impl AsRef<[usize]>, dtype: DType, device: &Device) -> Result<Tensor> {
        Self::filled("zeros", shape.as_ref(), 0.into(), dtype, device)
    }

    /// A tensor of ones.
    pub fn ones(shape: impl AsRef<[usize]>, dtype: DType, device: &Device) -> Result<Tensor> {
        Self::filled("ones", shape.as_ref(), 1.into(), dtype, device)
    }

    /// A tensor with `value` in every element.
    pub fn full(shape: impl AsRef<[usize]>, value: impl Into<Scalar>, dtype: DType, device: &Device) -> Result<Tensor> {
        Self::filled("full", shape.as_ref(), value.into(), dtype, device)
    }

    pub(super) fn filled(op: &str, shape: &[usize], value: Scalar, dtype: DType, device: &Device) -> Result<Tensor> {
        let value = Term::Constant(value.to_bits(op, dtype)?, dtype);
        PendingChain::new(op, &checked_shape(op, shape)?, &[value], Waiting::Allowed, |_, _| {})?
            .run(device, Waiting::Allowed)
    }

    /// `start`, `start + step` and so on, up to but not including `end`.
    ///
    /// Each element is computed on the host, exactly or in `f64`, and then rounded to `dtype`.
    pub fn arange(
        start: impl Into<Scalar>,
        end: impl Into<Scalar>,
        step: impl Into<Scalar>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let op = "arange";
        let (start, end, step) = (start.into(), end.into(), step.into());
        ensure!(
            [start, end, step].iter().all(|number| number.to_f64().is_finite()) && step.to_f64() != 0.0,
            InvalidArgument,
            "{op}: cannot go from {start} to {end} in steps of {step}; all must be finite, and the step not 0"
        );
        let whole = |number: Scalar| match number.0 {
            Number::Integer(value) => Some(value),
            Number::Float(value) => (value.fract() == 0.0).then_some(value as i128),
        };
        // Integers below 2⁹⁶ are computed exactly. That bound keeps the sums below from overflowing `i128`.
        let whole = [start, end, step].map(|number| whole(number).filter(|value| value.unsigned_abs() < 1 << 96));
        let count = match whole {
            [Some(start), Some(end), Some(step)] => ((end - start + step - step.signum()) / step) as f64,
            _ => ((end.to_f64() - start.to_f64()) / step.to_f64()).ceil(),
        };
        let count = Some(count.max(0.0) as usize).filter(|&count| count <= MAX_ELEMENTS).ok_or_else(|| {
            error!(
                Unsupported,
                "{op}: {start} to {end} in steps of {step} is past the {MAX_ELEMENTS} elements that a tensor can hold"
            )
        })?;
        Self::written_by(op, &[count], dtype, device, |bytes| {
            for (index, slot) in bytes.chunks_exact_mut(dtype.size()).enumerate() {
                let value = match whole {
                    [Some(start), _, Some(step)] => Scalar::from(start + index as i128 * step),
                    _ => Scalar::from(start.to_f64() + index as f64 * step.to_f64()),
                };
                slot.copy_from_slice(&value.to_stored(op, dtype)?.to_le_bytes()[..dtype.size()]);
            }
            Ok(())
        })
    }

    /// F32 values, uniform in `[0, 1)`. A seed gives the same values on every device.
    pub fn rand(shape: impl AsRef<[usize]>, seed: u64, device: &Device) -> Result<Tensor> {
        run_all(Random { seed, normal: false }.into_op(shape.as_ref())?, device, &[]).map(|[values]| values)
    }

    /// F32 values from the standard normal distribution. A seed gives the same values on every device, to rounding.
    pub fn randn(shape: impl AsRef<[usize]>, seed: u64, device: &Device) -> Result<Tensor> {
        run_all(Random { seed, normal: true }.into_op(shape.as_ref())?, device, &[]).map(|[values]| values)
    }
}

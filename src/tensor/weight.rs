//! [`Weight`]: a matrix that is held once, in the form that its device multiplies fastest.

use std::fmt;

use super::Tensor;
use crate::device::Waiting;
use crate::error::ensure;
use crate::layout::Layout;
use crate::op::Conv;
use crate::{DType, Device, Result};

/// The `[out, in]` matrix of a linear layer or an embedding table, in the form that its device multiplies fastest.
///
/// The CPU packs it at once into the order that its kernels read, and keeps no other copy. [`Tensor::linear`] must keep
/// the tensor as well, so it holds a weight twice. A `Weight` keeps its dtype, cannot be changed, and has no views.
/// A clone shares its memory.
///
/// ```
/// use wgtensor::{Device, Tensor, Weight};
///
/// let device = Device::auto()?;
/// let weight = Weight::new(Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], [3, 2], &device)?)?;
/// let x = Tensor::from_slice(&[10.0_f32, 1.0], [1, 2], &device)?;
/// assert_eq!(weight.linear(&x, None)?.to_vec::<f32>()?, [12.0, 34.0, 56.0]);
/// assert_eq!(weight.rows(&Tensor::from_slice(&[2], [1], &device)?)?.to_vec::<f32>()?, [5.0, 6.0]);
/// # Ok::<(), wgtensor::Error>(())
/// ```
#[derive(Clone)]
pub struct Weight {
    /// It covers its whole buffer, which may be packed.
    tensor: Tensor,
    bytes: u64,
}

impl Weight {
    /// Takes an F32, F16 or BF16 tensor of `[out, in]`. Its memory is freed, unless another tensor still shares it.
    pub fn new(tensor: Tensor) -> Result<Self> {
        let (shape, dtype) = (tensor.shape(), tensor.dtype());
        ensure!(tensor.rank() == 2, Shape, "Weight::new: the tensor must be a matrix of [out, in], not {shape:?}");
        ensure!(
            Self::holds(dtype),
            DType,
            "Weight::new: the tensor must be F32, F16 or BF16, not {dtype}; cast first, as in `x.cast(DType::F32)`"
        );
        Self::of_filters(tensor, 1)
    }

    /// Whether a weight can have this dtype.
    pub(crate) fn holds(dtype: DType) -> bool {
        dtype.widened() == DType::F32
    }

    /// The filters `[out, in / groups, kernel..]` of a convolution. A matrix is filters with no kernel, in one group.
    pub(crate) fn of_filters(mut tensor: Tensor, groups: usize) -> Result<Self> {
        if tensor.rank() > 2 && !tensor.device().runs_on_host() {
            // Without room for both orders, the filters stay as they are, and each convolution copies them.
            match tensor.dense_in_order(&Conv::filter_order(tensor.shape(), groups)) {
                Err(fault) if fault.is_out_of_memory() => {}
                reordered => tensor = reordered?,
            }
        }
        // A view of part of a buffer would keep all of it alive.
        let whole = Layout::dense_in_order(tensor.spec.shape().clone(), &tensor.layout().memory_order());
        let buffer_bytes = tensor.storage.buffer(Waiting::Allowed)?.bytes;
        if buffer_bytes != tensor.spec.bytes() || !tensor.layout().coincides_with(&whole) {
            tensor = tensor.copied("Weight::new")?;
        }
        let (device, spec) = (tensor.device(), &tensor.spec);
        Ok(match device.pack_weight(tensor.storage.buffer(Waiting::Allowed)?, spec, groups)? {
            Some(packed) => Self { bytes: packed.capacity, tensor: Tensor::from_buffer(packed, spec.clone(), device) },
            None => Self { bytes: spec.bytes(), tensor },
        })
    }

    /// The weight as an operand for products that have an epilogue. Any other op would unpack it in each call.
    pub(crate) fn into_operand(self) -> Tensor {
        self.tensor
    }

    /// `x` times the transposed weight, plus `bias` of `[out]`. `x` is `[.., in]`, and the result is `[.., out]`.
    ///
    /// `x` and `bias` have the weight's dtype. An F32 `x` also goes with an F16 or BF16 weight and bias, and gives F32.
    pub fn linear(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        x.linear(&self.tensor, bias)
    }

    /// The rows at `indices`, as F32 of `[indices.., in]`: an embedding lookup. See [`Tensor::index_select`] for the indices.
    pub fn rows(&self, indices: &Tensor) -> Result<Tensor> {
        self.tensor.index_select(0, indices)?.cast(DType::F32)
    }

    /// The matrix as an F32 tensor, with exactly the values that the weight holds.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let (tensor, device) = (&self.tensor, self.device());
        let plain = device.unpack_weight("to_tensor", tensor.storage.buffer(Waiting::Allowed)?)?;
        let plain = plain.map(|buffer| Tensor::from_buffer(buffer, tensor.spec.clone(), device));
        plain.as_ref().unwrap_or(tensor).cast(DType::F32)?.eval()
    }

    /// `[out, in]`.
    pub fn shape(&self) -> [usize; 2] {
        [self.tensor.shape()[0], self.tensor.shape()[1]]
    }

    /// The type in which it holds its elements.
    pub fn dtype(&self) -> DType {
        self.tensor.dtype()
    }

    /// The memory that it takes on its device. A packed weight pads `out` to a multiple of 16.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Where it is.
    pub fn device(&self) -> &Device {
        self.tensor.device()
    }

    /// The same weight on `device`, in that device's form. It is not copied if it is there already.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        if self.device() == device {
            return device.check_alive().map(|()| self.clone());
        }
        Self::new(self.tensor.to_device(device)?)
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "Weight({:?}, {}, {} bytes on {})",
            self.shape(),
            self.dtype(),
            self.bytes,
            self.device().info().selector
        )
    }
}

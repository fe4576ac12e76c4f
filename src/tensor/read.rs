//! Reading tensors back, and moving them between devices.

use std::ops::Range;

use bytemuck::Pod;
use ndarray::{ArrayD, IxDyn};

use super::pending_chain::PendingChain;
use super::{Tensor, background};
use crate::device::{Download, Waiting};
use crate::error::{ensure, error};
use crate::{Device, Element, Result, Scalar};

const ASYNC: &str = "to_vec_async";

/// An asynchronous read in progress.
struct Reading {
    download: Download,
    /// Holding the tensor keeps its buffer from being reused or written. It is the last field, so that the device
    /// outlives the download.
    source: Tensor,
}

impl Reading {
    fn start<T: Element>(tensor: &Tensor) -> Result<Self> {
        tensor.expect_element::<T>(ASYNC)?;
        let (source, bytes) = tensor.in_row_major_order(ASYNC, Waiting::Never)?;
        let download = source.device().download(ASYNC, source.storage.buffer(Waiting::Never)?, bytes)?;
        Ok(Self { download, source })
    }

    fn finish<T: Pod>(self) -> Result<Vec<T>> {
        let mut values = self.source.device().room_for_read(ASYNC, self.source.spec.bytes())?;
        self.download.finish(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}

impl Tensor {
    /// The tensor, or a contiguous copy if it is not contiguous, and the range of bytes that its elements take in its
    /// buffer.
    fn in_row_major_order(&self, op: &str, waiting: Waiting) -> Result<(Tensor, Range<u64>)> {
        let source = match self.layout().is_contiguous() {
            true => self.clone(),
            false => PendingChain::copy(op, self, self.spec.shape(), waiting)?.run(self.device(), waiting)?,
        };
        let start = if source.is_empty() { 0 } else { source.layout().offset as u64 * source.dtype().size() as u64 };
        let bytes = start..start + source.spec.bytes();
        Ok((source, bytes))
    }

    fn expect_element<T: Element>(&self, op: &str) -> Result<()> {
        ensure!(
            self.dtype() == T::DTYPE,
            DType,
            "{op}: the tensor is {}, not {1}; ask for its own type, or cast first, as in `x.cast(DType::{1})`",
            self.dtype(),
            T::DTYPE
        );
        Ok(())
    }

    fn read_raw<T: Pod>(&self, op: &str) -> Result<Vec<T>> {
        let (source, bytes) = self.in_row_major_order(op, Waiting::Allowed)?;
        self.device().fetch(op, source.storage.buffer(Waiting::Allowed)?, bytes)
    }

    fn read<T: Element>(&self, op: &str) -> Result<Vec<T>> {
        self.expect_element::<T>(op)?;
        self.read_raw(op).map(T::from_raw)
    }

    /// The elements in row-major order. It waits for the device.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.read("to_vec")
    }

    /// As [`Self::to_vec`], on any executor and with no wait for the GPU. The read starts at this call.
    ///
    /// Deferred ops are launched first, so the call may compile a shader, and on the CPU it computes them. It waits for
    /// the GPU if memory runs out, in order to free the buffers that the device keeps for reuse.
    ///
    /// ```
    /// # use wgtensor::{DType, Device, Tensor};
    /// let ones = Tensor::ones([2], DType::U8, &Device::auto()?)?.to_vec_async::<u8>();
    /// assert_eq!(pollster::block_on(ones)?, [1, 1]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn to_vec_async<T: Element>(&self) -> impl Future<Output = Result<Vec<T>>> + Send + 'static + use<T> {
        let (tensor, may_wait) = (self.clone(), self.storage.may_fall_back() || self.device().waits_for_trace());
        let reading = background::start(may_wait, move || Reading::start::<T>(&tensor));
        async move {
            let mut reading = reading.await?;
            std::future::poll_fn(|context| reading.download.poll_ready(context)).await;
            reading.finish().map(T::from_raw)
        }
    }

    /// The one element of a tensor of any rank.
    pub fn to_scalar<T: Element>(&self) -> Result<T> {
        let refuse = || {
            error!(Shape, "to_scalar: the shape {:?} has {} elements, not 1; use `to_vec`", self.shape(), self.len())
        };
        if self.len() != 1 {
            return Err(refuse());
        }
        self.read("to_scalar")?.pop().ok_or_else(refuse)
    }

    /// The elements as an array of the same shape.
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        ArrayD::from_shape_vec(IxDyn(self.shape()), self.read("to_ndarray")?)
            .map_err(|cause| error!(Shape, "to_ndarray: ndarray refuses the shape {:?}", self.shape()).caused_by(cause))
    }

    /// The elements' little-endian bytes, in row-major order.
    pub(crate) fn to_bytes(&self) -> Result<Vec<u8>> {
        self.read_raw("read")
    }

    /// The elements of any dtype, exactly.
    pub(crate) fn to_scalars(&self) -> Result<impl Iterator<Item = Scalar> + use<>> {
        let (bytes, dtype) = (self.to_bytes()?, self.dtype());
        Ok((0..self.len()).map(move |index| Scalar::from_stored(&bytes[index * dtype.size()..][..dtype.size()], dtype)))
    }

    /// Copies the tensor to another device, through the host. If it is already on `device`, nothing is copied.
    pub fn to_device(&self, device: &Device) -> Result<Tensor> {
        if self.device() == device {
            return device.check_alive().map(|()| self.clone());
        }
        let op = "to_device";
        Tensor::upload(op, &self.read_raw(op)?, self.shape(), self.dtype(), device)
    }
}

//! Writing into part of a tensor.

use ndarray::SliceInfoElem;

use super::pending_chain::PendingChain;
use super::{Tensor, expect_device};
use crate::Result;
use crate::device::Waiting;
use crate::error::error;

const OP: &str = "assign";

impl Tensor {
    /// Writes `source`, broadcast as needed, into the part that [`ndarray::s!`] describes.
    ///
    /// It writes in place, unless this tensor is broadcast or something else holds its buffer: a clone, a view or a
    /// deferred op. Then it copies first, which [`Stats::copies_on_write`](crate::Stats::copies_on_write) counts.
    /// On an error the values are unchanged.
    ///
    /// ```
    /// use wgtensor::ndarray::s;
    /// use wgtensor::{DType, Device, Tensor};
    ///
    /// let device = Device::auto()?;
    /// let mut cache = Tensor::zeros([2, 3], DType::I32, &device)?;
    /// cache.assign(s![.., 1], &Tensor::from_slice(&[7, 8], [2], &device)?)?;
    /// assert_eq!(cache.to_vec::<i32>()?, [0, 7, 0, 0, 8, 0]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn assign(&mut self, slice: impl AsRef<[SliceInfoElem]>, source: &Tensor) -> Result<()> {
        expect_device(OP, self.device(), [source])?;
        source.spec.expect_dtype(OP, self.dtype())?;
        let shape = self.layout().slice(OP, slice.as_ref())?.shape;
        // As in NumPy, the source may have more axes than the part, if they lead and have size 1.
        let extra = source
            .shape()
            .iter()
            .take(source.rank().saturating_sub(shape.len()))
            .take_while(|&&size| size == 1)
            .count();
        let source = source.viewed(source.layout().select(extra..source.rank()));
        source.layout().broadcast_to(OP, &shape)?;
        let chain = PendingChain::copy(OP, &source, &shape, Waiting::Allowed)?;

        let device = self.device().clone();
        self.make_writable(OP, !self.layout().is_broadcast())?;
        let view = self.layout().slice(OP, slice.as_ref())?;
        let target = self.storage.exclusive().ok_or_else(|| error!(Kernel, "{OP}: a new copy is already shared"))?;
        chain.write_into(&device, target, view)
    }

    /// Copies the tensor into a dense buffer of its own, unless `layout_suits` and nothing else holds its buffer.
    pub(super) fn make_writable(&mut self, op: &str, layout_suits: bool) -> Result<()> {
        self.storage.buffer(Waiting::Allowed)?;
        if !layout_suits || self.storage.exclusive().is_none() {
            *self = self.copied(op)?;
            self.device().count_copy_on_write();
        }
        Ok(())
    }
}

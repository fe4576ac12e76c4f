//! Images of `[batch, channels, spatial..]` whose channels are last in memory, as the CPU's kernels prefer them.

use super::Tensor;
use crate::Result;
use crate::layout::channels_last;

impl Tensor {
    /// The image as `[batch, spatial.., channels]`, if its channels are adjacent.
    pub(super) fn with_channels_last(&self) -> Option<Tensor> {
        let is_adjacent = self.rank() > 2 && self.shape()[1] > 1 && self.layout().strides[1] == 1;
        (is_adjacent && !self.layout().is_contiguous()).then(|| self.by_pixel())
    }

    /// The inverse of [`Self::with_channels_last`].
    pub(super) fn with_channels_second(&self) -> Tensor {
        let last = self.rank() - 1;
        self.viewed(self.layout().select([0, last].into_iter().chain(1..last)))
    }

    /// The same image with its channels last in memory, and no gaps. It copies only if need be.
    pub(super) fn dense_by_pixel(&self) -> Result<Tensor> {
        Ok(self.by_pixel().contiguous()?.with_channels_second())
    }

    fn by_pixel(&self) -> Tensor {
        self.viewed(self.layout().select(channels_last(self.rank())))
    }
}

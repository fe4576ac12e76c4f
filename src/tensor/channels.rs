//! Views of channels-last images: `[batch, channels, spatial..]` tensors whose channels are innermost in memory, as
//! most convolutions' kernels prefer.

use super::Tensor;
use crate::Result;
use crate::layout::{Layout, channels_last};

impl Tensor {
    /// The image permuted to `[batch, spatial.., channels]`, if it is channels-last in memory.
    pub(super) fn with_channels_last(&self) -> Option<Tensor> {
        let is_adjacent = self.rank() > 2 && self.shape()[1] > 1 && self.layout().strides[1] == 1;
        (is_adjacent && !self.layout().is_contiguous()).then(|| self.by_pixel())
    }

    /// The inverse of [`Self::with_channels_last`].
    pub(super) fn with_channels_second(&self) -> Tensor {
        let last = self.rank() - 1;
        self.viewed(self.layout().select([0, last].into_iter().chain(1..last)))
    }

    /// The same image, dense and channels-last in memory. It copies only if the image is not so already.
    pub(super) fn to_channels_last(&self) -> Result<Tensor> {
        self.dense_in_order(&channels_last(self.rank()))
    }

    /// The same tensor with no gaps, and with its axes in memory in `order`, outermost first. It copies only if the
    /// tensor is not so already.
    pub(super) fn dense_in_order(&self, order: &[usize]) -> Result<Tensor> {
        let permuted = self.viewed(self.layout().select(order.iter().copied())).contiguous()?;
        let layout = Layout::dense_in_order(self.spec.shape().clone(), order);
        Ok(permuted.viewed(Layout { offset: permuted.layout().offset, ..layout }))
    }

    fn by_pixel(&self) -> Tensor {
        self.viewed(self.layout().select(channels_last(self.rank())))
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::check_close;
    use crate::{Attention, Conv, Device, Pool, Resize, Result, Tensor};

    /// Each takes an image of `[2, 32, 9, 8]` and filters of `[32, 32, 3, 3]`.
    const OPS: [fn(&Tensor, &Tensor) -> Result<Tensor>; 9] = [
        |x, filters| x.conv2d(filters, None, Conv::default().padding(1)),
        |x, filters| x.conv2d(&filters.flip(3)?.narrow(1, 0, 1)?, None, Conv::default().groups(32)),
        |x, filters| x.conv2d(&filters.narrow(0, 0, 2)?, None, Conv::default()),
        |x, filters| x.conv_transpose2d(filters, None, Conv::default().stride(2)),
        |x, _| x.max_pool2d(Pool::new(2)),
        |x, _| x.resize([5, 11], Resize::bilinear()),
        |x, _| x.relu()?.add(x),
        |x, _| Tensor::concat(&[x, x], 1),
        |x, _| x.transpose(1, 2).and_then(|heads| heads.attention(&heads, &heads, Attention::default())),
    ];

    #[test]
    fn the_shaders_give_a_result_the_layout_that_the_tuned_paths_give_it() -> Result<()> {
        let devices = [Device::builder(), Device::builder().tuned(false), Device::builder().checked(true)];
        let devices = devices.map(|builder| builder.open("cpu").unwrap());
        let mut other_than_row_major = 0;
        for (op, is_channels_last) in OPS.into_iter().flat_map(|op| [(op, false), (op, true)]) {
            let [tuned, untuned, checked] = devices.each_ref().map(|device| {
                let x = Tensor::randn([2, 32, 9, 8], 1, device)?;
                let x = if is_channels_last { x.to_channels_last()? } else { x };
                op(&x, &Tensor::randn([32, 32, 3, 3], 2, device)?)
            });
            let tuned = tuned?;
            for by_shaders in [untuned?, checked?] {
                assert_eq!(by_shaders.layout(), tuned.layout());
                check_close(&by_shaders, &tuned, 1e-4, 1e-3)?;
            }
            other_than_row_major += usize::from(!tuned.layout().is_contiguous());
        }
        assert!(other_than_row_major >= OPS.len(), "only {other_than_row_major} results had another order");
        Ok(())
    }
}

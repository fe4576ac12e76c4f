//! Pooling, and its options.

use arrayvec::ArrayVec;

use super::{PerAxis, Tensor, run};
use crate::Result;
use crate::error::ensure;
use crate::op::{self, Pooling, WindowAxis};

/// The options of the pooling ops, as in `Pool::new(3).stride(2).padding(1)`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Pool {
    kernel: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    ceil_mode: bool,
    count_padding: bool,
}

impl Pool {
    /// Windows of this size, which by default do not overlap and have no padding.
    pub fn new(kernel: impl Into<PerAxis>) -> Self {
        let kernel = kernel.into();
        Self { stride: kernel.clone(), kernel, padding: 0.into(), ceil_mode: false, count_padding: true }
    }

    /// The step from one window to the next. The default is the window's size.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// The positions added on both sides of an axis, up to half the window. The default is 0.
    pub fn padding(self, padding: impl Into<PerAxis>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// Whether a last window that overhangs the end is kept. By default it is not.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Whether an average counts the padding as zeros. By default it does.
    pub fn count_padding(self, count_padding: bool) -> Self {
        Self { count_padding, ..self }
    }
}

impl Tensor {
    /// The greatest element of each window over `[batch, channels, height, width]`. NaN passes through.
    ///
    /// As with the other pools and [`Self::resize`], channels that are last in memory stay last.
    ///
    /// ```
    /// # use wgtensor::{Device, Pool, Tensor};
    /// let image = Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 6.0], [1, 1, 2, 2], &Device::auto()?)?;
    /// assert_eq!(image.max_pool2d(Pool::new(2))?.to_scalar::<f32>()?, 6.0);
    /// assert_eq!(image.avg_pool2d(Pool::new(2))?.to_scalar::<f32>()?, 3.0);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn max_pool2d(&self, options: Pool) -> Result<Tensor> {
        self.pool2d("max_pool2d", Pooling::Max, options)
    }

    /// The mean of each window over `[batch, channels, height, width]`.
    pub fn avg_pool2d(&self, options: Pool) -> Result<Tensor> {
        self.pool2d("avg_pool2d", Pooling::Average { count_padding: options.count_padding }, options)
    }

    fn pool2d(&self, name: &'static str, pooling: Pooling, options: Pool) -> Result<Tensor> {
        ensure!(self.rank() == 4, Shape, "{name}: needs [batch, channels, height, width], not {:?}", self.shape());
        let kernel = options.kernel.resolve(name, "window", 2)?;
        let stride = options.stride.resolve(name, "stride", 2)?;
        let padding = options.padding.resolve(name, "padding", 2)?;
        ensure!(
            kernel.iter().zip(&padding).all(|(&kernel, &padding)| kernel > 0 && padding <= kernel / 2),
            InvalidArgument,
            "{name}: the window {kernel:?} must be at least 1, and the padding {padding:?} at most half of it"
        );
        let geometry = |axis: usize| WindowAxis {
            kernel: kernel[axis],
            stride: stride[axis],
            dilation: 1,
            padding: [padding[axis]; 2],
        };
        self.pool(name, [geometry(0), geometry(1)], pooling, options.ceil_mode)
    }

    /// Pooling over 1 to 3 axes, with dilation and with padding for each side.
    pub(crate) fn pool(
        &self,
        name: &'static str,
        window_axes: impl AsRef<[WindowAxis]>,
        pooling: Pooling,
        ceil_mode: bool,
    ) -> Result<Tensor> {
        let window_axes: ArrayVec<WindowAxis, 3> = window_axes.as_ref().iter().copied().collect();
        let op = op::Pool { window_axes: window_axes.clone(), pooling }.into_op(name, &self.spec, ceil_mode)?;
        let Some(pixels) = self.with_channels_last().filter(|_| window_axes.len() < 3) else {
            return run(op, &[self]);
        };
        // Treating the channels as one more spatial axis, with a window of size 1, keeps them last in the result.
        let (pixels, window_axes) =
            (pixels.unsqueeze(1)?, window_axes.into_iter().chain([WindowAxis::STILL]).collect());
        let op = op::Pool { window_axes, pooling }.into_op(name, &pixels.spec, ceil_mode)?;
        Ok(run(op, &[&pixels])?.squeeze(1)?.with_channels_second())
    }
}

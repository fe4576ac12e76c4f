//! softmax and log_softmax. An axis of up to [`MAX_LINE`] elements uses the softmax op, and a longer one is composed of
//! reductions.

use super::{Tensor, run};
use crate::layout::resolve_axis;
use crate::op::{MAX_LINE, Softmax};
use crate::{Axes, Result};

impl Tensor {
    /// `exp(x)` over its sum along an axis, with no overflow on the way.
    ///
    /// ```
    /// # use wgtensor::{Device, Tensor};
    /// let x = Tensor::from_slice(&[1000.0_f32, 1000.0, f32::NEG_INFINITY], [3], &Device::auto()?)?;
    /// assert_eq!(x.softmax(-1)?.to_vec::<f32>()?, [0.5, 0.5, 0.0]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn softmax(&self, axis: isize) -> Result<Tensor> {
        self.softmax_or_log("softmax", axis, false)
    }

    /// The logarithm of [`Self::softmax`], which stays accurate where that is tiny.
    pub fn log_softmax(&self, axis: isize) -> Result<Tensor> {
        self.softmax_or_log("log_softmax", axis, true)
    }

    fn softmax_or_log(&self, name: &'static str, axis: isize, log: bool) -> Result<Tensor> {
        self.spec.expect_float(name)?;
        let resolved = resolve_axis(name, axis, self.shape())?;
        if self.shape()[resolved] <= MAX_LINE {
            return run(Softmax { axis: resolved, log }.into_op(name, &self.spec), &[self]);
        }
        let shifted = self.widened()?.sub(self.max(Axes::keep(axis))?.widened()?)?;
        let powers = shifted.exp()?;
        let sum = powers.sum(Axes::keep(axis))?;
        if log { shifted.sub(sum.log()?) } else { powers.div(sum) }?.cast(self.dtype())
    }
}

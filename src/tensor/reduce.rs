//! Reductions.

use super::{Tensor, run};
use crate::op::{Reduce, Reduction};
use crate::{Axes, Result};

impl Tensor {
    /// The sum, taken pairwise. That of Bool, U8 or I8 is I64.
    ///
    /// ```
    /// use wgtensor::{Axes, Device, Tensor};
    ///
    /// let x = Tensor::from_slice(&[1.0_f32, 5.0, 3.0, 4.0], [2, 2], &Device::auto()?)?;
    /// assert_eq!(x.sum(..)?.to_scalar::<f32>()?, 13.0);
    /// assert_eq!(x.max(Axes::keep(-1))?.shape(), [2, 1]);
    /// assert_eq!(x.argmax(0)?.to_vec::<u32>()?, [1, 0]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn sum(&self, axes: impl Into<Axes>) -> Result<Tensor> {
        self.reduce("sum", Reduction::Sum, &axes.into())
    }

    /// The mean of floats. That of nothing is NaN.
    pub fn mean(&self, axes: impl Into<Axes>) -> Result<Tensor> {
        self.reduce("mean", Reduction::Mean, &axes.into())
    }

    /// The product. That of Bool, U8 or I8 is I64.
    pub fn prod(&self, axes: impl Into<Axes>) -> Result<Tensor> {
        self.reduce("prod", Reduction::Prod, &axes.into())
    }

    /// The least element. NaN passes through.
    pub fn min(&self, axes: impl Into<Axes>) -> Result<Tensor> {
        self.reduce("min", Reduction::Min, &axes.into())
    }

    /// The greatest element. NaN passes through.
    pub fn max(&self, axes: impl Into<Axes>) -> Result<Tensor> {
        self.reduce("max", Reduction::Max, &axes.into())
    }

    /// Whether any element is not zero.
    pub fn any(&self, axes: impl Into<Axes>) -> Result<Tensor> {
        self.reduce("any", Reduction::Any, &axes.into())
    }

    /// Whether no element is zero.
    pub fn all(&self, axes: impl Into<Axes>) -> Result<Tensor> {
        self.reduce("all", Reduction::All, &axes.into())
    }

    /// The position of the greatest element, as U32. NaN wins, and a tie goes to the first.
    pub fn argmax(&self, axis: isize) -> Result<Tensor> {
        self.reduce("argmax", Reduction::ArgMax, &axis.into())
    }

    /// The position of the least element, as U32. NaN wins, and a tie goes to the first.
    pub fn argmin(&self, axis: isize) -> Result<Tensor> {
        self.reduce("argmin", Reduction::ArgMin, &axis.into())
    }

    /// `log(sum(exp(x)))`, with no overflow on the way.
    pub fn logsumexp(&self, axes: impl Into<Axes>) -> Result<Tensor> {
        let (op, axes) = ("logsumexp", axes.into());
        self.spec.expect_float(op)?;
        let shape = axes.resolve(op, self.shape())?.reduce(self.shape());
        if self.is_empty() {
            return Self::filled(op, &shape, f64::NEG_INFINITY.into(), self.dtype(), self.device());
        }
        let kept = Axes::keep(axes);
        let greatest = self.max(kept.clone())?.widened()?;
        let shift = greatest.is_inf()?.where_cond(0, &greatest)?;
        self.widened()?.sub(&shift)?.exp()?.sum(kept)?.log()?.add(shift)?.cast(self.dtype())?.reshape(shape)
    }

    /// The variance of floats: the squared distances from the mean, over their count less `correction`.
    pub fn var(&self, axes: impl Into<Axes>, correction: usize) -> Result<Tensor> {
        let (op, axes) = ("var", axes.into());
        self.spec.expect_float(op)?;
        let reduced = axes.resolve(op, self.shape())?;
        let count: usize =
            (0..self.rank()).filter(|&axis| reduced.contains(axis)).map(|axis| self.shape()[axis]).product();
        let centred = self.centred(&axes)?;
        centred.mul(&centred)?.sum(axes)?.div(count.saturating_sub(correction))?.cast(self.dtype())
    }

    /// The widened values less their mean. A second pass takes off the rounding error of the first mean.
    pub(super) fn centred(&self, axes: &Axes) -> Result<Tensor> {
        let less_mean = |x: Tensor| x.sub(x.mean(Axes::keep(axes.clone()))?);
        less_mean(less_mean(self.widened()?)?)
    }

    /// The values in the dtype that they are computed in, so that a composed op rounds only once.
    pub(crate) fn widened(&self) -> Result<Tensor> {
        self.cast(self.dtype().widened())
    }

    fn reduce(&self, name: &'static str, reduction: Reduction, axes: &Axes) -> Result<Tensor> {
        let op = Reduce::op(name, reduction, &self.spec, axes)?;
        match (reduction.of_nothing(), &op.outputs[0]) {
            (Some(value), output) if self.is_empty() => {
                Self::filled(name, output.shape(), value.into(), output.dtype, self.device())
            }
            _ => run(op, &[self]),
        }
    }
}

//! Reductions along a set of axes, and the statistics that are built on them.

use super::{Tensor, run};
use crate::op::{Reduce, Reduction, Statistic, Summary};
use crate::{Axes, Result};

impl Tensor {
    /// The sum, taken pairwise. For Bool, U8 and I8 the result is I64.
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

    /// The mean of floats. The mean of no elements is NaN.
    pub fn mean(&self, axes: impl Into<Axes>) -> Result<Tensor> {
        self.reduce("mean", Reduction::Mean, &axes.into())
    }

    /// The product. For Bool, U8 and I8 the result is I64.
    pub fn prod(&self, axes: impl Into<Axes>) -> Result<Tensor> {
        self.reduce("prod", Reduction::Prod, &axes.into())
    }

    /// The least element, or NaN if any element is NaN.
    pub fn min(&self, axes: impl Into<Axes>) -> Result<Tensor> {
        self.reduce("min", Reduction::Min, &axes.into())
    }

    /// The greatest element, or NaN if any element is NaN.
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
        self.summary("logsumexp", &axes.into(), f64::NEG_INFINITY, |_| Statistic::LogSumExp)
    }

    /// The variance of floats: the sum of the squared distances from the mean, divided by their count minus
    /// `correction`.
    pub fn var(&self, axes: impl Into<Axes>, correction: usize) -> Result<Tensor> {
        self.summary("var", &axes.into(), f64::NAN, |count| Statistic::Variance {
            divisor: count.saturating_sub(correction),
        })
    }

    /// Runs a [`Summary`], or gives `of_empty` for an empty tensor. `statistic` is given the number of elements behind
    /// each result.
    fn summary(
        &self,
        op: &'static str,
        axes: &Axes,
        of_empty: f64,
        statistic: impl Fn(usize) -> Statistic,
    ) -> Result<Tensor> {
        self.spec.expect_float(op)?;
        let axes = axes.resolve(op, self.shape())?;
        let shape = axes.reduce(self.shape());
        if self.is_empty() {
            return Self::filled(op, &shape, of_empty.into(), self.dtype(), self.device());
        }
        let statistic = statistic(self.len() / shape.iter().product::<usize>());
        run(Summary { statistic, axes }.into_op(op, &self.spec, self.dtype()), &[self])
    }

    /// The widened values minus their mean. A second pass subtracts the rounding error of the first mean.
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
        match (reduction.of_empty(), &op.outputs[0]) {
            (Some(value), output) if self.is_empty() => {
                Self::filled(name, output.shape(), value.into(), output.dtype, self.device())
            }
            _ => run(op, &[self]),
        }
    }
}

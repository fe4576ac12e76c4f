//! Layer, RMS, batch and group normalisation. Rows of up to [`MAX_LINE`] elements use the norm op, and the other cases
//! are composed of reductions and elementwise ops.

use arrayvec::ArrayVec;

use super::{Tensor, expect_device, run};
use crate::error::ensure;
use crate::layout::Shape;
use crate::op::{MAX_LINE, Norm, Reduce, Reduction, Statistic, Summary};
use crate::{Axes, DType, Result};

impl Tensor {
    /// Brings the trailing axes that `weight` has to mean 0 and variance 1, then scales by `weight` and adds `bias`.
    ///
    /// ```
    /// # use wgtensor::{DType, Device, Tensor, testing::check_close};
    /// let device = Device::auto()?;
    /// let x = Tensor::from_slice(&[10.0_f32, 30.0], [1, 2], &device)?;
    /// let y = x.layer_norm(&Tensor::ones([2], DType::F32, &device)?, None, 1e-5)?;
    /// check_close(&y, &Tensor::from_slice(&[-1.0_f32, 1.0], [1, 2], &device)?, 1e-5, 0.0)?;
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn layer_norm(&self, weight: &Tensor, bias: Option<&Tensor>, eps: f64) -> Result<Tensor> {
        let affine: ArrayVec<&Tensor, 2> = [weight].into_iter().chain(bias).collect();
        self.normalize_trailing("layer_norm", Norm { centred: true, eps }, &affine)
    }

    /// Divides the trailing axes that `weight` has by their root mean square, then scales by `weight`.
    pub fn rms_norm(&self, weight: &Tensor, eps: f64) -> Result<Tensor> {
        self.normalize_trailing("rms_norm", Norm { centred: false, eps }, &[weight])
    }

    /// Normalises each channel of `[batch, channels, ..]` by its running `mean` and `var`, as at inference.
    pub fn batch_norm(&self, mean: &Tensor, var: &Tensor, weight: &Tensor, bias: &Tensor, eps: f64) -> Result<Tensor> {
        let [mean, var, weight, bias] = self.per_channel("batch_norm", [mean, var, weight, bias], eps)?;
        let scale = var.add(eps)?.rsqrt()?.mul(weight)?;
        self.widened()?.sub(mean)?.mul(scale)?.add(bias)?.cast(self.dtype())
    }

    /// Brings each of `groups` groups of the channels of `[batch, channels, ..]` to mean 0 and variance 1,
    /// then scales each channel by `weight` and adds `bias`.
    pub fn group_norm(&self, groups: usize, weight: &Tensor, bias: &Tensor, eps: f64) -> Result<Tensor> {
        let op = "group_norm";
        let [weight, bias] = self.per_channel(op, [weight, bias], eps)?;
        let (batch, channels) = (self.shape()[0], self.shape()[1]);
        ensure!(groups > 0, InvalidArgument, "{op}: there must be at least 1 group, not 0");
        ensure!(
            channels.is_multiple_of(groups),
            Shape,
            "{op}: the {channels} channels of {:?} do not divide into {groups} groups",
            self.shape()
        );
        let len = self.shape()[1..].iter().product::<usize>() / groups;
        if !self.is_empty() && self.rank() > 2 && (len > MAX_LINE || self.with_channels_last().is_some()) {
            let [mean, var] = self.group_moments(op, groups)?;
            let scale = var.add(eps)?.rsqrt()?.mul(weight)?;
            return self.widened()?.sub(mean)?.mul(scale)?.add(bias)?.cast(self.dtype());
        }
        let rows = self.reshape([batch, groups, len])?;
        let normal = rows.normalize_rows(op, Norm { centred: true, eps }, &[], self.dtype().widened())?;
        normal.reshape(self.shape())?.mul(weight)?.add(bias)?.cast(self.dtype())
    }

    /// The widened mean and variance of each channel's group, shaped to broadcast. They are combined from the moments
    /// of the single channels, which can be computed in any layout without a copy.
    fn group_moments(&self, op: &'static str, groups: usize) -> Result<[Tensor; 2]> {
        let axes = Axes::keep(Vec::from_iter(2..self.rank() as isize)).resolve(op, self.shape())?;
        let (shape, dtype) = (axes.reduce(self.shape()), self.dtype().widened());
        let grouped = [shape[0], groups, shape[1] / groups];
        let statistic = Statistic::Variance { divisor: self.shape()[2..].iter().product() };
        let means = run(Reduce { reduction: Reduction::Mean, axes }.into_op(op, &self.spec, dtype), &[self])?;
        let vars = run(Summary { statistic, axes }.into_op(op, &self.spec, dtype), &[self])?;
        let (means, vars) = (means.reshape(grouped)?, vars.reshape(grouped)?);
        let var = vars.mean(Axes::keep(2))?.add(means.var(Axes::keep(2), 0)?)?;
        let for_each_channel = |moment: Tensor| moment.broadcast_to(grouped)?.reshape(&shape);
        Ok([for_each_channel(means.mean(Axes::keep(2))?)?, for_each_channel(var)?])
    }

    fn check_norm(&self, op: &str, parameters: &[&Tensor], eps: f64) -> Result<()> {
        self.spec.expect_float(op)?;
        expect_device(op, self.device(), parameters.iter().copied())?;
        ensure!(
            eps >= 0.0 && eps.is_finite(),
            InvalidArgument,
            "{op}: eps must be a finite number from 0 up, not {eps}"
        );
        parameters.iter().try_for_each(|parameter| parameter.spec.expect_dtype(op, self.dtype()))
    }

    /// Checks parameters that have one value for each channel, and gives them widened and ready to broadcast.
    fn per_channel<const N: usize>(&self, op: &str, parameters: [&Tensor; N], eps: f64) -> Result<[Tensor; N]> {
        self.check_norm(op, &parameters, eps)?;
        ensure!(self.rank() >= 2, Shape, "{op}: needs [batch, channels, ..], not {:?}", self.shape());
        let mut shape = Shape::from_iter(std::iter::repeat_n(1, self.rank() - 1));
        shape[0] = self.shape()[1];
        let mut parameters = parameters.map(Tensor::clone);
        for parameter in &mut parameters {
            let given = parameter.shape();
            ensure!(
                given == &shape[..1],
                Shape,
                "{op}: each parameter must be [{}], as {:?} has channels, not {given:?}",
                shape[0],
                self.shape()
            );
            *parameter = parameter.reshape(&shape)?.widened()?;
        }
        Ok(parameters)
    }

    /// Normalises the trailing axes that the weight has. `affine` is the weight, and then the bias if any.
    fn normalize_trailing(&self, op: &'static str, norm: Norm, affine: &[&Tensor]) -> Result<Tensor> {
        self.check_norm(op, affine, norm.eps)?;
        let trailing = affine[0].shape();
        ensure!(
            !trailing.is_empty() && self.shape().ends_with(trailing),
            Shape,
            "{op}: the weight's shape {trailing:?} must be the last axes of {:?}",
            self.shape()
        );
        let bias = affine[affine.len() - 1].shape();
        ensure!(bias == trailing, Shape, "{op}: the bias must have the weight's shape {trailing:?}, not {bias:?}");
        let len = affine[0].len();
        let leading = &self.shape()[..self.rank() - trailing.len()];
        let rows = self.reshape(leading.iter().copied().chain([len]).collect::<Shape>())?;
        let affine = affine.iter().map(|parameter| parameter.reshape([len])).collect::<Result<ArrayVec<_, 2>>>()?;
        rows.normalize_rows(op, norm, &affine, self.dtype())?.reshape(self.shape())
    }

    fn normalize_rows(&self, op: &'static str, norm: Norm, affine: &[Tensor], dtype: DType) -> Result<Tensor> {
        if self.shape()[self.rank() - 1] <= MAX_LINE {
            let inputs: ArrayVec<&Tensor, 3> = [self].into_iter().chain(affine).collect();
            let specs: ArrayVec<_, 3> = inputs.iter().map(|input| &input.spec).collect();
            return run(norm.into_op(op, &specs, dtype), &inputs);
        }
        let x = if norm.centred { self.centred(&Axes::from(-1))? } else { self.widened()? };
        let mut result = x.mul(x.mul(&x)?.mean(Axes::keep(-1))?.add(norm.eps)?.rsqrt()?)?;
        if let Some(weight) = affine.first() {
            result = result.mul(weight.widened()?)?;
        }
        if let Some(bias) = affine.get(1) {
            result = result.add(bias.widened()?)?;
        }
        result.cast(dtype)
    }
}

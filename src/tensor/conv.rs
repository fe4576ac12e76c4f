//! Convolution, and its options.

use arrayvec::ArrayVec;

use super::{Tensor, run};
use crate::Result;
use crate::error::{ensure, error};
use crate::layout::Shape;
use crate::op::{self, Epilogue, WindowAxis};

/// An option of [`Conv`] or [`Pool`](crate::Pool): one number for every spatial axis, or an array with one for each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PerAxis(Numbers);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Numbers {
    All(usize),
    Each(ArrayVec<usize, 3>),
    /// More numbers than any op has axes. They are kept for the error message.
    TooMany(Vec<usize>),
}

impl From<usize> for PerAxis {
    fn from(number: usize) -> Self {
        Self(Numbers::All(number))
    }
}

impl<const N: usize> From<[usize; N]> for PerAxis {
    fn from(numbers: [usize; N]) -> Self {
        Self(ArrayVec::try_from(&numbers[..]).map_or_else(|_| Numbers::TooMany(numbers.into()), Numbers::Each))
    }
}

impl PerAxis {
    pub(super) fn resolve(&self, op: &str, option: &str, axes: usize) -> Result<ArrayVec<usize, 3>> {
        let numbers = match &self.0 {
            Numbers::All(number) => return Ok((0..axes).map(|_| *number).collect()),
            Numbers::Each(numbers) if numbers.len() == axes => return Ok(numbers.clone()),
            Numbers::Each(numbers) => &numbers[..],
            Numbers::TooMany(numbers) => numbers,
        };
        Err(error!(InvalidArgument, "{op}: the {option} {numbers:?} must be one number, or an array of {axes}"))
    }
}

/// The options of the convolutions, as in `Conv::default().stride(2).padding([1, 3])`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Conv {
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    output_padding: PerAxis,
    groups: usize,
}

impl Default for Conv {
    fn default() -> Self {
        Self { stride: 1.into(), padding: 0.into(), dilation: 1.into(), output_padding: 0.into(), groups: 1 }
    }
}

impl Conv {
    /// The step from one window to the next. The default is 1.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// The zeros added on both sides of an axis or, for a transposed convolution, the positions cut from both sides of
    /// the output. The default is 0.
    pub fn padding(self, padding: impl Into<PerAxis>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// The step from one tap of the kernel to the next. The default is 1.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// The number of independent groups that the channels are divided into. The default is 1.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// For a transposed convolution, the positions added at the end of an axis. The default is 0.
    pub fn output_padding(self, padding: impl Into<PerAxis>) -> Self {
        Self { output_padding: padding.into(), ..self }
    }
}

impl Tensor {
    /// Convolves `[batch, in, length]` with a `weight` of `[out, in / groups, kernel]`.
    pub fn conv1d(&self, weight: &Tensor, bias: Option<&Tensor>, options: Conv) -> Result<Tensor> {
        self.convolve("conv1d", 1, false, weight, bias, options)
    }

    /// Convolves `[batch, in, height, width]` with a `weight` of `[out, in / groups, height, width]`.
    ///
    /// ```
    /// # use wgtensor::{Conv, DType, Device, Tensor};
    /// let image = Tensor::ones([1, 1, 3, 3], DType::F32, &Device::auto()?)?;
    /// let corners = image.conv2d(&image, None, Conv::default().padding(1).stride(2))?;
    /// assert_eq!(corners.to_vec::<f32>()?, [4.0; 4]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn conv2d(&self, weight: &Tensor, bias: Option<&Tensor>, options: Conv) -> Result<Tensor> {
        self.convolve("conv2d", 2, false, weight, bias, options)
    }

    /// The transposed convolution of `[batch, in, length]` with a `weight` of `[in, out / groups, kernel]`.
    pub fn conv_transpose1d(&self, weight: &Tensor, bias: Option<&Tensor>, options: Conv) -> Result<Tensor> {
        self.convolve("conv_transpose1d", 1, true, weight, bias, options)
    }

    /// The transposed convolution of `[batch, in, height, width]` with a `weight` of `[in, out / groups, height, width]`.
    pub fn conv_transpose2d(&self, weight: &Tensor, bias: Option<&Tensor>, options: Conv) -> Result<Tensor> {
        self.convolve("conv_transpose2d", 2, true, weight, bias, options)
    }

    fn convolve(
        &self,
        name: &'static str,
        axes: usize,
        transposed: bool,
        weight: &Tensor,
        bias: Option<&Tensor>,
        options: Conv,
    ) -> Result<Tensor> {
        let (input, filters, groups) = (self.shape(), weight.shape(), options.groups);
        ensure!(groups > 0, InvalidArgument, "{name}: there must be at least 1 group, not 0");
        let fits = input.len() == axes + 2
            && filters.len() == axes + 2
            && filters[0].is_multiple_of(groups)
            && Some(input[1]) == if transposed { Some(filters[0]) } else { filters[1].checked_mul(groups) };
        ensure!(
            fits,
            Shape,
            "{name}: the weight {filters:?} does not fit the input {input:?} with groups = {groups}; they must have rank {}, \
             as [{}, kernel..] and [batch, in, ..], and the groups must divide both `in` and `out`",
            axes + 2,
            if transposed { "in, out / groups" } else { "out, in / groups" }
        );
        let stride = options.stride.resolve(name, "stride", axes)?;
        let padding = options.padding.resolve(name, "padding", axes)?;
        let dilation = options.dilation.resolve(name, "dilation", axes)?;
        let extra = options.output_padding.resolve(name, "output_padding", axes)?;
        ensure!(
            transposed || extra.iter().all(|&extra| extra == 0),
            InvalidArgument,
            "{name}: the output_padding {extra:?} is only for transposed convolutions; leave it 0"
        );
        let geometry = |axis: usize| WindowAxis {
            kernel: filters[2 + axis],
            stride: stride[axis],
            dilation: dilation[axis],
            padding: [padding[axis]; 2],
        };
        let window: ArrayVec<_, 3> = (0..axes).map(geometry).collect();
        let epilogue = Epilogue { bias, ..Epilogue::NONE };
        self.conv_general(name, weight, window, groups, transposed.then_some(&extra), epilogue)
    }

    /// A convolution over 1 to 3 axes, with separate padding for each side. It is transposed if there is an
    /// `output_padding`.
    pub(crate) fn conv_general(
        &self,
        name: &'static str,
        weight: &Tensor,
        window: impl AsRef<[WindowAxis]>,
        groups: usize,
        output_padding: Option<&[usize]>,
        epilogue: Epilogue<&Tensor>,
    ) -> Result<Tensor> {
        let mut weight = weight.clone();
        if let (Some(_), [inputs, outputs, kernel @ ..]) = (output_padding, &weight.spec.shape().clone()[..]) {
            let with_kernel = |sizes: &[usize]| sizes.iter().chain(kernel).copied().collect::<Shape>();
            let swapped = weight.reshape(with_kernel(&[groups, inputs / groups, *outputs]))?.transpose(1, 2)?;
            weight = swapped.reshape(with_kernel(&[groups * outputs, inputs / groups]))?;
        }
        let epilogue_specs = epilogue.map(|operand| &operand.spec);
        let mut op =
            op::Conv::op(name, [&self.spec, &weight.spec], window.as_ref(), groups, output_padding, epilogue_specs)?;
        let residual = if self.device().prefers_channels_last(&op) {
            op::Conv::put_channels_last(&mut op);
            epilogue.residual.map(Tensor::to_channels_last)
        } else {
            weight = weight.contiguous()?;
            epilogue.residual.map(Tensor::contiguous)
        };
        let residual = residual.transpose()?;
        let inputs: ArrayVec<&Tensor, 4> = [self, &weight].into_iter().chain(epilogue.bias).chain(&residual).collect();
        op.inputs.iter_mut().zip(&inputs).for_each(|(spec, input)| spec.clone_from(&input.spec));
        run(op, &inputs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Device};

    /// An op that falls back from a GPU may be channels-last where the CPU would not choose that, because its kernel
    /// would pad the input to a huge size.
    #[test]
    fn the_cpu_computes_a_channels_last_result_that_it_would_not_choose() -> Result<()> {
        let x = Tensor::ones([8, 8, 3, 3], DType::F32, &Device::cpu())?;
        let axis = WindowAxis { kernel: 3, stride: 1, dilation: 1 << 20, padding: [1 << 20; 2] };
        let mut op = op::Conv::op("conv2d", [&x.spec; 2], &[axis; 2], 1, None, Epilogue::NONE)?;
        assert!(!x.device().prefers_channels_last(&op));
        op::Conv::put_channels_last(&mut op);
        assert_eq!(run(op, &[&x, &x])?.to_vec::<f32>()?, [8.0; 8 * 8 * 3 * 3]);
        Ok(())
    }
}

//! Fourier transforms. A complex number is a last axis of 2: its real part, and then its imaginary part.

use super::{Tensor, expect_device, run};
use crate::Result;
use crate::error::ensure;
use crate::layout::{Layout, checked_shape};
use crate::op::Fft;

impl Tensor {
    /// The discrete Fourier transform of complex lines, `[.., n, 2]`. Any length works.
    pub fn fft(&self) -> Result<Tensor> {
        self.transform("fft", Fft { len: self.complex_len("fft")?, is_inverse: false, is_real: false })
    }

    /// The inverse of [`Self::fft`]. It divides by the length.
    pub fn ifft(&self) -> Result<Tensor> {
        self.transform("ifft", Fft { len: self.complex_len("ifft")?, is_inverse: true, is_real: false })
    }

    /// The transform of real lines, from `[.., n]` to the frequencies that are not negative, `[.., n / 2 + 1, 2]`.
    ///
    /// ```
    /// # use wgtensor::{Device, Tensor, testing::check_close};
    /// let device = Device::auto()?;
    /// let signal = Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 4.0], [4], &device)?;
    /// let spectrum = Tensor::from_slice(&[10.0_f32, 0.0, -2.0, 2.0, -2.0, 0.0], [3, 2], &device)?;
    /// check_close(&signal.rfft()?, &spectrum, 0.0, 1e-5)?;
    /// check_close(&spectrum.irfft(4)?, &signal, 0.0, 1e-5)?;
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn rfft(&self) -> Result<Tensor> {
        self.transform("rfft", Fft { len: self.real_len("rfft")?, is_inverse: false, is_real: true })
    }

    /// The inverse of [`Self::rfft`], from `[.., len / 2 + 1, 2]` to `[.., len]`.
    ///
    /// It ignores the imaginary parts that a real signal cannot have: the first, and the last if `len` is even.
    pub fn irfft(&self, len: usize) -> Result<Tensor> {
        self.transform("irfft", Fft { len, is_inverse: true, is_real: true })
    }

    /// The short-time Fourier transform, from `[.., samples]` to `[.., frames, window / 2 + 1, 2]`.
    ///
    /// A frame starts every `step` samples, and is multiplied by `window`. The signal is not padded, so the last frame
    /// is the last that fits whole.
    pub fn stft(&self, window: &Tensor, step: usize) -> Result<Tensor> {
        let op = "stft";
        self.spec.expect_float(op)?;
        expect_device(op, self.device(), [window])?;
        window.spec.expect_dtype(op, self.dtype())?;
        ensure!(window.rank() == 1, Shape, "{op}: the window must be a vector, not {:?}", window.shape());
        let frames = self.frames(op, window.len(), step)?;
        // Broadcasting before widening lets the cast join the chain.
        let windowed = frames.widened()?.mul(window.broadcast_to(frames.shape())?.widened()?)?;
        windowed.transform(op, Fft { len: window.len(), is_inverse: false, is_real: true })?.cast(self.dtype())
    }

    /// A view of the last axis as `[frames, len]`, with a frame every `step` elements.
    pub(crate) fn frames(&self, op: &str, len: usize, step: usize) -> Result<Tensor> {
        let samples = self.real_len(op)?;
        ensure!(step > 0, InvalidArgument, "{op}: the step must be at least 1, not 0");
        ensure!(
            (1..=samples).contains(&len),
            Shape,
            "{op}: a window of {len} does not fit {samples} samples; pad them"
        );
        let (last, count) = (self.rank() - 1, (samples - len) / step + 1);
        let shape = checked_shape(op, &[&self.shape()[..last], &[count, len]].concat())?;
        let mut layout = Layout { shape, ..self.layout().clone() };
        layout.strides.insert(last, layout.strides[last] * step.min(samples) as isize);
        Ok(self.viewed(layout))
    }

    fn real_len(&self, op: &str) -> Result<usize> {
        ensure!(self.rank() > 0, Shape, "{op}: it needs at least one axis, not the shape []");
        Ok(self.shape()[self.rank() - 1])
    }

    fn complex_len(&self, op: &str) -> Result<usize> {
        let shape = self.shape();
        ensure!(
            matches!(shape, [.., _, 2]),
            Shape,
            "{op}: complex lines are [.., length, 2], not {shape:?}; for real ones, use `rfft`"
        );
        Ok(shape[shape.len() - 2])
    }

    fn transform(&self, op: &'static str, family: Fft) -> Result<Tensor> {
        self.spec.expect_float(op)?;
        let x = self.widened()?;
        run(family.into_op(op, &x.spec)?, &[&x])?.cast(self.dtype())
    }
}

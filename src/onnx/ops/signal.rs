//! Signal processing: Fourier transforms, windows and the mel filter bank. The last two are computed on the host, in f64.

use std::f64::consts::TAU;

use super::arguments::{axis_among, expect_shape, size_from};
use super::{DtypeRule, Operator, SAME, Schema};
use crate::error::ensure;
use crate::onnx::attributes::Attributes;
use crate::{DType, Device, PadMode, Result, Tensor};

const ASKED: DtypeRule = |node, _| node.attribute("output_datatype").or(Some(DType::F32));

pub(super) const OPERATORS: &[Schema] = &[
    ("BlackmanWindow", 1..=1, ASKED, |attributes, _| cosine_window(attributes, [0.42, 0.5, 0.08])),
    ("DFT", 1..=3, SAME, dft),
    ("HammingWindow", 1..=1, ASKED, |attributes, _| cosine_window(attributes, [25.0 / 46.0, 21.0 / 46.0, 0.0])),
    ("HannWindow", 1..=1, ASKED, |attributes, _| cosine_window(attributes, [0.5, 0.5, 0.0])),
    ("MelWeightMatrix", 5..=5, ASKED, mel_weight_matrix),
    ("STFT", 2..=4, SAME, stft),
];

/// Crops the axis before the last to `len`, or pads it with zeros.
fn with_length(x: &Tensor, len: usize) -> Result<Tensor> {
    let (axis, mut widths) = (x.rank() - 2, vec![(0, 0); x.rank()]);
    widths[axis].1 = len.saturating_sub(x.shape()[axis]);
    if widths[axis].1 == 0 { x.narrow(-2, 0, len) } else { x.pad(&widths, PadMode::constant(0)) }
}

/// Lines whose last axis is 1 for real numbers or 2 for complex ones, as complex lines.
fn as_complex(x: &Tensor) -> Result<Tensor> {
    ensure!(
        matches!(x.shape(), [.., _, 1 | 2]),
        Shape,
        "the last axis of {:?} must be 1 or 2, for real or complex",
        x.shape()
    );
    with_length(&x.transpose(-2, -1)?, 2)?.transpose(-2, -1)
}

/// The forward transform of such lines. A one-sided result has only the frequencies that are not negative.
fn spectrum(x: &Tensor, is_one_sided: bool) -> Result<Tensor> {
    match (x.shape(), is_one_sided) {
        ([.., 1], true) => x.squeeze(-1)?.rfft(),
        (&[.., len, _], true) => as_complex(x)?.fft()?.narrow(-2, 0, len / 2 + 1),
        _ => as_complex(x)?.fft(),
    }
}

fn dft(attributes: &Attributes, opset: u32) -> Result<Operator> {
    let (is_inverse, is_one_sided) = (attributes.flag_or("inverse", false)?, attributes.flag_or("onesided", false)?);
    let default_axis = if opset < 20 { attributes.int_or("axis", 1)? } else { -2 };
    let operator = Operator::new(move |call| {
        let x = call.input(0)?;
        let axis = axis_among(x.rank(), call.optional(2).map_or(Ok(default_axis), |_| call.int(2))?)?;
        ensure!(
            axis + 1 < x.rank(),
            Shape,
            "`axis` must not be the last of {:?}, which holds a number's parts",
            x.shape()
        );
        let (lines, size) = (x.transpose(axis as isize, -2)?, x.shape()[axis]);
        let len = match call.optional(1) {
            Some(_) => size_from(1, "dft_length", call.int(1)?)?,
            None if is_inverse && is_one_sided => 2 * size.saturating_sub(1),
            None => size,
        };
        let result = match (is_inverse, is_one_sided) {
            (false, _) => spectrum(&with_length(&lines, len)?, is_one_sided)?,
            (true, false) => as_complex(&with_length(&lines, len)?)?.ifft()?,
            (true, true) => as_complex(&with_length(&lines, len / 2 + 1)?)?.irfft(len)?.unsqueeze(-1)?,
        };
        result.transpose(axis as isize, -2)
    });
    Ok(operator.host_inputs(&[1, 2]).at_most_inputs(if opset < 20 { 2 } else { 3 }).grows())
}

fn stft(attributes: &Attributes, _: u32) -> Result<Operator> {
    let is_one_sided = attributes.flag_or("onesided", true)?;
    let operator = Operator::new(move |call| {
        let (given, window) = (call.input(0)?, call.optional(2));
        // PyTorch's exporter leaves out the last axis of a real signal, and ONNX Runtime accepts that.
        let signal = if given.rank() == 2 { given.unsqueeze(2)? } else { given.clone() };
        ensure!(signal.rank() == 3, Shape, "it needs a signal of [batch, samples, 1 or 2], not {:?}", given.shape());
        let len = match call.optional(3) {
            Some(_) => size_from(1, "frame_length", call.int(3)?)?,
            None => window.map_or(signal.shape()[1], Tensor::len),
        };
        let step = size_from(1, "frame_step", call.int(1)?)?;
        let mut frames = signal.transpose(1, 2)?.frames("stft", len, step)?.permute([0, 2, 3, 1])?.widened()?;
        if let Some(window) = window {
            expect_shape("window", window, &[len])?;
            frames = frames.mul(window.unsqueeze(1)?.widened()?)?;
        }
        spectrum(&frames, is_one_sided)?.cast(given.dtype())
    });
    Ok(operator.host_inputs(&[1, 3]).grows())
}

/// A tensor of these elements. Unless it is F64 they are uploaded as F32, which every device has.
fn tensor_of(shape: &[usize], dtype: DType, device: &Device, elements: impl Iterator<Item = f64>) -> Result<Tensor> {
    match dtype {
        DType::F64 => Tensor::from_elements("a table", shape, device, elements),
        _ => Tensor::from_elements("a table", shape, device, elements.map(|element| element as f32))?.cast(dtype),
    }
}

/// The window `a - b cos(θ) + c cos(2θ)`. θ reaches 2π at the last element, or one past it if the window is periodic.
fn cosine_window(attributes: &Attributes, [a, b, c]: [f64; 3]) -> Result<Operator> {
    let dtype = attributes.dtype("output_datatype")?.unwrap_or(DType::F32);
    let is_periodic = attributes.flag_or("periodic", true)?;
    let operator = Operator::new(move |call| {
        let size = size_from(0, "size", call.int(0)?)?;
        let period = size as f64 - f64::from(!is_periodic);
        let angles = (0..size).map(|position| TAU * position as f64 / period);
        tensor_of(&[size], dtype, call.device, angles.map(|angle| a - b * angle.cos() + c * (2.0 * angle).cos()))
    });
    Ok(operator.host_inputs(&[0]).grows())
}

/// Triangular filters, whose corners are spaced evenly on the mel scale and then rounded down to whole bins.
fn mel_weight_matrix(attributes: &Attributes, _: u32) -> Result<Operator> {
    let dtype = attributes.dtype("output_datatype")?.unwrap_or(DType::F32);
    let operator = Operator::new(move |call| {
        let (filters, length) =
            (size_from(0, "num_mel_bins", call.int(0)?)?, size_from(1, "dft_length", call.int(1)?)?);
        let (rate, bins) = (size_from(1, "sample_rate", call.int(2)?)? as f64, length / 2 + 1);
        let edges = [call.number(3)?.to_f64(), call.number(4)?.to_f64()];
        let bin_of = |hertz: f64| ((length + 1) as f64 * hertz / rate).floor();
        ensure!(
            edges[0] <= edges[1] && edges.iter().all(|&edge| (0.0..bins as f64).contains(&bin_of(edge))),
            InvalidArgument,
            "the edges {edges:?} must be in order, and from 0 to below half of the sample rate {rate}"
        );
        let [low, high] = edges.map(|hertz| 2595.0 * (1.0 + hertz / 700.0).log10());
        let corner = |index: usize| {
            let mel = low + index as f64 * (high - low) / (filters + 2) as f64;
            bin_of(700.0 * (10.0_f64.powf(mel / 2595.0) - 1.0))
        };
        let filter = |index: usize| {
            let [left, peak, right] = [0, 1, 2].map(|offset| corner(index + offset));
            (0..bins).map(move |bin| match bin as f64 {
                bin if bin == peak => 1.0,
                bin if left < bin && bin < peak => (bin - left) / (peak - left),
                bin if peak < bin && bin < right => (right - bin) / (right - peak),
                _ => 0.0,
            })
        };
        tensor_of(&[filters, bins], dtype, call.device, (0..filters).flat_map(filter))?.transpose(0, 1)
    });
    Ok(operator.host_inputs(&[0, 1, 2, 3, 4]).grows())
}

//! The windows and the mel filter bank of signal processing. Their elements are computed on the host, in f64.

use std::f64::consts::TAU;

use super::arguments::size_from;
use super::{DtypeRule, Operator, Schema};
use crate::error::ensure;
use crate::onnx::attributes::Attributes;
use crate::{DType, Device, Result, Tensor};

const ASKED: DtypeRule = |node, _| node.attribute("output_datatype").or(Some(DType::F32));

pub(super) const OPERATORS: &[Schema] = &[
    ("BlackmanWindow", 1..=1, ASKED, |attributes, _| cosine_window(attributes, [0.42, 0.5, 0.08])),
    ("HammingWindow", 1..=1, ASKED, |attributes, _| cosine_window(attributes, [25.0 / 46.0, 21.0 / 46.0, 0.0])),
    ("HannWindow", 1..=1, ASKED, |attributes, _| cosine_window(attributes, [0.5, 0.5, 0.0])),
    ("MelWeightMatrix", 5..=5, ASKED, mel_weight_matrix),
];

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

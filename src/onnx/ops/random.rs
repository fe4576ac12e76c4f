//! The operators that draw random numbers, from [`Tensor::rand`] and [`Tensor::randn`].

use std::hash::{BuildHasher, RandomState};

use super::arguments::{dimensions, sizes_from};
use super::{DtypeRule, OpCall, Operator, Schema};
use crate::error::ensure;
use crate::onnx::attributes::Attributes;
use crate::{DType, Device, Result, Tensor};

const ASKED_OR_F32: DtypeRule = |node, _| node.attribute("dtype").or(Some(DType::F32));
const ASKED_OR_SAME: DtypeRule = |node, _| node.attribute("dtype").or(node.input(0));

pub(super) const OPERATORS: &[Schema] = &[
    ("Bernoulli", 1..=1, ASKED_OR_SAME, bernoulli),
    ("Multinomial", 1..=1, |node, _| node.attribute("dtype").or(Some(DType::I32)), multinomial),
    ("RandomNormal", 0..=0, ASKED_OR_F32, |attributes, _| Noise::normal(attributes)?.of_shape(attributes)),
    ("RandomNormalLike", 1..=1, ASKED_OR_SAME, |attributes, _| Noise::normal(attributes)?.like_input(attributes)),
    ("RandomUniform", 0..=0, ASKED_OR_F32, |attributes, _| Noise::uniform(attributes)?.of_shape(attributes)),
    ("RandomUniformLike", 1..=1, ASKED_OR_SAME, |attributes, _| Noise::uniform(attributes)?.like_input(attributes)),
];

/// The seed of one run: the node's own if it has one, and otherwise a new one each time.
pub(super) fn seed_or_fresh(seed: Option<u64>) -> u64 {
    seed.unwrap_or_else(|| RandomState::new().hash_one(()))
}

/// An operator that `draw` computes from a seed.
fn seeded(
    attributes: &Attributes,
    draw: impl Fn(&OpCall, u64) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Operator> {
    let seed = attributes.float("seed")?.map(|seed| seed.to_bits().into());
    Ok(Operator { is_random: true, ..Operator::new(move |call| draw(call, seed_or_fresh(seed))).grows() })
}

/// `standard * scale + shift`, where `standard` is a standard normal or uniform number.
#[derive(Clone, Copy)]
struct Noise {
    standard: fn(&[usize], u64, &Device) -> Result<Tensor>,
    scale: f64,
    shift: f64,
}

impl Noise {
    fn normal(attributes: &Attributes) -> Result<Self> {
        let (scale, shift) = (attributes.float_or("scale", 1.0)?.into(), attributes.float_or("mean", 0.0)?.into());
        Ok(Self { standard: |shape, seed, device| Tensor::randn(shape, seed, device), scale, shift })
    }

    fn uniform(attributes: &Attributes) -> Result<Self> {
        let (low, high) = (f64::from(attributes.float_or("low", 0.0)?), f64::from(attributes.float_or("high", 1.0)?));
        Ok(Self { standard: |shape, seed, device| Tensor::rand(shape, seed, device), scale: high - low, shift: low })
    }

    fn draw(self, shape: &[usize], dtype: DType, seed: u64, device: &Device) -> Result<Tensor> {
        ensure!(dtype.is_float(), DType, "it draws floats, not {dtype}; set the attribute `dtype` to a float type");
        (self.standard)(shape, seed, device)?.cast(dtype.widened())?.mul(self.scale)?.add(self.shift)?.cast(dtype)
    }

    fn of_shape(self, attributes: &Attributes) -> Result<Operator> {
        let shape = sizes_from(0, "shape", attributes.required("shape", Attributes::ints)?)?;
        let dtype = attributes.dtype("dtype")?.unwrap_or(DType::F32);
        seeded(attributes, move |call, seed| self.draw(&shape, dtype, seed, call.device))
    }

    fn like_input(self, attributes: &Attributes) -> Result<Operator> {
        let dtype = attributes.dtype("dtype")?;
        let operator = seeded(attributes, move |call, seed| {
            let x = call.input(0)?;
            self.draw(x.shape(), dtype.unwrap_or(x.dtype()), seed, call.device)
        });
        Ok(operator?.shape_inputs(&[0]))
    }
}

fn bernoulli(attributes: &Attributes, _: u32) -> Result<Operator> {
    let dtype = attributes.dtype("dtype")?;
    seeded(attributes, move |call, seed| {
        let chances = call.input(0)?;
        let draws = Tensor::rand(chances.shape(), seed, call.device)?;
        draws.lt(chances.cast(DType::F32)?)?.cast(dtype.unwrap_or(chances.dtype()))
    })
}

/// A sample's class is the number of cumulative probabilities that do not exceed a uniform draw.
fn multinomial(attributes: &Attributes, _: u32) -> Result<Operator> {
    let (dtype, samples) = (attributes.dtype("dtype")?.unwrap_or(DType::I32), attributes.count("sample_size")?);
    seeded(attributes, move |call, seed| {
        let logits = call.input(0)?;
        let [batch, classes] = dimensions(logits, "log-probabilities of [batch, classes]")?;
        ensure!(classes > 0, Shape, "{:?} has no class to draw", logits.shape());
        let sums = logits.cast(DType::F32)?.softmax(1)?.cumsum(1)?;
        // The division makes the last one exactly 1, which is above every draw.
        let cumulative = sums.div(sums.narrow(1, classes - 1, 1)?)?.unsqueeze(1)?;
        cumulative.le(Tensor::rand([batch, samples.unwrap_or(1), 1], seed, call.device)?)?.sum(2)?.cast(dtype)
    })
}

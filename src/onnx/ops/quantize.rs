//! 8-bit quantisation, and exact products of quantised tensors.

use super::arguments::{axis_among, expect_rank_from, expect_shape, size_from};
use super::conv::Convolution;
use super::fused::broadcasts_to;
use super::tables::{along, table, volume};
use super::{NodeDtypes, OpCall, Operator, Schema};
use crate::error::{ensure, error};
use crate::onnx::attributes::Attributes;
use crate::op::{Epilogue, QuantizationParams};
use crate::{DType, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("ConvInteger", 2..=4, |_, _| Some(DType::I32), conv_integer),
    ("DequantizeLinear", 2..=3, |node, _| node.attribute("output_dtype").or(node.input(1)), dequantize),
    ("DynamicQuantizeLinear", 1..=1, dynamic_dtypes, |_, _| Ok(Operator::many(dynamic_quantize))),
    ("MatMulInteger", 2..=4, |_, _| Some(DType::I32), |_, _| Ok(Operator::new(matmul_integer))),
    ("QLinearConv", 8..=9, |node, _| node.input(7), quantized_conv),
    ("QLinearMatMul", 8..=8, |node, _| node.input(7), |_, _| Ok(Operator::new(quantized_matmul))),
    ("QuantizeLinear", 2..=3, quantized_dtype, quantize),
];

/// `ConvInteger` is a sum of F32 convolutions of this many terms each, which are exact: 256 * 255 * 255 is below 2^24.
const EXACT_TERMS: usize = 256;
const _: () = assert!(EXACT_TERMS <= crate::op::Conv::PLAIN_TERMS);

/// Which elements share a scale and a zero point: the whole tensor, each position of an axis, or each block of it.
#[derive(Clone, Copy)]
struct Granularity {
    axis: i64,
    /// The length of a block along `axis`, or 0 if the axis is not quantised in blocks.
    block: usize,
}

impl Granularity {
    fn parse(attributes: &Attributes) -> Result<Self> {
        let block = size_from(0, "block_size", attributes.int_or("block_size", 0)?)?;
        Ok(Self { axis: attributes.int_or("axis", 1)?, block })
    }

    /// Expands a scale or a zero point to the shape of `x`.
    fn spread(self, name: &str, parameter: &Tensor, x: &Tensor) -> Result<Tensor> {
        if parameter.len() == 1 {
            return parameter.reshape([])?.broadcast_to(x.shape());
        }
        let axis = axis_among(x.rank(), self.axis)?;
        let size = x.shape()[axis];
        if self.block == 0 {
            expect_shape(name, parameter, &[size])?;
            return along(parameter, axis, x.rank())?.broadcast_to(x.shape());
        }
        let mut blocks = x.shape().to_vec();
        blocks[axis] = size.div_ceil(self.block);
        expect_shape(name, parameter, &blocks)?;
        parameter.index_select(axis as isize, &table(size, x.device(), |position| (position / self.block) as u32)?)
    }
}

/// Reads an attribute that names a dtype. The value 0 means that it is not set.
fn dtype_if_set(attributes: &Attributes, name: &str, allowed: fn(DType) -> bool) -> Result<Option<DType>> {
    let Some(dtype) = (if attributes.int_or(name, 0)? == 0 { None } else { attributes.dtype(name)? }) else {
        return Ok(None);
    };
    ensure!(allowed(dtype), Unsupported, "the attribute `{name}` cannot be {dtype}");
    Ok(Some(dtype))
}

fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8)
}

fn quantized_dtype(node: &NodeDtypes, _: usize) -> Option<DType> {
    if node.inputs.len() > 2 { node.input(2) } else { node.attribute("output_dtype").or(Some(DType::U8)) }
}

fn quantize(attributes: &Attributes, _: u32) -> Result<Operator> {
    let granularity = Granularity::parse(attributes)?;
    let asked = dtype_if_set(attributes, "output_dtype", is_byte)?;
    let precision = dtype_if_set(attributes, "precision", DType::is_float)?;
    // `saturate` affects only float8 outputs. Integers always saturate.
    attributes.int("saturate")?;
    Ok(Operator::new(move |call| {
        let (x, scale, zero) = (call.input(0)?, call.input(1)?, call.optional(2));
        let dtype = zero.map(Tensor::dtype).or(asked).unwrap_or(DType::U8);
        ensure!(
            is_byte(dtype) && asked.is_none_or(|asked| asked == dtype),
            DType,
            "the zero point is {dtype}, and must be U8 or I8, as `output_dtype` is"
        );
        let precision = precision.unwrap_or(if scale.dtype().is_float() { scale.dtype() } else { DType::F32 });
        let scale = granularity.spread("y_scale", scale, x)?.cast(precision)?;
        let steps = x.cast(precision)?.div(scale)?.round()?.cast(DType::F32)?;
        let shift = |zero| steps.add(granularity.spread("y_zero_point", zero, x)?.cast(DType::F32)?);
        zero.map_or(Ok(steps.clone()), shift)?.cast(dtype)
    }))
}

fn dequantize(attributes: &Attributes, _: u32) -> Result<Operator> {
    let granularity = Granularity::parse(attributes)?;
    let asked = dtype_if_set(attributes, "output_dtype", DType::is_float)?;
    Ok(Operator::new(move |call| {
        let (x, scale) = (call.input(0)?, call.input(1)?);
        let zero = call.optional(2).map(|zero| granularity.spread("x_zero_point", zero, x)).transpose()?;
        let scaled = less_zero(x, zero, DType::F32)?.mul(granularity.spread("x_scale", scale, x)?.cast(DType::F32)?)?;
        scaled.cast(asked.unwrap_or(scale.dtype()))
    }))
}

/// The outputs are the quantised tensor, its scale and its zero point.
fn dynamic_dtypes(node: &NodeDtypes, output: usize) -> Option<DType> {
    if output == 1 { node.input(0) } else { Some(DType::U8) }
}

fn dynamic_quantize(call: &OpCall) -> Result<Vec<Tensor>> {
    let x = call.input(0)?;
    let values = if x.is_empty() { &Tensor::zeros([1], x.dtype(), call.device)? } else { x };
    let (low, high) = (values.min(..)?.minimum(0)?, values.max(..)?.maximum(0)?);
    let range = high.sub(&low)?;
    let scale = range.eq(0)?.where_cond(1, range.div(255)?)?.eval()?;
    let zero = low.neg()?.div(&scale)?.round()?.cast(DType::U8)?.eval()?;
    let quantized = x.div(&scale)?.round()?.add(zero.broadcast_to(x.shape())?.cast(x.dtype())?)?.cast(DType::U8)?;
    Ok(vec![quantized, scale, zero])
}

/// `x - zero` in `dtype`. The zero point must broadcast to `x`.
fn less_zero(x: &Tensor, zero: Option<Tensor>, dtype: DType) -> Result<Tensor> {
    let Some(zero) = zero else { return x.cast(dtype) };
    ensure!(zero.dtype() == x.dtype(), DType, "the zero point of a tensor of {} is {}", x.dtype(), zero.dtype());
    x.cast(dtype)?.sub(zero.broadcast_to(x.shape())?.cast(dtype)?)
}

/// A side of an integer product less its zero point, in `dtype`. A zero point that is a vector runs along `axis`.
fn factor(x: &Tensor, zero: Option<&Tensor>, axis: impl Fn(usize) -> usize, dtype: DType) -> Result<Tensor> {
    ensure!(is_byte(x.dtype()), DType, "its operands must be U8 or I8, not {}", x.dtype());
    expect_rank_from(1, x)?;
    less_zero(x, zero.map(|zero| aligned(zero, axis(x.rank()), x.rank())).transpose()?, dtype)
}

/// A scale or a zero point that broadcasts to a tensor of this rank. As a vector it runs along `axis`.
fn aligned(parameter: &Tensor, axis: usize, rank: usize) -> Result<Tensor> {
    if parameter.rank() == 1 { along(parameter, axis, rank) } else { Ok(parameter.clone()) }
}

/// The start and length of each block of at most `each` among `len` positions. There is always one.
fn blocks(len: usize, each: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len.max(1)).step_by(each).map(move |start| (start, each.min(len - start)))
}

/// The sum in I32 of floats that are whole numbers.
fn sum_exactly(parts: impl Iterator<Item = Result<Tensor>>) -> Result<Tensor> {
    let sum = parts.map(|part| part?.cast(DType::I32)).reduce(|sum, part| sum?.add(part?));
    sum.unwrap_or_else(|| Err(error!(Kernel, "a product has no parts")))
}

/// The operands of `MatMulInteger`.
pub(in crate::onnx) struct IntegerProduct<'a> {
    pub sides: [&'a Tensor; 2],
    pub zeros: [Option<&'a Tensor>; 2],
}

impl IntegerProduct<'_> {
    /// Whether the 8-bit op can multiply them. The sides must be matrices of bytes that fit and are not empty, and each
    /// zero point must have the dtype of its side and be constant along the inner axis.
    pub fn suits_the_8_bit_op(&self) -> bool {
        let is_plain = |index: usize| {
            let (side, Some(zero)) = (self.sides[index], self.zeros[index]) else { return true };
            let mut shape = side.shape().to_vec();
            shape[side.rank() - 1 - index] = 1;
            // As a vector, the left side's zero point runs along its rows.
            let target = if index == 0 && zero.rank() == 1 { &shape[side.rank() - 2..][..1] } else { &shape[..] };
            zero.dtype() == side.dtype() && broadcasts_to(zero.shape(), target)
        };
        let [a, b] = self.sides;
        self.sides.iter().all(|side| is_byte(side.dtype()) && side.rank() >= 2 && !side.is_empty())
            && a.shape()[a.rank() - 1] == b.shape()[b.rank() - 2]
            && (0..2).all(is_plain)
    }

    /// The I32 sums or, with a scale, the F32 result of the epilogue. [`Self::suits_the_8_bit_op`] must hold.
    pub fn as_one_op(&self, scale: Option<&Tensor>, epilogue: Epilogue<&Tensor>) -> Result<Tensor> {
        let [a, b] = self.sides;
        let by_row = self.zeros[0].map(|zero| aligned(zero, a.rank() - 2, a.rank())).transpose()?;
        a.quantized_product(b, QuantizationParams { zeros: [by_row.as_ref(), self.zeros[1]], scale }, epilogue)
    }

    fn sums(&self) -> Result<Tensor> {
        if self.suits_the_8_bit_op() {
            return self.as_one_op(None, Epilogue::NONE);
        }
        let a = factor(self.sides[0], self.zeros[0], |rank| rank.saturating_sub(2), DType::I32)?;
        a.matmul(&factor(self.sides[1], self.zeros[1], |rank| rank - 1, DType::I32)?)
    }
}

fn matmul_integer(call: &OpCall) -> Result<Tensor> {
    IntegerProduct { sides: [call.input(0)?, call.input(1)?], zeros: [call.optional(2), call.optional(3)] }.sums()
}

fn quantized_matmul(call: &OpCall) -> Result<Tensor> {
    let (sides, zeros) = ([call.input(0)?, call.input(3)?], [call.optional(2), call.optional(5)]);
    let sums = IntegerProduct { sides, zeros }.sums()?;
    requantize(call, &sums, [sums.rank().saturating_sub(2), sums.rank().saturating_sub(1)])
}

/// Turns the I32 sums of a `QLinearMatMul` or a `QLinearConv` into its 8-bit result. A scale that is a vector runs
/// along the axis `columns` if it is the weight's, and otherwise along `rows`.
fn requantize(call: &OpCall, sums: &Tensor, [rows, columns]: [usize; 2]) -> Result<Tensor> {
    let zero = call.input(7)?;
    ensure!(is_byte(zero.dtype()), DType, "y_zero_point must be U8 or I8, not {}", zero.dtype());
    let spread = |index: usize, axis: usize| {
        let parameter = call.input(index)?;
        let parameter =
            if parameter.len() == 1 { parameter.reshape([])? } else { aligned(parameter, axis, sums.rank().max(1))? };
        parameter.cast(DType::F32)
    };
    let factor = spread(1, rows)?.mul(spread(4, columns)?)?.div(spread(6, rows)?)?.broadcast_to(sums.shape())?;
    sums.cast(DType::F32)?.mul(factor)?.round()?.add(spread(7, rows)?.broadcast_to(sums.shape())?)?.cast(zero.dtype())
}

fn conv_integer(attributes: &Attributes, _: u32) -> Result<Operator> {
    let conv = Convolution::parse(attributes)?;
    let operator = Operator::new(move |call| {
        convolution_sums(&conv, [call.input(0)?, call.input(1)?], [call.optional(2), call.optional(3)])
    });
    Ok(operator.grows())
}

fn quantized_conv(attributes: &Attributes, _: u32) -> Result<Operator> {
    let conv = Convolution::parse(attributes)?;
    let operator = Operator::new(move |call| {
        let mut sums = convolution_sums(&conv, [call.input(0)?, call.input(3)?], [call.optional(2), call.optional(5)])?;
        if let Some(bias) = call.optional(8) {
            expect_shape("B", bias, &sums.shape()[1..2])?;
            sums = sums.add(along(bias, 1, sums.rank())?)?;
        }
        requantize(call, &sums, [0, 1])
    });
    Ok(operator.grows())
}

/// The exact I32 convolution of an image by filters, each less its zero point.
fn convolution_sums(conv: &Convolution, [x, weight]: [&Tensor; 2], zeros: [Option<&Tensor>; 2]) -> Result<Tensor> {
    let (x, weight) = (factor(x, zeros[0], |_| 1, DType::F32)?, factor(weight, zeros[1], |_| 0, DType::F32)?);
    conv.window_axes(&x, &weight, false)?;
    let (channels, kernel) = (weight.shape()[1], &weight.shape()[2..]);
    let taps = volume(kernel).max(1);
    let with_channels = |sizes: &[usize]| [&x.shape()[..1], sizes, &x.shape()[2..]].concat();
    let grouped = x.reshape(with_channels(&[conv.groups, channels]))?;
    let part = |(start, len), (first_tap, tap_count)| {
        let x = grouped.narrow(2, start, len)?.reshape(with_channels(&[conv.groups * len]))?;
        let mut weight = weight.narrow(1, start, len)?;
        // A kernel too large even for one channel is applied in parts, with zeros for its other taps.
        if tap_count < taps {
            let is_used = |tap: usize| f32::from((first_tap..first_tap + tap_count).contains(&tap));
            weight = weight.mul(table(taps, x.device(), is_used)?.reshape(kernel)?)?;
        }
        conv.run(&x, &weight, Epilogue::NONE)
    };
    let channel_blocks = blocks(channels, (EXACT_TERMS / taps).max(1));
    sum_exactly(channel_blocks.flat_map(|block| blocks(taps, EXACT_TERMS).map(move |taps| part(block, taps))))
}

//! Operators that read a shape, or give another view of the same elements.

use ndarray::SliceInfoElem;

use super::arguments::{AttributeOrInput, axes_among, axis_among, signed, size_from, sizes_from};
use super::arithmetic::unary;
use super::tables::volume;
use super::{ALL_SAME, INDICES, OpCall, Operator, SAME, Schema};
use crate::error::{ensure, error};
use crate::layout::{MAX_RANK, broadcast_shapes};
use crate::onnx::attributes::Attributes;
use crate::{INFER, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("Expand", 2..=2, SAME, |_, _| Ok(Operator::new(expand).host_inputs(&[1]).grows())),
    ("Flatten", 1..=1, SAME, flatten),
    ("Identity", 1..=1, SAME, |_, _| unary(|x| Ok(x.clone()))),
    ("Reshape", 2..=2, SAME, reshape),
    ("Shape", 1..=1, INDICES, shape),
    ("Size", 1..=1, INDICES, |_, _| Ok(Operator::new(size).shape_inputs(&[0]))),
    ("Slice", 1..=5, SAME, slice),
    ("Split", 1..=2, ALL_SAME, split),
    ("Squeeze", 1..=2, SAME, squeeze),
    ("Transpose", 1..=1, SAME, transpose),
    ("Unsqueeze", 1..=2, SAME, unsqueeze),
];

/// Resolves a position that counts from the end if it is negative. The result may still be out of bounds.
fn from_start(position: i64, size: usize) -> i64 {
    if position < 0 { position + size as i64 } else { position }
}

fn expand(call: &OpCall) -> Result<Tensor> {
    let x = call.input(0)?;
    x.broadcast_to(broadcast_shapes("expand", x.shape(), &sizes_from(0, "shape", &call.ints(1)?)?)?)
}

fn flatten(attributes: &Attributes, _: u32) -> Result<Operator> {
    let axis = attributes.int_or("axis", 1)?;
    unary(move |x| {
        let axis = if axis == x.rank() as i64 { x.rank() } else { axis_among(x.rank(), axis)? };
        x.reshape([volume(&x.shape()[..axis]), volume(&x.shape()[axis..])])
    })
}

fn reshape(attributes: &Attributes, _: u32) -> Result<Operator> {
    let zero_copies = !attributes.flag_or("allowzero", false)?;
    let operator = Operator::new(move |call| {
        let x = call.input(0)?;
        let size = |(axis, size): (usize, i64)| match size {
            -1 => Ok(INFER),
            0 if zero_copies => x.shape().get(axis).copied().ok_or_else(|| {
                error!(Shape, "the 0 at position {axis} of the shape copies an axis that {:?} lacks", x.shape())
            }),
            _ => size_from(0, "shape", size),
        };
        x.reshape(call.ints(1)?.into_iter().enumerate().map(size).collect::<Result<Vec<_>>>()?)
    });
    Ok(operator.host_inputs(&[1]))
}

fn shape(attributes: &Attributes, _: u32) -> Result<Operator> {
    let bounds = [attributes.int_or("start", 0)?, attributes.int_or("end", i64::MAX)?];
    let operator = Operator::new(move |call| {
        let shape = call.input(0)?.shape();
        let [start, end] = bounds.map(|bound| from_start(bound, shape.len()).clamp(0, shape.len() as i64) as usize);
        let sizes: Vec<i64> = shape[start..end.max(start)].iter().map(|&size| size as i64).collect();
        Tensor::from_slice(&sizes, [sizes.len()], call.host)
    });
    Ok(operator.shape_inputs(&[0]))
}

fn size(call: &OpCall) -> Result<Tensor> {
    Tensor::from_slice(&[call.input(0)?.len() as i64], [], call.host)
}

fn slice(attributes: &Attributes, opset: u32) -> Result<Operator> {
    let list = |name, input| AttributeOrInput::parse(attributes, name, input, opset >= 10);
    let (starts, ends, axes) = (list("starts", 1)?, list("ends", 2)?, list("axes", 3)?);
    let operator = Operator::new(move |call| {
        let (x, starts, ends) = (call.input(0)?, starts.required(call)?, ends.required(call)?);
        let axes = axes.optional(call)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
        let steps = if call.optional(4).is_some() { call.ints(4)? } else { vec![1; starts.len()] };
        ensure!(
            [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
            Shape,
            "the starts {starts:?}, ends {ends:?}, axes {axes:?} and steps {steps:?} must be equally many"
        );
        let mut parts = vec![SliceInfoElem::from(..); x.rank()];
        for (at, axis) in axes_among(x.rank(), Some(&axes))?.into_iter().enumerate() {
            parts[axis] = slice_of_axis(x.shape()[axis], starts[at], ends[at], steps[at]);
        }
        x.slice(parts)
    });
    Ok(operator.host_inputs(&[1, 2, 3, 4]))
}

/// Converts ONNX's bounds to ndarray's. With a negative step, ONNX goes down from `start`, whereas ndarray takes the
/// range from low to high and goes down from its end.
fn slice_of_axis(size: usize, start: i64, end: i64, step: i64) -> SliceInfoElem {
    let (start, end, size) = (from_start(start, size), from_start(end, size), size as i64);
    let (low, high) = if step < 0 { (end.saturating_add(1), start.max(0).saturating_add(1)) } else { (start, end) };
    let [start, end] = [low, high].map(|bound| bound.clamp(0, size) as isize);
    SliceInfoElem::Slice { start, end: Some(end), step: step.clamp(-size.max(1), size.max(1)) as isize }
}

fn split(attributes: &Attributes, opset: u32) -> Result<Operator> {
    let (axis, parts) = (attributes.int_or("axis", 0)?, attributes.count("num_outputs")?);
    let listed = AttributeOrInput::parse(attributes, "split", 1, opset >= 13)?;
    let operator = Operator::many(move |call| {
        let (x, count) = (call.input(0)?, call.outputs.max(1));
        let axis = axis_among(x.rank(), axis)?;
        let (size, listed) = (x.shape()[axis], listed.optional(call)?.filter(|sizes| !sizes.is_empty()));
        let sizes = match (listed, parts) {
            (Some(sizes), None) => sizes_from(0, "split", &sizes)?,
            (Some(_), Some(_)) => return Err(error!(Format, "it takes `split` or `num_outputs`, not both")),
            (None, Some(parts)) => {
                let each = size.div_ceil(parts);
                let sizes = (0..count).map(|part| size.saturating_sub(part * each).min(each));
                ensure!(parts == count, Format, "`num_outputs` is {parts}, and it has {count} outputs");
                sizes.collect()
            }
            (None, None) => vec![size / count; count],
        };
        x.split(axis as isize, &sizes)
    });
    Ok(operator.host_inputs(&[1]))
}

fn squeeze(attributes: &Attributes, opset: u32) -> Result<Operator> {
    let axes = AttributeOrInput::parse(attributes, "axes", 1, opset >= 13)?;
    let operator = Operator::new(move |call| {
        let x = call.input(0)?;
        let mut axes = match axes.optional(call)?.filter(|axes| !axes.is_empty()) {
            Some(axes) => axes_among(x.rank(), Some(&axes))?,
            None => (0..x.rank()).filter(|&axis| x.shape()[axis] == 1).collect(),
        };
        axes.sort_unstable();
        signed(axes).into_iter().try_rfold(x.clone(), |x, axis| x.squeeze(axis))
    });
    Ok(operator.host_inputs(&[1]))
}

fn unsqueeze(attributes: &Attributes, opset: u32) -> Result<Operator> {
    let axes = AttributeOrInput::parse(attributes, "axes", 1, opset >= 13)?;
    let operator = Operator::new(move |call| {
        let (x, axes) = (call.input(0)?, axes.required(call)?);
        let rank = x.rank() + axes.len();
        ensure!(rank <= MAX_RANK, Shape, "the result would have rank {rank}, and the most is {MAX_RANK}");
        let mut axes = axes_among(rank, Some(&axes))?;
        axes.sort_unstable();
        signed(axes).into_iter().try_fold(x.clone(), |x, axis| x.unsqueeze(axis))
    });
    Ok(operator.host_inputs(&[1]))
}

fn transpose(attributes: &Attributes, _: u32) -> Result<Operator> {
    let order = attributes.ints("perm")?.map(<[i64]>::to_vec);
    unary(move |x| match &order {
        Some(order) => x.permute(signed(axes_among(x.rank(), Some(order))?)),
        None => x.permute(signed((0..x.rank()).rev())),
    })
}

//! Operators that copy elements into a new arrangement.

use super::arguments::{AttributeOrInput, axes_among, axis_among, dimensions, size_from, sizes_from};
use super::arithmetic::unary;
use super::tables::table;
use super::{ANY, OpCall, Operator, SAME, Schema};
use crate::error::ensure;
use crate::layout::checked_shape;
use crate::onnx::attributes::Attributes;
use crate::{DType, PadMode, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("CenterCropPad", 2..=2, SAME, center_crop_pad),
    // The first input does not decide the dtype: an empty one of another dtype, as from `torch.tensor([])`, is skipped.
    ("Concat", 1..=ANY, |node, _| node.shared_from(0), concat),
    ("DepthToSpace", 1..=1, SAME, depth_to_space),
    ("Pad", 1..=4, SAME, pad),
    ("SpaceToDepth", 1..=1, SAME, space_to_depth),
    ("Tile", 2..=2, SAME, |_, _| Ok(Operator::new(tile).host_inputs(&[1]).grows())),
    ("Trilu", 1..=2, SAME, trilu),
];

const IMAGE: &str = "[batch, channels, height, width]";

/// Crops or pads both ends of each axis alike. If the difference is odd, the extra position is at the end.
fn center_crop_pad(attributes: &Attributes, _: u32) -> Result<Operator> {
    let axes = attributes.ints("axes")?.map(<[i64]>::to_vec);
    let operator = Operator::new(move |call| {
        let mut x = call.input(0)?.clone();
        let (axes, sizes) = (axes_among(x.rank(), axes.as_deref())?, sizes_from(0, "shape", &call.ints(1)?)?);
        ensure!(sizes.len() == axes.len(), Shape, "`shape` is {sizes:?}, and must have {} sizes", axes.len());
        let mut widths = vec![(0, 0); x.rank()];
        for (axis, wanted) in axes.into_iter().zip(sizes) {
            let kept = wanted.min(x.shape()[axis]);
            x = x.narrow(axis as isize, (x.shape()[axis] - kept) / 2, kept)?;
            widths[axis] = ((wanted - kept) / 2, (wanted - kept).div_ceil(2));
        }
        x.pad(&widths, PadMode::constant(0))
    });
    Ok(operator.host_inputs(&[1]).grows())
}

fn concat(attributes: &Attributes, _: u32) -> Result<Operator> {
    let axis = attributes.required("axis", Attributes::int)?;
    Ok(Operator::new(move |call| {
        let mut parts = call.all_inputs()?;
        let first = parts.iter().copied().find(|part| !part.is_empty()).unwrap_or(call.input(0)?);
        let axis = axis_among(first.rank(), axis)?;
        if !first.is_empty() {
            // Exporters give a key-value cache that is still empty the shape `[0]`, whatever the other inputs' rank is.
            parts.retain(|part| part.shape() != [0] && (part.rank() != first.rank() || part.shape()[axis] > 0));
        }
        if parts.len() == 1 { Ok(first.clone()) } else { Tensor::concat(&parts, axis as isize) }
    }))
}

fn depth_to_space(attributes: &Attributes, _: u32) -> Result<Operator> {
    let block = attributes.required("blocksize", Attributes::count)?;
    let depth_is_inner = attributes.choice("mode", &[("DCR", true), ("CRD", false)])?;
    unary(move |x| {
        let [batch, channels, height, width] = dimensions(x, IMAGE)?;
        let depth = channels / block / block;
        ensure!(
            depth * block * block == channels,
            Shape,
            "{channels} channels do not fill blocks of {block} by {block}"
        );
        let blocks = match depth_is_inner {
            true => x.reshape([batch, block, block, depth, height, width])?.permute([0, 3, 4, 1, 5, 2]),
            false => x.reshape([batch, depth, block, block, height, width])?.permute([0, 1, 4, 2, 5, 3]),
        };
        blocks?.reshape([batch, depth, height * block, width * block])
    })
}

fn space_to_depth(attributes: &Attributes, _: u32) -> Result<Operator> {
    let block = attributes.required("blocksize", Attributes::count)?;
    unary(move |x| {
        let [batch, channels, height, width] = dimensions(x, IMAGE)?;
        let (rows, columns) = (height / block, width / block);
        ensure!(
            [rows * block, columns * block] == [height, width],
            Shape,
            "{height} by {width} positions do not divide into blocks of {block} by {block}"
        );
        let blocks = x.reshape([batch, channels, rows, block, columns, block])?.permute([0, 3, 5, 1, 2, 4])?;
        blocks.reshape([batch, channels * block * block, rows, columns])
    })
}

fn pad(attributes: &Attributes, opset: u32) -> Result<Operator> {
    let zeros = PadMode::constant(0);
    // `None` is the mode that `Tensor::pad` lacks.
    let modes =
        [("constant", Some(zeros)), ("reflect", Some(PadMode::Reflect)), ("edge", Some(PadMode::Edge)), ("wrap", None)];
    let mode = attributes.choice("mode", &modes)?;
    let pads = AttributeOrInput::parse(attributes, "pads", 1, opset >= 11)?;
    let default = PadMode::constant(if opset < 11 { attributes.float_or("value", 0.0)? } else { 0.0 });
    let operator = Operator::new(move |call| {
        let axes = call.optional(3).map(|_| call.ints(3)).transpose()?;
        let (x, widths) = crop(call.input(0)?, &pads.required(call)?, axes.as_deref())?;
        match mode {
            _ if widths.iter().all(|&widths| widths == (0, 0)) => Ok(x),
            None => wrap(x, &widths),
            Some(PadMode::Constant(_)) if call.optional(2).is_none_or(Tensor::is_empty) => x.pad(&widths, default),
            Some(PadMode::Constant(_)) => match call.known_number(2)? {
                Some(value) => x.pad(&widths, PadMode::Constant(value)),
                None => {
                    let inside = Tensor::ones([], DType::Bool, call.device)?.broadcast_to(x.shape())?;
                    inside.pad(&widths, zeros)?.where_cond(x.pad(&widths, zeros)?, call.single(2)?)
                }
            },
            Some(mode) => x.pad(&widths, mode),
        }
    });
    Ok(operator.host_inputs(&[1, 3]).grows())
}

/// Crops `x` by the negative pads, and returns it with the padding that is still to be added to each axis.
fn crop(x: &Tensor, pads: &[i64], axes: Option<&[i64]>) -> Result<(Tensor, Vec<(usize, usize)>)> {
    let axes = axes_among(x.rank(), axes)?;
    ensure!(pads.len() == 2 * axes.len(), Shape, "the pads {pads:?} must be two for each of {} axes", axes.len());
    let (mut x, mut widths) = (x.clone(), vec![(0, 0); x.rank()]);
    for (at, &axis) in axes.iter().enumerate() {
        let (before, after) = (pads[at], pads[axes.len() + at]);
        let left = (x.shape()[axis] as i64).saturating_add(before.min(0)).saturating_add(after.min(0));
        ensure!(left >= 0, Shape, "the pads {pads:?} take more than all of axis {axis} of {:?}", x.shape());
        x = x.narrow(axis as isize, -before.min(0) as usize, left as usize)?;
        widths[axis] = (size_from(0, "pads", before.max(0))?, size_from(0, "pads", after.max(0))?);
    }
    Ok((x, widths))
}

/// Pads each axis with elements from its other end, as if the axis were periodic.
fn wrap(mut x: Tensor, widths: &[(usize, usize)]) -> Result<Tensor> {
    let padded = x.shape().iter().zip(widths).map(|(size, (before, after))| before + size + after);
    let shape = checked_shape("pad", &padded.collect::<Vec<_>>())?;
    for (axis, &(before, _)) in widths.iter().enumerate().filter(|(_, widths)| **widths != (0, 0)) {
        let size = x.shape()[axis];
        ensure!(size > 0, Shape, "axis {axis} of {:?} is empty, so only a constant can pad it", x.shape());
        let sources = table(shape[axis], x.device(), |position| ((position + size - before % size) % size) as u32)?;
        x = x.index_select(axis as isize, &sources)?;
    }
    Ok(x)
}

fn tile(call: &OpCall) -> Result<Tensor> {
    let (x, counts) = (call.input(0)?, sizes_from(0, "repeats", &call.ints(1)?)?);
    ensure!(counts.len() == x.rank(), Shape, "the repeats {counts:?} must be one for each axis of {:?}", x.shape());
    x.repeat(counts)
}

fn trilu(attributes: &Attributes, _: u32) -> Result<Operator> {
    let triangle = if attributes.flag_or("upper", true)? { Tensor::triu } else { Tensor::tril };
    let operator = Operator::new(move |call| {
        let diagonal = if call.optional(1).is_some() { call.int(1)? } else { 0 };
        triangle(call.input(0)?, diagonal as isize)
    });
    Ok(operator.host_inputs(&[1]))
}

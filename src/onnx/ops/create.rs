//! Operators that make a tensor from a few numbers.

use super::arguments::{axis_among, dimensions, size_from, sizes_from};
use super::tables::{along, positions};
use super::{NodeDtypes, OpCall, Operator, SAME, Schema};
use crate::error::{ensure, error};
use crate::layout::checked_shape;
use crate::onnx::attributes::Attributes;
use crate::{DType, Result, Scalar, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("ConstantOfShape", 1..=1, filled_dtype, constant_of_shape),
    ("EyeLike", 1..=1, |node, _| node.attribute("dtype").or(node.input(0)), eye_like),
    ("OneHot", 3..=3, |node, _| node.input(2), one_hot),
    ("Range", 3..=3, SAME, |attributes, _| {
        // Each element is computed in f64, which is at least what any `stash_type` asks for.
        attributes.dtype("stash_type")?;
        Ok(Operator::new(range).host_inputs(&[0, 1, 2]).grows())
    }),
];

fn filled_dtype(node: &NodeDtypes, _: usize) -> Option<DType> {
    Some(node.attributes.tensor("value").ok()?.map_or(DType::F32, Tensor::dtype))
}

fn constant_of_shape(attributes: &Attributes, _: u32) -> Result<Operator> {
    let (value, dtype) = match attributes.tensor("value")? {
        None => (Scalar::from(0), DType::F32),
        Some(given) => {
            let refuse = || error!(Shape, "the attribute `value` must be one number, not {:?}", given.shape());
            (given.to_scalars()?.next().filter(|_| given.len() == 1).ok_or_else(refuse)?, given.dtype())
        }
    };
    let operator = Operator::new(move |call| {
        let shape = sizes_from(0, "shape", &call.ints(0)?)?;
        Tensor::full([], value, dtype, call.device)?.broadcast_to(shape)
    });
    Ok(operator.host_inputs(&[0]).grows())
}

fn eye_like(attributes: &Attributes, _: u32) -> Result<Operator> {
    let (dtype, diagonal) = (attributes.dtype("dtype")?, attributes.int_or("k", 0)? as isize);
    let operator = Operator::new(move |call| {
        let x = call.input(0)?;
        let shape: [usize; 2] = dimensions(x, "a matrix")?;
        let ones = Tensor::ones([], dtype.unwrap_or(x.dtype()), call.device)?.broadcast_to(shape)?;
        ones.tril(diagonal)?.triu(diagonal)
    });
    Ok(operator.shape_inputs(&[0]).grows())
}

fn one_hot(attributes: &Attributes, opset: u32) -> Result<Operator> {
    let axis = attributes.int_or("axis", -1)?;
    let operator = Operator::new(move |call| {
        let (mut indices, values) = (call.input(0)?.cast(DType::I64)?, call.input(2)?);
        let depth = size_from(1, "depth", call.number(1)?.to_f64() as i64)?;
        let (rank, axis) = (indices.rank() + 1, axis_among(indices.rank() + 1, axis)?);
        checked_shape("one_hot", &[indices.shape(), &[depth]].concat())?;
        ensure!(values.len() == 2, Shape, "`values` must be the two numbers [off, on], not {:?}", values.shape());
        if opset >= 11 {
            indices = indices.lt(0)?.where_cond(indices.add(depth)?, &indices)?;
        }
        let value = |position| values.reshape([2])?.narrow(0, position, 1);
        let classes = along(&positions(depth, call.device)?, axis, rank)?;
        indices.unsqueeze(axis as isize)?.eq(classes)?.where_cond(value(1)?, value(0)?)
    });
    Ok(operator.host_inputs(&[1]).grows())
}

fn range(call: &OpCall) -> Result<Tensor> {
    Tensor::arange(call.number(0)?, call.number(1)?, call.number(2)?, call.input(0)?.dtype(), call.device)
}

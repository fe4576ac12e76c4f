//! Reductions, `ArgMax` and `ArgMin`, and running sums and products.

use super::arguments::{AttributeOrInput, axes_among, axis_among, signed};
use super::arithmetic::{as_exact_float, as_float, unary};
use super::{INDICES, Operator, SAME, Schema};
use crate::layout::Shape;
use crate::onnx::attributes::Attributes;
use crate::{Axes, DType, PadMode, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("ArgMax", 1..=1, INDICES, |attributes, _| position_of(attributes, Tensor::argmax)),
    ("ArgMin", 1..=1, INDICES, |attributes, _| position_of(attributes, Tensor::argmin)),
    ("CumProd", 2..=2, SAME, |attributes, _| cumulative(attributes, Tensor::cumprod, 1)),
    ("CumSum", 2..=2, SAME, |attributes, _| cumulative(attributes, Tensor::cumsum, 0)),
    ("ReduceL1", 1..=2, SAME, |attributes, opset| reduce(attributes, opset >= 18, |x, over| over.sum(&x.abs()?))),
    ("ReduceL2", 1..=2, SAME, |attributes, opset| reduce(attributes, opset >= 18, l2_norm)),
    ("ReduceLogSum", 1..=2, SAME, |attributes, opset| reduce(attributes, opset >= 18, log_sum)),
    ("ReduceLogSumExp", 1..=2, SAME, |attributes, opset| reduce(attributes, opset >= 18, log_sum_exp)),
    ("ReduceMax", 1..=2, SAME, |attributes, opset| reduce(attributes, opset >= 18, |x, over| over.extreme(x, true))),
    ("ReduceMean", 1..=2, SAME, |attributes, opset| reduce(attributes, opset >= 18, mean)),
    ("ReduceMin", 1..=2, SAME, |attributes, opset| reduce(attributes, opset >= 18, |x, over| over.extreme(x, false))),
    ("ReduceProd", 1..=2, SAME, |attributes, opset| {
        reduce(attributes, opset >= 18, |x, over| over.apply(x, Tensor::prod))
    }),
    ("ReduceSum", 1..=2, SAME, |attributes, opset| reduce(attributes, opset >= 13, |x, over| over.sum(x))),
    ("ReduceSumSquare", 1..=2, SAME, |attributes, opset| reduce(attributes, opset >= 18, sum_of_squares)),
];

/// The axes of one reduction, and whether they are kept. With no axes, an operator does only its elementwise part.
struct ReducedAxes {
    axes: Vec<usize>,
    keep: bool,
}

impl ReducedAxes {
    fn axes(&self) -> Axes {
        let axes = signed(self.axes.iter().copied());
        if self.keep { Axes::keep(axes) } else { axes.into() }
    }

    fn apply(&self, x: &Tensor, op: fn(&Tensor, Axes) -> Result<Tensor>) -> Result<Tensor> {
        if self.axes.is_empty() { Ok(x.clone()) } else { op(x, self.axes()) }
    }

    fn sum(&self, x: &Tensor) -> Result<Tensor> {
        self.apply(x, Tensor::sum)
    }

    /// The maximum or the minimum. The maximum of no elements is the dtype's lowest value, and the minimum its highest.
    fn extreme(&self, x: &Tensor, greatest: bool) -> Result<Tensor> {
        if !x.is_empty() {
            return self.apply(x, if greatest { Tensor::max } else { Tensor::min });
        }
        let shape: Shape = self.axes().resolve("reduce", x.shape())?.reduce(x.shape());
        match x.dtype().integer_range() {
            Some((low, high)) => Tensor::full(shape, if greatest { low } else { high }, x.dtype(), x.device()),
            None => Tensor::full(shape, if greatest { -f64::INFINITY } else { f64::INFINITY }, x.dtype(), x.device()),
        }
    }
}

/// Makes a reduction operator. `op` may return a wider dtype, and its result is cast back to that of the input.
fn reduce(
    attributes: &Attributes,
    axes_are_input: bool,
    op: fn(&Tensor, &ReducedAxes) -> Result<Tensor>,
) -> Result<Operator> {
    let axes = AttributeOrInput::parse(attributes, "axes", 1, axes_are_input)?;
    let keep = attributes.flag_or("keepdims", true)?;
    let none_is_all = !attributes.flag_or("noop_with_empty_axes", false)?;
    let operator = Operator::new(move |call| {
        let (x, axes) = (call.input(0)?, axes.optional(call)?.unwrap_or_default());
        let axes = axes_among(x.rank(), if axes.is_empty() && none_is_all { None } else { Some(&axes) })?;
        op(x, &ReducedAxes { axes, keep })?.cast(x.dtype())
    });
    Ok(operator.host_inputs(&[1]))
}

fn sum_of_squares(x: &Tensor, over: &ReducedAxes) -> Result<Tensor> {
    let x = x.widened()?;
    over.sum(&x.mul(&x)?)
}

fn l2_norm(x: &Tensor, over: &ReducedAxes) -> Result<Tensor> {
    if x.dtype().is_float() {
        return sum_of_squares(x, over)?.sqrt();
    }
    // The integer square root. One step of Newton's method restores the digits that F32 lacks, and leaves the root
    // either right or one too large.
    let sum = sum_of_squares(&x.cast(DType::I64)?, over)?;
    let guess = sum.cast(DType::F32)?.sqrt()?.round()?.cast(DType::I64)?;
    let root = guess.add(sum.div(&guess)?)?.div(2)?;
    root.sub(root.mul(&root)?.gt(sum)?.cast(DType::I64)?)
}

fn log_sum(x: &Tensor, over: &ReducedAxes) -> Result<Tensor> {
    as_float(&over.sum(&x.widened()?)?)?.log()
}

fn log_sum_exp(x: &Tensor, over: &ReducedAxes) -> Result<Tensor> {
    over.apply(&as_exact_float(x)?, Tensor::logsumexp)
}

fn mean(x: &Tensor, over: &ReducedAxes) -> Result<Tensor> {
    if x.dtype().is_float() {
        return over.apply(x, Tensor::mean);
    }
    over.sum(&x.cast(DType::I64)?)?.div(over.axes.iter().map(|&axis| x.shape()[axis]).product::<usize>())
}

fn position_of(attributes: &Attributes, op: fn(&Tensor, isize) -> Result<Tensor>) -> Result<Operator> {
    let (axis, keep) = (attributes.int_or("axis", 0)?, attributes.flag_or("keepdims", true)?);
    let last = attributes.flag_or("select_last_index", false)?;
    unary(move |x| {
        let at = axis_among(x.rank(), axis)?;
        let axis = at as isize;
        let position = match last {
            true => op(&x.flip(axis)?, axis)?.cast(DType::I64)?.neg()?.add(x.shape()[at] as i64 - 1)?,
            false => op(x, axis)?.cast(DType::I64)?,
        };
        if keep { position.unsqueeze(axis) } else { Ok(position) }
    })
}

/// `identity` is the result of `scan` over no elements.
fn cumulative(attributes: &Attributes, scan: fn(&Tensor, isize) -> Result<Tensor>, identity: u8) -> Result<Operator> {
    let (reverse, exclusive) = (attributes.flag_or("reverse", false)?, attributes.flag_or("exclusive", false)?);
    let operator = Operator::new(move |call| {
        let x = call.input(0)?;
        let at = axis_among(x.rank(), call.int(1)?)?;
        let axis = at as isize;
        let directed = |x: &Tensor| if reverse { x.flip(axis) } else { Ok(x.clone()) };
        let mut terms = directed(x)?;
        if exclusive {
            let widths: Vec<_> = (0..x.rank()).map(|other| (usize::from(other == at), 0)).collect();
            terms = terms.pad(&widths, PadMode::constant(identity))?.narrow(axis, 0, x.shape()[at])?;
        }
        directed(&scan(&terms, axis)?)?.cast(x.dtype())
    });
    Ok(operator.host_inputs(&[1]))
}

//! Helpers that read and check a node's inputs and attributes: axes, sizes, numbers and named choices.

use super::OpCall;
use crate::error::{ensure, error};
use crate::layout::{MAX_ELEMENTS, MAX_RANK};
use crate::onnx::attributes::Attributes;
use crate::{Operand, Result, Scalar, Tensor};

/// A list of sizes, axes or scales that is longer than this is refused before it is read. No valid list comes near it.
const LONGEST_LIST: usize = 1 << 20;

impl OpCall<'_> {
    pub(super) fn all_inputs(&self) -> Result<Vec<&Tensor>> {
        (0..self.inputs.len()).map(|index| self.input(index)).collect()
    }

    /// The elements of a host input, or none if the input is omitted.
    pub(super) fn numbers(&self, index: usize) -> Result<Vec<Scalar>> {
        let Some(input) = self.optional(index) else { return Ok(Vec::new()) };
        ensure!(input.len() <= LONGEST_LIST, Shape, "input {index} must be a short list, not {:?}", input.shape());
        Ok(input.to_scalars()?.collect())
    }

    /// The integers of a required host input.
    pub(super) fn ints(&self, index: usize) -> Result<Vec<i64>> {
        let dtype = self.input(index)?.dtype();
        ensure!(!dtype.is_float(), DType, "input {index} must hold integers, not {dtype}");
        self.numbers(index)?.into_iter().map(|number| number.to_integer("an input", dtype)).collect()
    }

    /// A required input that has one element, reshaped to rank 0.
    pub(super) fn single(&self, index: usize) -> Result<Tensor> {
        let input = self.input(index)?;
        ensure!(input.len() == 1, Shape, "input {index} must be one number, not {:?}", input.shape());
        input.reshape([])
    }

    /// The one element of a required host input.
    pub(super) fn number(&self, index: usize) -> Result<Scalar> {
        drop(self.single(index)?);
        Ok(self.numbers(index)?[0])
    }

    /// The one element of an optional host input.
    pub(super) fn optional_number(&self, index: usize) -> Result<Option<Scalar>> {
        self.optional(index).map(|_| self.number(index)).transpose()
    }

    /// The one integer of a required host input.
    pub(super) fn int(&self, index: usize) -> Result<i64> {
        drop(self.single(index)?);
        Ok(self.ints(index)?[0])
    }

    /// The element of a one-element input, if it is already on the host and so can be read without waiting for the
    /// device.
    pub(super) fn known_number(&self, index: usize) -> Result<Option<Scalar>> {
        let known = self.known.get(index).and_then(Option::as_ref).filter(|known| known.len() == 1);
        Ok(known.map(Tensor::to_scalars).transpose()?.and_then(|mut numbers| numbers.next()))
    }

    /// An input as the second operand of an elementwise op on `x`. A known scalar is passed as a number, which needs no
    /// buffer on the device.
    pub(super) fn operand(&self, index: usize, x: &Tensor) -> Result<Operand> {
        let input = self.input(index)?;
        Ok(match self.known_number(index)? {
            Some(number) if input.rank() <= x.rank() && input.dtype() == x.dtype() => number.into(),
            _ => input.into(),
        })
    }
}

/// A list of integers that is an attribute in old opsets and a host input in newer ones, as the `axes` of `Squeeze`
/// are.
pub(super) struct AttributeOrInput {
    name: &'static str,
    input: usize,
    attribute: Option<Vec<i64>>,
}

impl AttributeOrInput {
    pub fn parse(attributes: &Attributes, name: &'static str, input: usize, has_moved: bool) -> Result<Self> {
        let attribute = if has_moved { None } else { attributes.ints(name)?.map(<[i64]>::to_vec) };
        Ok(Self { name, input, attribute })
    }

    pub fn optional(&self, call: &OpCall) -> Result<Option<Vec<i64>>> {
        if call.optional(self.input).is_none() {
            return Ok(self.attribute.clone());
        }
        ensure!(self.attribute.is_none(), Format, "`{}` is given both as an attribute and as an input", self.name);
        call.ints(self.input).map(Some)
    }

    pub fn required(&self, call: &OpCall) -> Result<Vec<i64>> {
        self.optional(call)?.ok_or_else(|| error!(Format, "`{}` is required, and missing", self.name))
    }
}

impl Attributes {
    /// Reads a string attribute, and returns the value that `choices` pairs it with. The first choice is the default.
    pub(super) fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.string(name)?.unwrap_or(choices[0].0);
        choices.iter().find(|(word, _)| *word == given).map(|&(_, meaning)| meaning).ok_or_else(|| {
            let words: Vec<&str> = choices.iter().map(|&(word, _)| word).collect();
            error!(Unsupported, "the attribute `{name}` is {given:?}, and must be one of {}", words.join(", "))
        })
    }

    /// Reads a list that has one or two integers for each axis, none below `least`. An absent attribute gives an empty
    /// list.
    pub(super) fn sizes(&self, name: &str, least: usize) -> Result<Vec<usize>> {
        let values = self.ints(name)?.unwrap_or_default();
        ensure!(values.len() <= 2 * MAX_RANK, Format, "`{name}` has {} numbers, too many for any tensor", values.len());
        sizes_from(least, name, values)
    }

    /// Reads an integer attribute that must be positive.
    pub(super) fn count(&self, name: &str) -> Result<Option<usize>> {
        self.int(name)?.map(|value| size_from(1, name, value)).transpose()
    }
}

/// Checks that `value` is at least `least`, and small enough to be the size of an axis. The product of two such numbers
/// cannot overflow.
pub(super) fn size_from(least: usize, name: &str, value: i64) -> Result<usize> {
    let size = usize::try_from(value).ok().filter(|size| (least..=MAX_ELEMENTS).contains(size));
    size.ok_or_else(|| error!(InvalidArgument, "`{name}` has {value}, and must be from {least} to {MAX_ELEMENTS}"))
}

pub(super) fn sizes_from(least: usize, name: &str, values: &[i64]) -> Result<Vec<usize>> {
    values.iter().map(|&value| size_from(least, name, value)).collect()
}

/// Resolves an axis, which counts from the end if it is negative.
pub(in crate::onnx) fn axis_among(rank: usize, axis: i64) -> Result<usize> {
    let count = rank as i64;
    ensure!((-count..count).contains(&axis), Shape, "there is no axis {axis} in a tensor of rank {rank}");
    Ok(axis.rem_euclid(count) as usize)
}

/// Resolves a list of axes, which must be distinct. `None` means all the axes.
pub(super) fn axes_among(rank: usize, axes: Option<&[i64]>) -> Result<Vec<usize>> {
    let Some(axes) = axes else { return Ok((0..rank).collect()) };
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = axis_among(rank, axis)?;
        ensure!(!resolved.contains(&axis), Shape, "the axes {axes:?} name axis {axis} twice");
        resolved.push(axis);
    }
    Ok(resolved)
}

/// Converts axes to the signed type that [`Tensor`]'s methods take.
pub(super) fn signed(axes: impl IntoIterator<Item = usize>) -> Vec<isize> {
    axes.into_iter().map(|axis| axis as isize).collect()
}

/// The shape of a tensor that must have `N` axes. `what` describes that shape for the error.
pub(super) fn dimensions<const N: usize>(x: &Tensor, what: &str) -> Result<[usize; N]> {
    x.shape().try_into().map_err(|_| error!(Shape, "it needs {what}, not {:?}", x.shape()))
}

pub(super) fn expect_shape(name: &str, x: &Tensor, shape: &[usize]) -> Result<()> {
    ensure!(x.shape() == shape, Shape, "`{name}` must have the shape {shape:?}, not {:?}", x.shape());
    Ok(())
}

pub(super) fn expect_rank_from(least: usize, x: &Tensor) -> Result<()> {
    ensure!(x.rank() >= least, Shape, "it needs at least {least} axes, not {:?}", x.shape());
    Ok(())
}

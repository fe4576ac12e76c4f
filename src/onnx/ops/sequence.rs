//! The operators on sequences and optionals. Those are not tensors, so the runner computes these operators itself.

use super::arguments::{axis_among, size_from, sizes_from};
use crate::error::{ensure, error};
use crate::onnx::attributes::Attributes;
use crate::{Result, Tensor};

/// What a node does. An optional that holds a value is just that value.
#[derive(Clone, Copy)]
pub(in crate::onnx) enum SequenceOp {
    At,
    /// Like `At`, but a tensor in place of the sequence stands for each of its elements. `SequenceMap` needs this.
    AtOrWhole,
    Concat {
        axis: i64,
        is_new_axis: bool,
    },
    Construct,
    Erase,
    Insert,
    /// The length of the first input, which any other sequence among the inputs must have too.
    Length,
    Split {
        axis: i64,
        keeps_axis: bool,
    },
    Optional,
    GetElement,
    HasElement,
}

/// An operator's name, the least and the most inputs that it takes, and the function that reads its attributes.
type Row = (&'static str, [usize; 2], fn(&Attributes) -> Result<SequenceOp>);

pub(in crate::onnx) const OPERATORS: &[Row] = &[
    ("ConcatFromSequence", [1, 1], |attributes| {
        let axis = attributes.required("axis", Attributes::int)?;
        Ok(SequenceOp::Concat { axis, is_new_axis: attributes.flag_or("new_axis", false)? })
    }),
    ("Optional", [0, 1], |_| Ok(SequenceOp::Optional)),
    ("OptionalGetElement", [1, 1], |_| Ok(SequenceOp::GetElement)),
    ("OptionalHasElement", [0, 1], |_| Ok(SequenceOp::HasElement)),
    ("SequenceAt", [2, 2], |_| Ok(SequenceOp::At)),
    ("SequenceConstruct", [1, usize::MAX], |_| Ok(SequenceOp::Construct)),
    // An empty sequence has no dtype here. It takes that of the tensors that are put in it.
    ("SequenceEmpty", [0, 0], |attributes| attributes.int("dtype").map(|_| SequenceOp::Construct)),
    ("SequenceErase", [1, 2], |_| Ok(SequenceOp::Erase)),
    ("SequenceInsert", [2, 3], |_| Ok(SequenceOp::Insert)),
    ("SequenceLength", [1, 1], |_| Ok(SequenceOp::Length)),
    ("SplitToSequence", [1, 2], |attributes| {
        Ok(SequenceOp::Split { axis: attributes.int_or("axis", 0)?, keeps_axis: attributes.flag_or("keepdims", true)? })
    }),
];

/// The most tensors in a sequence. Each takes host memory that no `memory_limit` counts, even if it is empty.
pub(in crate::onnx) const MAX_SEQUENCE_LEN: usize = 1 << 16;

impl SequenceOp {
    /// The operator of this name, for a node with this many inputs, if it is one of these.
    pub fn parse(name: &str, attributes: &Attributes, inputs: usize) -> Option<Result<Self>> {
        let &(_, [least, most], parse) = OPERATORS.iter().find(|row| row.0 == name)?;
        Some(parse(attributes).and_then(|op| {
            ensure!((least..=most).contains(&inputs), Format, "it cannot have {inputs} inputs");
            attributes.expect_all_taken().map(|()| op)
        }))
    }

    /// Whether the input at this position is a position or a list of sizes, which is read on the host.
    pub fn reads_on_host(self, input: usize) -> bool {
        matches!((self, input), (Self::At | Self::AtOrWhole | Self::Erase | Self::Split { .. }, 1) | (Self::Insert, 2))
    }
}

/// The integers of a tensor on the host.
fn integers(x: &Tensor) -> Result<Vec<i64>> {
    ensure!(x.len() <= MAX_SEQUENCE_LEN, Shape, "it needs a short list of integers, not {:?}", x.shape());
    x.to_scalars()?.map(|number| number.to_integer("a position or a size", x.dtype())).collect()
}

/// Resolves a position in a sequence of `len`, which counts from the end if it is negative. It must be below `bound`.
pub(in crate::onnx) fn position_among(position: &Tensor, len: usize, bound: usize) -> Result<usize> {
    let [given] = integers(position)?[..] else {
        return Err(error!(Shape, "the position must be one number, not {:?}", position.shape()));
    };
    let resolved = usize::try_from(if given < 0 { given + len as i64 } else { given }).ok();
    resolved
        .filter(|&at| at < bound)
        .ok_or_else(|| error!(Index, "there is no position {given} in a sequence of {len}"))
}

/// Cuts an axis into the listed sizes, or into parts of one size, of which the last may be shorter.
pub(in crate::onnx) fn split(x: &Tensor, sizes: Option<&Tensor>, axis: i64, keeps_axis: bool) -> Result<Vec<Tensor>> {
    let axis = axis_among(x.rank(), axis)?;
    let size = x.shape()[axis];
    let listed = match sizes {
        Some(sizes) if sizes.rank() > 0 => sizes_from(0, "split", &integers(sizes)?)?,
        _ => {
            let each = sizes.map_or(Ok(1), |each| size_from(1, "split", integers(each)?[0]))?;
            expect_length(size.div_ceil(each))?;
            (0..size).step_by(each).map(|start| each.min(size - start)).collect()
        }
    };
    let parts = x.split(axis as isize, &listed)?;
    if keeps_axis || sizes.is_some() {
        Ok(parts)
    } else {
        parts.iter().map(|part| part.squeeze(axis as isize)).collect()
    }
}

pub(in crate::onnx) fn concat(parts: &[&Tensor], axis: i64, is_new_axis: bool) -> Result<Tensor> {
    let first = parts.first().ok_or_else(|| error!(Shape, "the sequence is empty, so the result has no shape"))?;
    let axis = axis_among(first.rank() + usize::from(is_new_axis), axis)? as isize;
    if is_new_axis { Tensor::stack(parts, axis) } else { Tensor::concat(parts, axis) }
}

pub(in crate::onnx) fn expect_length(len: usize) -> Result<()> {
    ensure!(
        len <= MAX_SEQUENCE_LEN,
        Unsupported,
        "a sequence of {len} tensors is past the limit of {MAX_SEQUENCE_LEN}"
    );
    Ok(())
}

//! The rules by which an operator's row states the dtypes of its outputs. The loader applies them to the whole graph,
//! to find the casts that do nothing and the patterns that are in a half type.

use crate::DType;
use crate::onnx::attributes::Attributes;

/// Gives the dtype of the output at this position. `None` means unknown, which is always safe: it only keeps a
/// rewrite from applying. A debug build checks every other answer in each run.
pub(in crate::onnx) type DtypeRule = fn(&NodeDtypes, usize) -> Option<DType>;

/// The first output has the dtype of the first input.
pub(super) const SAME: DtypeRule = |node, output| node.input(0).filter(|_| output == 0);
/// Every output has the dtype of the first input.
pub(super) const ALL_SAME: DtypeRule = |node, _| node.input(0);
/// The first output has the dtype of the first input, and the second holds indices.
pub(super) const WITH_INDICES: DtypeRule = |node, output| if output == 0 { node.input(0) } else { Some(DType::I64) };
/// The output holds indices or sizes.
pub(super) const INDICES: DtypeRule = |_, _| Some(DType::I64);
pub(super) const BOOL: DtypeRule = |_, _| Some(DType::Bool);

/// What a [`DtypeRule`] may look at.
pub(in crate::onnx) struct NodeDtypes<'a> {
    pub attributes: &'a Attributes,
    /// `None` for an input that is omitted, or whose dtype is unknown. The last input is never an omitted one.
    pub inputs: &'a [Option<DType>],
}

impl NodeDtypes<'_> {
    pub(super) fn input(&self, index: usize) -> Option<DType> {
        *self.inputs.get(index)?
    }

    /// The dtype of the inputs from `first` on, if they all have the same one.
    pub(super) fn shared_from(&self, first: usize) -> Option<DType> {
        self.input(first).filter(|&dtype| self.inputs[first..].iter().all(|&other| other == Some(dtype)))
    }

    /// The dtype that an attribute names. It is `None` for the value 0, which means that the attribute is not set.
    pub(super) fn attribute(&self, name: &str) -> Option<DType> {
        self.attributes.dtype(name).ok()?
    }
}

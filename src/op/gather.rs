//! gather and index_select: copying elements from the positions along one axis that a tensor of indices names.

use super::binding_ranges::Cut;
use super::limits::memory_work;
use super::shader::{Format, ShaderFile, shader_file};
use super::{Kind, Op, Plan, ShaderLaunch, Slot, Spec};
use crate::error::ensure;
use crate::layout::{Layout, Shape, Walk, checked_shape, resolve_axis};
use crate::{DType, Result};

static FILE: ShaderFile = shader_file!("gather.wgsl");

const GROUP: usize = 256;

/// The inputs are the source, and the indices broadcast to the output's shape.
#[derive(Clone, Debug)]
pub(crate) struct Gather {
    pub axis: usize,
    /// The size of that axis in the whole tensor.
    pub size: usize,
    /// Where the source starts along that axis. It is 0 unless the tensor is too large to bind, and this op is one
    /// piece.
    pub range_start: usize,
}

impl Gather {
    /// NumPy's `take`: the shape of the indices replaces the axis.
    pub fn index_select(x: &Spec, axis: isize, indices: &Spec) -> Result<Op> {
        let name = "index_select";
        let axis = resolve_axis(name, axis, x.shape())?;
        let (before, after) = (axis, x.layout.rank() - axis - 1);
        let shape = checked_shape(name, &[&x.shape()[..axis], indices.shape(), &x.shape()[axis + 1..]].concat())?;
        let zeros = |count| std::iter::repeat_n(0, count);
        let index_strides = zeros(before).chain(indices.layout.strides.clone()).chain(zeros(after)).collect();
        let indices = indices.viewed(Layout { shape, strides: index_strides, offset: indices.layout.offset });
        Self::op(name, x, axis, indices)
    }

    /// PyTorch's `gather`: the result has the shape of the indices.
    pub fn gather(x: &Spec, axis: isize, indices: &Spec) -> Result<Op> {
        let name = "gather";
        let axis = resolve_axis(name, axis, x.shape())?;
        let within = |other: usize| other == axis || indices.shape()[other] <= x.shape()[other];
        ensure!(
            indices.layout.rank() == x.layout.rank() && (0..x.layout.rank()).all(within),
            Shape,
            "{name}: indices of shape {:?} do not fit {:?}; they need its rank, and no size larger than its own but along axis {axis}",
            indices.shape(),
            x.shape()
        );
        let mut used = x.clone();
        (0..x.layout.rank())
            .filter(|&other| other != axis)
            .for_each(|other| used.layout.shape[other] = indices.shape()[other]);
        Self::op(name, &used, axis, indices.clone())
    }

    fn op(name: &'static str, x: &Spec, axis: usize, indices: Spec) -> Result<Op> {
        let size = x.shape()[axis];
        expect_indices(name, &indices, size)?;
        let output = Spec::dense(x.dtype, indices.shape().clone());
        let kind = Kind::Gather(Self { axis, size, range_start: 0 });
        Ok(Op::new(name, [x.clone(), indices], [output], kind))
    }

    /// How to cut the op across `axis` of `operand`. Only the source has the indexed axis, and only the indices and the
    /// output have the axes that replace it.
    pub(super) fn cut(&self, op: &Op, operand: usize, axis: usize) -> Cut {
        let in_place = op.outputs[0].layout.rank() + 1 - op.inputs[0].layout.rank();
        let (in_source, in_output) = match operand {
            _ if axis < self.axis => (Some(axis), Some(axis)),
            0 => (Some(axis), (axis > self.axis).then(|| axis + in_place - 1)),
            _ => ((axis >= self.axis + in_place).then(|| axis + 1 - in_place), Some(axis)),
        };
        vec![in_source, in_output, in_output]
    }

    /// The source with the output's shape, at the start of the indexed axis.
    pub fn source(&self, x: &Layout, shape: &Shape) -> Layout {
        let (before, after) = (&x.strides[..self.axis], &x.strides[self.axis + 1..]);
        let replaced = std::iter::repeat_n(&0, shape.len() - before.len() - after.len());
        let strides = before.iter().chain(replaced).chain(after).copied().collect();
        Layout { shape: shape.clone(), strides, offset: x.offset }
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (x, indices, output) = (&op.inputs[0], &op.inputs[1], &op.outputs[0]);
        let source = self.source(&x.layout, output.shape());
        let (format, len) = (Format::bits(x.dtype), output.layout.len());
        plan.push(
            ShaderLaunch::new(&FILE, "gather")
                .element(format)
                .input("x", Slot::Input(0), format)
                .indices(Slot::Input(1), indices)
                .output("out", Slot::Output(0), format)
                .param(len)
                .param(self.size)
                .param(x.layout.strides[self.axis])
                .param(self.range_start)
                .param(x.shape()[self.axis])
                .param_walk(&Walk::new(&[&output.layout, &indices.layout, &source]))
                .groups(len.div_ceil(GROUP), 4 * memory_work(len)),
        );
    }
}

/// The checks of indices into an axis of `size` that do not need the indices' values.
pub(super) fn expect_indices(op: &str, indices: &Spec, size: usize) -> Result<()> {
    ensure!(
        matches!(indices.dtype, DType::I32 | DType::U32 | DType::I64),
        DType,
        "{op}: indices must be I32, U32 or I64, not {}; cast them, as in `indices.cast(DType::I32)`",
        indices.dtype
    );
    ensure!(size > 0 || indices.layout.is_empty(), Index, "{op}: the axis has size 0, so every index is out of range");
    Ok(())
}

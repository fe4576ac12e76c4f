//! scatter and scatter_add: a copy of a tensor, changed at the positions along one axis that a tensor of indices names.
//!
//! The plan copies the tensor, sorts the indices so that duplicates are adjacent, and then writes each position once.
//! `shaders/scatter.wgsl` describes the steps.

use super::gather::expect_indices;
use super::limits::memory_work;
use super::shader::{Def, Format, ShaderFile, shader_file};
use super::{Chain, Function, Kind, Op, Plan, ShaderLaunch, Slot, Sort, Spec};
use crate::error::ensure;
use crate::layout::{Layout, Shape, Walk, resolve_axis};
use crate::{DType, Result};

static FILE: ShaderFile = shader_file!("scatter.wgsl");

const GROUP: usize = 256;
/// The duplicates that one pass of `scatter_sum` adds up. It must equal the shader's constant.
const FAN: usize = 32;

/// The inputs are `x`, the indices and the source.
#[derive(Clone, Debug)]
pub(crate) struct Scatter {
    pub axis: usize,
    /// The scalar op, such as `add`, that combines the old value with the new ones. Without it, the last new value
    /// replaces the old.
    pub fold: Option<&'static str>,
}

impl Scatter {
    pub fn op(fold: Option<&'static str>, [x, indices, source]: [&Spec; 3], axis: isize) -> Result<Op> {
        let name = if fold == Some("add") { "scatter_add" } else { "scatter" };
        let (axis, rank) = (resolve_axis(name, axis, x.shape())?, x.layout.rank());
        source.expect_dtype(name, x.dtype)?;
        let fits = |at: usize| {
            indices.shape()[at] <= source.shape()[at] && (at == axis || indices.shape()[at] <= x.shape()[at])
        };
        ensure!(
            indices.layout.rank() == rank && source.layout.rank() == rank && (0..rank).all(fits),
            Shape,
            "{name}: indices of shape {:?} do not fit the source {:?} and the target {:?}; all need one rank, and no size of \
             the indices may pass the source's, nor the target's but along axis {axis}",
            indices.shape(),
            source.shape(),
            x.shape()
        );
        expect_indices(name, indices, x.shape()[axis])?;
        let (inputs, output) =
            (vec![x.clone(), indices.clone(), source.clone()], Spec::dense(x.dtype, x.shape().clone()));
        Ok(Op::new(name, inputs, [output], Kind::Scatter(Self { axis, fold })))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (x, indices, source, output) = (&op.inputs[0], &op.inputs[1], &op.inputs[2], &op.outputs[0]);
        let copy = Chain { owns_last_word: true, ..Chain::copy(x.dtype) };
        plan.include(&copy.into_op(vec![x.clone()], output.clone()), &[Slot::Input(0)], &[Slot::Output(0)]);
        let (count, len) = (indices.layout.len(), indices.shape()[self.axis]);
        if count == 0 {
            return;
        }
        let views = [indices, source, x, output];
        let lines =
            views.map(|spec| Layout { shape: indices.shape().clone(), ..spec.layout.clone() }.without(self.axis));
        let lines = Walk::new(&lines.each_ref());
        let start = |entry, reach: usize| {
            ShaderLaunch::new(&FILE, entry)
                .param(count)
                .param(len)
                .param(x.shape()[self.axis])
                .param(reach)
                .param_vec4(views.map(|spec| spec.layout.strides[self.axis]))
                .param_walk(&lines)
                .groups(count.div_ceil(GROUP), 8 * memory_work(count))
        };

        let [unsorted, targets, order] = [(); 3].map(|()| plan.temporary(DType::U32, count));
        plan.push(start("scatter_targets", 1).indices(Slot::Input(1), indices).output("out", unsorted, DType::U32));
        let by_line = Spec::dense(DType::U32, Shape::from_iter([lines.len(), len]));
        plan.include(
            &Sort { axis: 1, descending: false }.into_op(op.name, &by_line, len),
            &[unsorted],
            &[targets, order],
        );

        let format = if self.fold.is_some() { x.dtype.into() } else { Format::bits(x.dtype) };
        let with_entries = |entry, reach, sums| {
            start(entry, reach)
                .element(format)
                .input("targets", targets, DType::U32)
                .input("order", order, DType::U32)
                .input("source", Slot::Input(2), format)
                .optional_input("sums", sums, format.widened())
                .function("plus", Function::known(self.fold.unwrap_or("add"), x.dtype))
        };
        let (mut reach, mut sums) = (1, None);
        while self.fold.is_some() && reach * FAN < len {
            let next = plan.temporary(x.dtype.widened(), count);
            plan.push(with_entries("scatter_sum", reach, sums).output("out", next, format.widened()));
            (reach, sums) = (reach * FAN, Some(next));
        }
        plan.push(
            with_entries("scatter_write", reach, sums)
                .define(Def::Forward("new_value", if self.fold.is_some() { "accumulation" } else { "replacement" }))
                .input("x", Slot::Input(0), format)
                .output("out", Slot::Output(0), format),
        );
    }
}

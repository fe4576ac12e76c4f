//! Layer and RMS normalisation of a last axis of at most [`MAX_LINE`](super::MAX_LINE) elements.

use super::limits::memory_work;
use super::shader::{ShaderFile, shader_file};
use super::teams::TEAMS;
use super::vec4::RowAccess;
use super::{Kind, Op, Plan, Slot, Spec};
use crate::DType;
use crate::layout::Walk;

static FILE: ShaderFile = shader_file!("norm.wgsl", TEAMS);

/// The inputs are `x`, then a weight if any, then a bias if any. Those two have rank 1 and the dtype of `x`.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    /// Whether the mean is subtracted first: true for layer norm, and false for RMS norm.
    pub centred: bool,
    pub eps: f64,
}

impl Norm {
    /// `dtype` is the output's. It is that of `x`, or the widened one if more ops follow before the result is rounded.
    pub fn into_op(self, name: &'static str, inputs: &[&Spec], dtype: DType) -> Op {
        let output = Spec::dense(dtype, inputs[0].shape().clone());
        Op::new(name, inputs.iter().copied().cloned(), [output], Kind::Norm(self))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let x = &op.inputs[0];
        let last = x.layout.rank() - 1;
        let rows = Walk::new(&[&x.layout.without(last)]);
        let (len, stride) = (x.shape()[last], x.layout.strides[last]);
        let operands = op.inputs.iter().chain(&op.outputs).map(|spec| (spec, spec.layout.rank() - 1));
        let row_access = RowAccess::new(&plan.limits, operands, &rows, (len, stride));
        let mut launch = row_access
            .launch(&FILE, ["normalize_rows", "normalize_vec4"])
            .element(x.dtype)
            .flag("ROUNDS_TO_HALF", op.outputs[0].dtype.size() == 2)
            .flag("CENTRED", self.centred)
            .bind("x", Slot::Input(0), x.dtype, row_access.read())
            .bind("out", Slot::Output(0), op.outputs[0].dtype, row_access.write())
            .param(rows.len())
            .param(len)
            .param(stride);
        for (name, index) in [("weight", 1), ("bias", 2)] {
            let layout = op.inputs.get(index).map(|spec| &spec.layout);
            launch = launch
                .bind_optional(name, layout.map(|_| Slot::Input(index)), x.dtype, row_access.read())
                .param(layout.map_or(0, |layout| layout.offset))
                .param(layout.map_or(0, |layout| layout.strides[0]));
        }
        launch = launch.param_float(x.dtype, self.eps).param_walk(&rows);
        plan.push(row_access.teams.apply(launch, rows.len(), 4 * memory_work(x.layout.len())));
    }
}

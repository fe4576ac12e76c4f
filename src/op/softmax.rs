//! softmax and log_softmax along one axis of at most [`MAX_LINE`](super::MAX_LINE) elements.

use super::limits::memory_work;
use super::shader::{ShaderFile, shader_file};
use super::teams::TEAMS;
use super::vec4::RowAccess;
use super::{Kind, Op, Plan, Slot, Spec};
use crate::layout::Walk;

static FILE: ShaderFile = shader_file!("softmax.wgsl", TEAMS);

/// The op has one float input, and an output of the same shape.
#[derive(Clone, Debug)]
pub(crate) struct Softmax {
    pub axis: usize,
    pub log: bool,
}

impl Softmax {
    pub fn into_op(self, name: &'static str, x: &Spec) -> Op {
        let output = Spec::dense(x.dtype, x.shape().clone());
        Op::new(name, [x.clone()], [output], Kind::Softmax(self))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (x, output) = (&op.inputs[0], &op.outputs[0]);
        let lines = Walk::new(&[&x.layout.without(self.axis), &output.layout.without(self.axis)]);
        let (len, stride) = (x.shape()[self.axis], x.layout.strides[self.axis]);
        let row_access = RowAccess::new(&plan.limits, [(x, self.axis), (output, self.axis)], &lines, (len, stride));
        let launch = row_access
            .launch(&FILE, ["softmax", "softmax_vec4"])
            .element(x.dtype)
            .flag("LOG", self.log)
            .flag("ROUNDS_TO_HALF", x.dtype.size() == 2)
            .bind("x", Slot::Input(0), x.dtype, row_access.read())
            .bind("out", Slot::Output(0), x.dtype, row_access.write())
            .param(lines.len())
            .param(len)
            .param(stride)
            .param(output.layout.strides[self.axis])
            .param_walk(&lines);
        plan.push(row_access.teams.apply(launch, lines.len(), 6 * memory_work(x.layout.len())));
    }
}

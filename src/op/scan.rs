//! Prefix sums or products along one axis. A line that is too long for one team also needs a scan of its chunks' totals.

use super::limits::memory_work;
use super::shader::{ShaderFile, shader_file};
use super::teams::{TEAMS, Teams};
use super::{Function, Kind, Op, Plan, Reduction, ShaderLaunch, Slot, Spec};
use crate::DType;
use crate::layout::{Shape, Walk};

static FILE: ShaderFile = shader_file!("scan.wgsl", TEAMS);

/// The most consecutive elements for one member of a team. With this many, a team's loads still share cache lines.
const MAX_RUN: usize = 8;

/// The op has one input, and an output of the same shape.
#[derive(Clone, Debug)]
pub(crate) struct Scan {
    pub axis: usize,
    /// Whether it takes products, and not sums.
    pub multiplies: bool,
}

impl Scan {
    pub fn into_op(self, name: &'static str, x: &Spec) -> Op {
        let output = Spec::dense(Reduction::Sum.result_dtype(x.dtype), x.shape().clone());
        Op::new(name, [x.clone()], [output], Kind::Scan(self))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (x, output) = (&op.inputs[0], &op.outputs[0]);
        let dtype = output.dtype.widened();
        let lines = Walk::new(&[&x.layout.without(self.axis), &output.layout.without(self.axis)]);
        let (len, stride) = (x.shape()[self.axis], x.layout.strides[self.axis]);
        let teams = Teams::new(&lines, len, stride);
        let run_len = len.div_ceil(teams.size).min(MAX_RUN);
        let chunks = len.div_ceil(teams.size * run_len);
        let start = |entry| {
            let launch = ShaderLaunch::new(&FILE, entry)
                .element(dtype)
                .input("x", Slot::Input(0), x.dtype)
                .cast("widen", x.dtype, dtype)
                .function("plus", Function::known(if self.multiplies { "mul" } else { "add" }, dtype))
                .function("negate", Function::known("neg", dtype))
                .cast("from_u32", DType::U32, dtype)
                .flag("MULTIPLIES", self.multiplies)
                .param(lines.len())
                .param(chunks)
                .param(len)
                .param(run_len)
                .param(stride)
                .param(output.layout.strides[self.axis])
                .param_walk(&lines);
            teams.apply(launch, lines.len() * chunks, 3 * memory_work(x.layout.len()))
        };
        let carries = (chunks > 1).then(|| {
            let [totals, carries] = [(); 2].map(|()| plan.temporary(dtype, lines.len() * chunks));
            plan.push(start("scan_totals").output("out", totals, dtype));
            let by_line = Spec::dense(dtype, Shape::from_iter([lines.len(), chunks]));
            plan.include(&Self { axis: 1, ..*self }.into_op(op.name, &by_line), &[totals], &[carries]);
            carries
        });
        plan.push(start("scan").optional_input("carries", carries, dtype).output("out", Slot::Output(0), output.dtype));
    }
}

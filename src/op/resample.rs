//! Resampling one axis: each output is a weighted sum of a run of consecutive inputs, by tables that the host computes.

use super::limits::memory_work;
use super::shader::{ShaderFile, shader_file};
use super::teams::{MAX_TAPS, TEAMS, Teams};
use super::{Kind, Op, Plan, ShaderLaunch, Slot, Spec};
use crate::error::ensure;
use crate::layout::{Layout, Walk, checked_shape};
use crate::{DType, Result};

static FILE: ShaderFile = shader_file!("resample.wgsl", TEAMS);

/// The inputs are `x`; for each output position, the start and length of its run, as dense U32 `[size, 2]`;
/// and that run's weights, as dense `[size, taps]` in the widened dtype of `x`.
#[derive(Clone, Debug)]
pub(crate) struct Resample {
    pub axis: usize,
}

impl Resample {
    /// `dtype` is the output's, which widens to the same dtype as that of `x`.
    pub fn into_op(self, name: &'static str, [x, runs, weights]: [&Spec; 3], dtype: DType) -> Result<Op> {
        let taps = weights.shape()[1];
        ensure!(
            taps <= MAX_TAPS,
            Unsupported,
            "{name}: a filter over {taps} positions is past {MAX_TAPS}; shrink in two steps"
        );
        let mut shape = x.shape().clone();
        shape[self.axis] = runs.shape()[0];
        let output = Spec::dense(dtype, checked_shape(name, &shape)?);
        Ok(Op::new(name, [x.clone(), runs.clone(), weights.clone()], [output], Kind::Resample(self)))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (x, weights, output) = (&op.inputs[0], &op.inputs[2], &op.outputs[0]);
        let (len, taps) = (output.layout.len(), weights.shape()[1]);
        let mut start = Layout { shape: output.shape().clone(), ..x.layout.clone() };
        start.strides[self.axis] = 0;
        let table = |row_len: usize| {
            let strides = (0..start.rank()).map(|axis| if axis == self.axis { row_len as isize } else { 0 }).collect();
            Layout { shape: start.shape.clone(), strides, offset: 0 }
        };
        let launch = ShaderLaunch::new(&FILE, "resample")
            .element(x.dtype)
            .input("x", Slot::Input(0), x.dtype)
            .input("runs", Slot::Input(1), DType::U32)
            .input("weights", Slot::Input(2), weights.dtype)
            .output("out", Slot::Output(0), output.dtype)
            .param(len)
            .param(x.layout.strides[self.axis])
            .param_walk(&Walk::new(&[&start, &table(2), &table(taps)]));
        plan.push(Teams::for_taps(taps).apply(launch, len, 2 * memory_work(len) * taps as u64));
    }
}

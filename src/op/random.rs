//! Seeded random values, from the counter-based generator in `shaders/random.wgsl`.

use super::limits::memory_work;
use super::shader::{ShaderFile, shader_file};
use super::{Kind, Op, Plan, ShaderLaunch, Slot, Spec};
use crate::layout::checked_shape;
use crate::{DType, Result};

static FILE: ShaderFile = shader_file!("random.wgsl");

const VALUES_IN_A_GROUP: usize = 256 * 4;

/// The op has no inputs, and its output is F32.
#[derive(Clone, Debug)]
pub(crate) struct Random {
    pub seed: u64,
    /// Standard normal, or else uniform in `[0, 1)`.
    pub normal: bool,
}

impl Random {
    pub fn into_op(self, shape: &[usize]) -> Result<Op> {
        let name = if self.normal { "randn" } else { "rand" };
        let output = Spec::dense(DType::F32, checked_shape(name, shape)?);
        Ok(Op::new(name, [], [output], Kind::Random(self)))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let len = op.outputs[0].layout.len();
        plan.push(
            ShaderLaunch::new(&FILE, "random")
                .flag("NORMAL", self.normal)
                .output("out", Slot::Output(0), DType::F32)
                .param(len)
                .param(self.seed as u32)
                .param((self.seed >> 32) as u32)
                .groups(len.div_ceil(VALUES_IN_A_GROUP), 8 * memory_work(len)),
        );
    }
}

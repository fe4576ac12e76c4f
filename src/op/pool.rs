//! Max and average pooling over 1 to 3 spatial axes, with a team for each output.

use arrayvec::ArrayVec;

use super::limits::memory_work;
use super::shader::{Def, ShaderFile, shader_file};
use super::sliding::SLIDING;
use super::teams::{MAX_TAPS, TEAMS, Teams};
use super::{Function, Kind, Op, Plan, ShaderLaunch, Slot, Spec, WindowAxis};
use crate::error::ensure;
use crate::layout::checked_shape;
use crate::{DType, Result};

static FILE: ShaderFile = shader_file!("pool.wgsl", TEAMS, SLIDING);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pooling {
    Max,
    Average { count_padding: bool },
}

/// The one input is `[batch, channels, spatial..]`.
#[derive(Clone, Debug)]
pub(crate) struct Pool {
    pub window_axes: ArrayVec<WindowAxis, 3>,
    pub pooling: Pooling,
}

impl Pool {
    /// Checks the input and makes the op. The rank of `x` is 2 more than the number of the window's axes.
    pub fn into_op(self, name: &'static str, x: &Spec, ceil_mode: bool) -> Result<Op> {
        if self.pooling != Pooling::Max || x.dtype == DType::Bool {
            x.expect_float(name)?;
        }
        let mut shape = x.shape().clone();
        for (geometry, size) in self.window_axes.iter().zip(&mut shape[2..]) {
            ensure!(*size > 0, Shape, "{name}: {:?} has an empty spatial axis, so there is nothing to pool", x.shape());
            *size = geometry.output_size(name, *size, ceil_mode)?;
        }
        let taps = self.taps();
        ensure!(
            taps <= MAX_TAPS,
            Unsupported,
            "{name}: a window of {taps} elements is past {MAX_TAPS}; use `max` or `mean`"
        );
        let output = Spec::dense(x.dtype, checked_shape(name, &shape)?);
        Ok(Op::new(name, [x.clone()], [output], Kind::Pool(self)))
    }

    fn taps(&self) -> usize {
        self.window_axes.iter().fold(1, |taps, geometry| taps.saturating_mul(geometry.kernel))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (x, output) = (&op.inputs[0], &op.outputs[0]);
        let (fold, finish) = if self.pooling == Pooling::Max { ("maximum", "unchanged") } else { ("add", "averaged") };
        let len = output.layout.len();
        let launch = ShaderLaunch::new(&FILE, "pool")
            .element(x.dtype)
            .function("fold", Function::known(fold, x.dtype))
            .define(Def::Forward("finish", finish))
            .input("x", Slot::Input(0), x.dtype)
            .output("out", Slot::Output(0), x.dtype)
            .param(len)
            .param(u32::from(self.pooling == Pooling::Average { count_padding: true }))
            .param_geometry(&self.window_axes, x, output);
        plan.push(Teams::for_taps(self.taps()).apply(launch, len, 2 * memory_work(len) * self.taps() as u64));
    }
}

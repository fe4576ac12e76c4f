//! Max and average pooling over 1 to 3 spatial axes.

use arrayvec::ArrayVec;

use super::limits::memory_work;
use super::shader::{Access, Def, ShaderFile, shader_file};
use super::sliding::SLIDING;
use super::teams::{MAX_TAPS, TEAMS, Teams};
use super::{Function, Kind, Op, Plan, Reduce, Reduction, ShaderLaunch, Slot, Spec, WindowAxis};
use crate::error::ensure;
use crate::layout::{Axes, checked_shape};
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

    /// The same op as a reduction, if it is global: along each axis with a window, that covers the whole input.
    fn as_reduction(&self, op: &Op) -> Option<Op> {
        let x = &op.inputs[0];
        let mut axes = Vec::new();
        for (axis, window) in (2..).zip(&self.window_axes).filter(|(_, window)| **window != WindowAxis::STILL) {
            let is_whole = window.kernel == x.shape()[axis] && window.dilation == 1 && window.padding == [0, 0];
            axes.push(is_whole.then_some(axis as isize)?);
        }
        let reduction = if self.pooling == Pooling::Max { Reduction::Max } else { Reduction::Mean };
        Reduce::op(op.name, reduction, x, &Axes::keep(&axes[..])).ok().filter(|_| !axes.is_empty())
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        if let Some(reduction) = self.as_reduction(op) {
            return plan.include(&reduction, &[Slot::Input(0)], &[Slot::Output(0)]);
        }
        let (x, output) = (&op.inputs[0], &op.outputs[0]);
        let (fold, finish) = if self.pooling == Pooling::Max { ("maximum", "unchanged") } else { ("add", "averaged") };
        let (len, taps) = (output.layout.len(), self.taps());
        let work = 2 * memory_work(len) * taps as u64;
        let last = x.layout.rank() - 1;
        let is_still = self.window_axes[last - 2] == WindowAxis::STILL;
        let teams = Teams::for_taps(taps);
        let has_vectors = is_still && x.dtype.widened() == DType::F32 && x.has_vectors_along(last) && teams.size == 1;
        let (width, [outputs, load, fold_outputs, emit], [read, write]) = match has_vectors {
            true => (4, ["vec4<T>", "load_four", "fold_four", "emit_four"], [Access::ReadVector, Access::WriteVector]),
            false => (1, ["T", "load_one", "fold_one", "emit_one"], [Access::Read, Access::Write]),
        };
        let launch = if teams.size > 1 {
            teams.apply(ShaderLaunch::new(&FILE, "pool_teams"), len, work)
        } else {
            ShaderLaunch::new(&FILE, "pool_windows")
                .constant("WIDTH", width)
                .define(Def::Type("Outputs", outputs))
                .define(Def::Forward("load_outputs", load))
                .define(Def::Forward("fold_outputs", fold_outputs))
                .define(Def::Forward("emit_outputs", emit))
                .groups((len / width).div_ceil(teams.per_group()), work)
        };
        let launch = launch
            .element(x.dtype)
            .flag("DILATED", self.window_axes.iter().any(|axis| axis.dilation > 1))
            .function("fold", Function::known(fold, x.dtype))
            .define(Def::Forward("finish", finish))
            .bind("x", Slot::Input(0), x.dtype, read)
            .bind("out", Slot::Output(0), x.dtype, write)
            .param(len)
            .param(u32::from(self.pooling == Pooling::Average { count_padding: true }));
        plan.push(launch.param_geometry(&self.window_axes, x, output));
    }
}

//! Reductions along any set of axes.
//!
//! Each pass reduces chunks of every line to one value each, and passes repeat until one value is left for each line.

use super::limits::memory_work;
use super::shader::{Def, ShaderFile, shader_file};
use super::teams::{TEAMS, Teams};
use super::vec4::RowAccess;
use super::{Function, Kind, Op, Plan, ShaderLaunch, Slot, Spec};
use crate::error::ensure;
use crate::layout::{AxisSet, Layout, Shape, Walk};
use crate::{Axes, DType, Result};

static PASS: ShaderFile = shader_file!("reduce_pass.wgsl");
static VALUES: ShaderFile = shader_file!("reduce.wgsl", PASS, TEAMS);
static POSITIONS: ShaderFile = shader_file!("arg_reduce.wgsl", PASS, TEAMS);

/// The most elements that one member of a team folds in sequence. With so few, a sum keeps about the accuracy of a
/// pairwise one.
const SERIAL_ELEMENTS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reduction {
    Sum,
    Mean,
    Prod,
    Min,
    Max,
    Any,
    All,
    ArgMin,
    ArgMax,
}

impl Reduction {
    pub(super) fn result_dtype(self, dtype: DType) -> DType {
        match self {
            Self::Sum | Self::Prod if dtype.size() == 1 => DType::I64,
            Self::Any | Self::All => DType::Bool,
            Self::ArgMin | Self::ArgMax => DType::U32,
            _ => dtype,
        }
    }

    /// The result of reducing no elements, if the reduction has one.
    pub fn of_empty(self) -> Option<f64> {
        match self {
            Self::Sum | Self::Any => Some(0.0),
            Self::Prod | Self::All => Some(1.0),
            Self::Mean => Some(f64::NAN),
            Self::Min | Self::Max | Self::ArgMin | Self::ArgMax => None,
        }
    }

    /// The scalar op that combines two values or, for a position, compares them.
    fn scalar_op(self) -> &'static str {
        match self {
            Self::Sum | Self::Mean => "add",
            Self::Prod => "mul",
            Self::Min | Self::All => "minimum",
            Self::Max | Self::Any => "maximum",
            Self::ArgMin => "lt",
            Self::ArgMax => "gt",
        }
    }
}

/// The op has one input, which must not be empty when the op runs.
#[derive(Clone, Debug)]
pub(crate) struct Reduce {
    pub reduction: Reduction,
    pub axes: AxisSet,
}

impl Reduce {
    pub fn op(name: &'static str, reduction: Reduction, x: &Spec, axes: &Axes) -> Result<Op> {
        let axes = axes.resolve(name, x.shape())?;
        if reduction == Reduction::Mean {
            x.expect_float(name)?;
        }
        let empty_axis = (0..x.layout.rank()).find(|&axis| axes.contains(axis) && x.shape()[axis] == 0);
        ensure!(
            empty_axis.is_none() || reduction.of_empty().is_some(),
            Shape,
            "{name}: axis {} of {:?} is empty, so there is nothing to pick from; check `is_empty()` first",
            empty_axis.unwrap_or_default(),
            x.shape()
        );
        Ok(Self { reduction, axes }.into_op(name, x, reduction.result_dtype(x.dtype)))
    }

    /// Makes the op without checks. `dtype` is the output's, which may be the widened form of the usual one.
    pub fn into_op(self, name: &'static str, x: &Spec, dtype: DType) -> Op {
        let output = Spec::dense(dtype, self.axes.reduce(x.shape()));
        Op::new(name, [x.clone()], [output], Kind::Reduce(self))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (x, output) = (&op.inputs[0], &op.outputs[0]);
        let by_position = matches!(self.reduction, Reduction::ArgMin | Reduction::ArgMax);
        let axes = 0..x.layout.rank();
        let kept = x.layout.select(axes.clone().filter(|&axis| !self.axes.contains(axis)));
        let mut reduced: Vec<usize> = axes.filter(|&axis| self.axes.contains(axis)).collect();
        reduced.sort_by_key(|&axis| std::cmp::Reverse(x.layout.strides[axis].unsigned_abs()));
        let innermost = reduced.iter().copied().rfind(|&axis| x.shape()[axis] > 1);
        let along_x = Walk::new(&[&Layout { offset: 0, ..x.layout.select(reduced) }]);
        let (lines, total_len) = (kept.len(), along_x.len());
        let partial_dtype = output.dtype.widened();

        // The first pass reads the input. Later ones read the `[lines, len]` results of the pass before.
        let mut previous: Option<Slot> = None;
        let mut row_access = match innermost {
            Some(axis) if along_x.axes.len() == 1 && !by_position => RowAccess::new(&plan.limits, [(x, axis)]),
            _ => RowAccess::PLAIN,
        };
        let mut len = total_len / row_access.width;
        loop {
            let mut partials = Layout::dense(kept.shape.clone());
            partials.strides.iter_mut().for_each(|stride| *stride *= len as isize);
            let (over, along) = match previous {
                None => (Walk::new(&[&kept]), along_x.clone()),
                Some(_) if by_position => (Walk::new(&[&kept, &partials]), along_x.clone()),
                Some(_) => (Walk::new(&[&partials]), Walk::new(&[&Layout::dense(Shape::from_iter([len]))])),
            };
            let teams =
                Teams::new(&over, len, along.axes[along.axes.len() - 1].1[0]).within(&plan.limits, SERIAL_ELEMENTS);
            let chunk_len = teams.size * SERIAL_ELEMENTS;
            let chunks = len.div_ceil(chunk_len);
            let is_last = chunks <= 1;
            let (target, target_dtype) = match is_last {
                true => (Slot::Output(0), output.dtype),
                false => (plan.temporary(partial_dtype, lines * chunks), partial_dtype),
            };
            let launch = if by_position {
                ShaderLaunch::new(&POSITIONS, "reduce_pass")
                    .element(x.dtype)
                    .input("x", Slot::Input(0), x.dtype)
                    .optional_input("winners", previous, DType::U32)
                    .function("beats", Function::known(self.reduction.scalar_op(), x.dtype))
                    .function("is_nan", Function::known("is_nan", x.dtype))
            } else {
                let (source, source_dtype) = previous.map_or((Slot::Input(0), x.dtype), |slot| (slot, partial_dtype));
                let divides = is_last && self.reduction == Reduction::Mean;
                row_access
                    .launch(&VALUES, ["reduce_pass"; 2])
                    .element(partial_dtype)
                    .bind("x", source, source_dtype, row_access.read())
                    .cast("widen", source_dtype, partial_dtype)
                    .function("fold", Function::known(self.reduction.scalar_op(), partial_dtype))
                    .define(Def::Forward("finish", if divides { "divided" } else { "unchanged" }))
            };
            let launch = launch
                .output("out", target, target_dtype)
                .param(lines)
                .param(chunks)
                .param(len)
                .param(chunk_len)
                .param(total_len)
                .param_walk(&over)
                .param_walk(&along);
            plan.push(teams.apply(launch, lines * chunks, memory_work(lines * len * row_access.width)));
            if is_last {
                return;
            }
            (previous, len, row_access) = (Some(target), chunks, RowAccess::PLAIN);
        }
    }
}

//! Reductions along any set of axes.
//!
//! Each pass reduces chunks of every line to one value each, and passes repeat until one value is left for each line.

use super::limits::memory_work;
use super::shader::{Access, Def, ShaderFile, shader_file};
use super::teams::{TEAMS, Teams};
use super::tuning::TeamVariant;
use super::{Function, Kind, Limits, Op, Plan, ShaderLaunch, Slot, Spec};
use crate::error::ensure;
use crate::layout::{AxisSet, Layout, Walk};
use crate::{Axes, DType, Result};

static PASS: ShaderFile = shader_file!("reduce_pass.wgsl");
static VALUES: ShaderFile = shader_file!("reduce.wgsl", PASS, TEAMS);
static VEC4: ShaderFile = shader_file!("reduce_vec4.wgsl", VALUES, PASS, TEAMS);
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

    /// An input element that changes no result.
    fn identity(self) -> f32 {
        match self {
            Self::Sum | Self::Mean | Self::Any => -0.0,
            Self::Prod | Self::All => 1.0,
            Self::Min | Self::ArgMin => f32::INFINITY,
            Self::Max | Self::ArgMax => f32::NEG_INFINITY,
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
        let along_x = Walk::new(&[&Layout { offset: 0, ..x.layout.select(reduced) }]);
        let (lines, total_len) = (kept.len(), along_x.len());
        // NVIDIA's Vulkan driver gave false for `all` of trues that a team had exchanged as `bool`s. So a Bool is a
        // u32 of 0 or 1 here, and is stored as the U8 that has the same bits.
        let computed = |dtype: DType| if dtype == DType::Bool { DType::U32 } else { dtype.widened() };
        let (partial_dtype, gives_bool) = (computed(output.dtype), output.dtype == DType::Bool);

        // The first pass reads the input, and each later one the results of the pass before.
        let mut previous: Option<Slot> = None;
        let (mut over, mut along, mut len) = (Walk::new(&[&kept]), along_x, total_len);
        loop {
            let (source, source_dtype) = previous.map_or((Slot::Input(0), x.dtype), |slot| (slot, partial_dtype));
            let loads = if by_position { Loads::Scalar } else { Loads::of(&plan.limits, source_dtype, &over, &along) };
            // The number of lines and their length, as the shader counts them.
            let (jobs, steps) = match loads {
                Loads::Scalar => (lines, len),
                Loads::Along => (lines, len / 4),
                Loads::Across => (lines / 4, len),
            };
            let teams = match loads {
                Loads::Along => Teams::for_vectors(&plan.limits, jobs, steps),
                _ => Teams::new(&over, steps, along.axes[along.axes.len() - 1].1[0]),
            };
            let teams = teams.within(&plan.limits, SERIAL_ELEMENTS);
            let chunk_len = teams.size * SERIAL_ELEMENTS;
            let chunks = steps.div_ceil(chunk_len);
            let is_last = chunks <= 1;
            let (target, target_dtype) = match is_last {
                true => (Slot::Output(0), if gives_bool { DType::U8 } else { output.dtype }),
                false => (plan.temporary(partial_dtype, lines * chunks), partial_dtype),
            };
            let launch = if by_position {
                ShaderLaunch::new(&POSITIONS, "reduce_pass")
                    .element(computed(x.dtype))
                    .input("x", Slot::Input(0), x.dtype)
                    .cast("widen", x.dtype, computed(x.dtype))
                    .optional_input("winners", previous, DType::U32)
                    .function("beats", Function::known(self.reduction.scalar_op(), computed(x.dtype)))
                    .function("is_nan", Function::known("is_nan", computed(x.dtype)))
            } else {
                let divides = is_last && self.reduction == Reduction::Mean;
                let access = if loads == Loads::Scalar { Access::Read } else { Access::ReadVector };
                let launch = loads.launch(&plan.limits);
                let launch = if gives_bool {
                    let launch = launch.define(Def::Alias("Element", source_dtype.into()));
                    launch.cast("is_true", source_dtype, DType::Bool).define(Def::Forward("widen", "truth"))
                } else {
                    launch.cast("widen", source_dtype, partial_dtype)
                };
                launch
                    .element(partial_dtype)
                    .bind("x", source, source_dtype, access)
                    .function("fold", Function::known(self.reduction.scalar_op(), partial_dtype))
                    .define(Def::Forward("finish", if divides { "divided" } else { "unchanged" }))
            };
            let launch = launch
                .bind(
                    "out",
                    target,
                    target_dtype,
                    if loads == Loads::Across { Access::WriteVector } else { Access::Write },
                )
                .param(jobs)
                .param(chunks)
                .param(steps)
                .param(chunk_len)
                .param(total_len)
                .param(self.reduction.identity().to_bits())
                .param_walk(&over)
                .param_walk(&along);
            plan.push(teams.apply(launch, jobs * chunks, memory_work(lines * len)));
            if is_last {
                return;
            }
            let (line_stride, chunk_stride) = if loads == Loads::Across { (1, lines) } else { (chunks, 1) };
            let mut partials = Layout::dense(kept.shape.clone());
            partials.strides.iter_mut().for_each(|stride| *stride *= line_stride as isize);
            if by_position {
                over = Walk::new(&[&kept, &partials]);
            } else {
                over = Walk::new(&[&partials]);
                along = Walk::from_axes([(chunks, [chunk_stride as isize, 0, 0, 0])]);
            }
            (previous, len) = (Some(target), chunks);
        }
    }
}

/// How a pass loads its elements.
#[derive(Clone, Copy, PartialEq)]
enum Loads {
    Scalar,
    /// Four adjacent elements of a line at a time.
    Along,
    /// One element of each of four adjacent lines at a time.
    Across,
}

impl Loads {
    /// The widest loads for lines of `dtype` that start at the positions of `over`, and whose elements `along` finds.
    fn of(limits: &Limits, dtype: DType, over: &Walk, along: &Walk) -> Self {
        let has_vectors = |near: &Walk, far: &Walk| {
            let is_aligned = far.origin[0].is_multiple_of(4) && far.axes.iter().all(|(_, strides)| strides[0] % 4 == 0);
            is_aligned && near.has_vectors(0, 4) && near.axes.last().is_some_and(|(size, _)| size.is_multiple_of(4))
        };
        match along.axes.len() {
            _ if limits.tuning.rows == TeamVariant::Plain || dtype.widened() != DType::F32 => Self::Scalar,
            1 if has_vectors(along, over) => Self::Along,
            1 if has_vectors(over, along) => Self::Across,
            _ => Self::Scalar,
        }
    }

    /// A launch of the shader that loads in this way.
    fn launch(self, limits: &Limits) -> ShaderLaunch {
        let (partial, targets) = match self {
            Self::Scalar => return ShaderLaunch::new(&VALUES, "reduce_pass"),
            Self::Along => ("T", ["fetch_along", "combine_along", "emit_along"]),
            Self::Across => ("vec4<T>", ["fetch_across", "combine_across", "emit_across"]),
        };
        let launch = ShaderLaunch::new(&VEC4, "reduce_vec4")
            .subgroups(limits.tuning.rows == TeamVariant::Subgroups)
            .flag("ACROSS", self == Self::Across)
            .define(Def::Type("Partial", partial));
        let forwards = ["fetch_vec4", "combine", "emit_vec4"].into_iter().zip(targets);
        forwards.fold(launch, |launch, (name, target)| launch.define(Def::Forward(name, target)))
    }
}

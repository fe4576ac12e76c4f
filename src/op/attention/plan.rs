//! Lowers attention: a launch on cooperative matrices or on teams, and with split-K a second that merges the splits.

use super::teams::Teams;
use super::{Attention, UndefinedRows, matrices};
use crate::DType;
use crate::op::limits::memory_work;
use crate::op::shader::{Access, Def, ShaderFile, shader_file};
use crate::op::tiles::{GemmOperand, LOOP_BUDGET, MAX_GROUP_WORK};
use crate::op::{Limits, Op, Plan, ShaderLaunch, Slot, Spec};

pub(super) static SOFTMAX: ShaderFile = shader_file!("online_softmax.wgsl");

/// The vec4s of the result that a workgroup of `attention_merge` computes.
const MERGED_VECTORS: usize = 8;
/// The fewest keys in a split, and the most splits, where they are made only to keep a device busy. Chosen by reasoning.
const MIN_SPLIT_LEN: usize = 128;
const MAX_SPLITS: usize = 64;

/// The op's sizes, in the terms of `online_softmax.wgsl`.
pub(super) struct Sizes {
    pub matrices: usize,
    pub rows: usize,
    pub keys: usize,
    pub size: usize,
    pub value_size: usize,
}

impl Sizes {
    fn of(op: &Op) -> Self {
        let (q, v) = (op.inputs[0].shape(), op.inputs[2].shape());
        Self { matrices: q[0] * q[1], rows: q[2] * q[3], keys: v[3], size: q[4], value_size: v[4] }
    }

    /// The vec4s in a key or in a value, whichever has more.
    pub fn head_vectors(&self) -> usize {
        self.size.max(self.value_size).div_ceil(4)
    }
}

/// A shader with its constants. A workgroup of it computes `rows` × `columns` results, and takes `keys` keys in a step.
pub(super) struct Tile {
    pub launch: ShaderLaunch,
    pub rows: usize,
    pub columns: usize,
    pub keys: usize,
}

impl Tile {
    /// The workgroups for one split.
    fn groups(&self, sizes: &Sizes) -> usize {
        sizes.matrices * sizes.rows.div_ceil(self.rows) * sizes.value_size.div_ceil(self.columns)
    }

    /// A workgroup's work for each key: its multiply-adds, its softmax and its loads.
    fn key_work(&self, sizes: &Sizes) -> u64 {
        let elements = sizes.size.max(self.columns) + self.columns;
        (self.rows * (elements + 32)) as u64 + memory_work(elements)
    }

    /// The keys in one split, which are whole steps. The keys are split to keep the device busy, and so that one
    /// workgroup stays within its budgets of work and of loop iterations.
    fn split_len(&self, sizes: &Sizes, limits: &Limits) -> usize {
        let wanted =
            if sizes.keys > limits.tuning.min_split_len { limits.tuning.groups / self.groups(sizes) } else { 1 };
        let splits = wanted.min(sizes.keys / MIN_SPLIT_LEN).clamp(1, MAX_SPLITS);
        let affordable = (MAX_GROUP_WORK / self.key_work(sizes)) as usize / self.keys;
        let most_steps = affordable.clamp(1, LOOP_BUDGET / (sizes.size.div_ceil(self.columns) + 3));
        sizes.keys.div_ceil(splits * self.keys).clamp(1, most_steps) * self.keys
    }
}

impl Attention {
    pub(in crate::op) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (sizes, output) = (Sizes::of(op), &op.outputs[0]);
        let (dtype, wide) = (output.dtype, output.dtype.widened());
        let limits = &plan.limits;
        let tile =
            matrices::tile(op, &sizes, limits).unwrap_or_else(|| Teams::choose(&sizes, limits, dtype).tile(&sizes));
        let split_len = tile.split_len(&sizes, limits);
        let splits = sizes.keys.div_ceil(split_len).max(1);
        let groups = tile.groups(&sizes);
        let work = (groups as u64).saturating_mul(sizes.keys.max(tile.keys) as u64 * tile.key_work(&sizes));

        let mask = op.inputs.get(3);
        let has_row_masks = mask.is_some_and(|mask| mask.layout.axes().take(4).skip(2).any(|(n, s)| n > 1 && s != 0));
        let [keep, added] = Self::masks(op);
        let mut launch = self
            .with_softmax(tile.launch.groups(splits * groups, work), op, &sizes, [split_len, splits])
            .define(Def::Forward("emit", if splits == 1 { "emit_result" } else { "emit_split" }))
            .flag("SCALES_QUERIES", self.query_scale != 1.0)
            .flag("SKIPS_HIDDEN", self.skips_hidden_values() && (self.causal || mask.is_some()))
            .flag("CAUSAL", self.causal)
            .flag("MASKS_BY_ROW", has_row_masks);
        for (name, input, absent) in [("keep", keep, DType::Bool), ("added", added, dtype)] {
            let spec = input.map(|input| &op.inputs[input]);
            let is_vector = spec.is_some_and(|spec| spec.has_vectors_along(4));
            let access = if is_vector { Access::ReadVector } else { Access::ReadStrided };
            launch = launch.bind_optional(name, input.map(Slot::Input), spec.map_or(absent, |it| it.dtype), access);
        }
        let tuning = plan.limits.tuning_for(dtype);
        for (input, name) in ["q", "k", "v"].into_iter().enumerate() {
            let operand = GemmOperand { spec: &op.inputs[input], line_axis: 3, inner_axis: 4 };
            launch = operand.bind(launch, &tuning, name, Slot::Input(input), true);
        }
        if splits == 1 {
            return plan.push(self.with_output(launch, output));
        }

        let rows = sizes.matrices * sizes.rows;
        let vectors = rows * sizes.value_size.div_ceil(4);
        let [partials, totals] = [4 * vectors, 2 * rows].map(|len| plan.temporary(wide, splits * len));
        plan.push(launch.bind("partials", partials, wide, Access::WriteVector).output("totals", totals, wide));
        let merge = self
            .with_softmax(ShaderLaunch::new(&SOFTMAX, "attention_merge"), op, &sizes, [split_len, splits])
            .bind("partials", partials, wide, Access::ReadVector)
            .input("totals", totals, wide)
            .groups(vectors.div_ceil(MERGED_VECTORS), 8 * memory_work(splits * vectors));
        plan.push(self.with_output(merge, output));
    }

    /// Gives a launch its uniform, and the part of the prelude that the softmax needs.
    fn with_softmax(&self, launch: ShaderLaunch, op: &Op, sizes: &Sizes, split: [usize; 2]) -> ShaderLaunch {
        let (q, output) = (&op.inputs[0], &op.outputs[0]);
        let (dtype, group) = (output.dtype, q.shape()[2]);
        let is_f64 = dtype == DType::F64;
        let counts = [sizes.matrices, q.shape()[1], group, sizes.rows, sizes.keys, sizes.size, sizes.value_size];
        let shifts = [sizes.keys.wrapping_sub(q.shape()[3]), Self::last_mask_shift(op)];
        let numbers = [self.scale, self.query_scale, self.fill, if is_f64 { f64::MIN } else { f32::MIN.into() }];
        let launch = launch
            .element(dtype)
            .define(Def::Forward("decay", if is_f64 { "exp_float" } else { "decay_by_exp2" }))
            .flag("GUARDED", self.undefined_rows == UndefinedRows::ZeroWeights);
        let launch = counts.into_iter().chain(split).chain(shifts).fold(launch, ShaderLaunch::param);
        let launch = numbers.into_iter().fold(launch, |launch, number| launch.param_float(dtype, number));

        let view = |launch: ShaderLaunch, offset: usize, strides: &[isize]| {
            launch.param_vec4([strides[0], strides[1], strides[2], strides[3]]).param(offset).param(strides[4])
        };
        let inputs = [q, &op.inputs[1], &op.inputs[2], op.inputs.get(3).unwrap_or(q)];
        let launch = inputs.into_iter().fold(launch, |launch, it| view(launch, it.layout.offset, &it.layout.strides));
        let out = &output.layout.strides;
        view(launch, output.layout.offset, &[out[0], out[1] * group as isize, out[1], out[2], out[3]])
    }

    /// Binds the op's result to the launch that finishes it.
    fn with_output(&self, launch: ShaderLaunch, output: &Spec) -> ShaderLaunch {
        let empty_row = match self.undefined_rows {
            UndefinedRows::ZerosIfHidden => "empty_row_is_zero",
            UndefinedRows::Nan => "empty_row_is_nan",
            UndefinedRows::ZeroWeights => "empty_row_is_its_sum",
        };
        let (store, access) = match output.has_vectors_along(3) {
            true => ("store_vector", Access::WriteVector),
            false => ("store_elements", Access::Write),
        };
        let launch = launch.define(Def::Forward("empty_row", empty_row)).define(Def::Forward("store_vec4", store));
        launch.bind("out", Slot::Output(0), output.dtype, access)
    }
}

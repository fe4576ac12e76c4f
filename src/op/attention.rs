//! Scaled dot-product attention, with grouped queries, masks and causal masking.
//!
//! It lowers to `attention.wgsl` or, for a few queries, to `decode.wgsl`. If split-K divides the keys, a second launch
//! merges the splits.

use arrayvec::ArrayVec;

use super::limits::memory_work;
use super::shader::{Def, ShaderFile, shader_file};
use super::teams::TEAMS;
use super::tiles::{BLOCKS, DEPTH, GemmOperand, LOOP_BUDGET, SLAB_ITERATIONS, TILES};
use super::tuning::TeamVariant;
use super::{Kind, Op, Plan, ShaderLaunch, Slot, Spec};
use crate::error::{ensure, error};
use crate::layout::{Layout, Shape, Walk, checked_shape};
use crate::{DType, Result};

static FILE: ShaderFile = shader_file!("attention.wgsl", TILES, BLOCKS);
static DECODE: ShaderFile = shader_file!("decode.wgsl", FILE, TEAMS, BLOCKS);

const NAME: &str = "attention";
const SIDE: usize = 8;
const TILE: usize = 4 * SIDE;
/// The most queries for `decode.wgsl`, in which each query reads the keys separately. Chosen by reasoning.
const FEW_QUERIES: usize = 4;
/// For `decode.wgsl`, the fewest keys in a split, and the most splits that are made only to keep a device busy. Chosen
/// by reasoning.
const DECODE_SPLIT_LEN: usize = 128;
const DECODE_SPLITS: usize = 64;
/// The largest head size, which keeps the work on one tile of keys within an invocation's loop budget.
const MAX_HEAD_SIZE: usize = 32_768;

/// The inputs are `q` as `[batch, key heads, group, queries, size]`, `k` and `v` as `[batch, key heads, group, keys, size]`
/// with stride 0 along the group, and up to two masks as `[batch, key heads, group, queries, keys]`. Of two masks the
/// first is Bool and the second a float, and they have the same strides. A float mask has the dtype of `q`, or is F32
/// for F16 and BF16. The output is `[batch, heads, queries, size of v]`, dense in that order or with the heads and the
/// queries swapped.
///
/// A score is `where(Bool mask, (q * query_scale) · k * scale, fill) + float mask`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    /// With this, query `i` sees the keys up to `i + keys - queries`.
    pub causal: bool,
    pub scale: f64,
    /// A factor for the queries. Unlike `scale` it is applied before the product, which might otherwise overflow.
    pub query_scale: f64,
    /// The score of a key that the Bool mask hides.
    pub fill: f64,
    pub undefined_rows: UndefinedRows,
}

/// What a query gives if its softmax is undefined: all of its scores are -inf, or one is NaN or +inf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UndefinedRows {
    /// Zeros if all of its scores are -inf, and otherwise NaN.
    ZerosIfHidden = 0,
    /// NaN, as a separate softmax and matmul give.
    Nan = 1,
    /// The values' sum with weights of 0, which is NaN only in a column that has a value that is not finite.
    ZeroWeights = 2,
}

impl Attention {
    /// What `Tensor::attention` computes.
    pub fn new(causal: bool, scale: f64) -> Self {
        Self { causal, scale, query_scale: 1.0, fill: f64::NEG_INFINITY, undefined_rows: UndefinedRows::ZerosIfHidden }
    }

    /// Whether the value of a hidden key is left out, rather than multiplied by a weight of 0. The two differ when the
    /// value is not finite: `Tensor::attention` leaves it out, but a model's separate softmax and matmul give NaN.
    pub fn skips_hidden_values(&self) -> bool {
        self.undefined_rows == UndefinedRows::ZerosIfHidden
    }

    /// Checks the operands and makes the op. If there are two masks, they must be contiguous and have the same shape.
    pub fn into_op(self, [q, k, v]: [&Spec; 3], masks: &[&Spec]) -> Result<Op> {
        q.expect_float(NAME)?;
        k.expect_dtype(NAME, q.dtype)?;
        v.expect_dtype(NAME, q.dtype)?;
        let refuse = |why: &str| {
            error!(Shape, "{NAME}: q {:?}, k {:?} and v {:?} do not fit: {why}", q.shape(), k.shape(), v.shape())
        };
        let (&[batch, heads, queries, size], &[k_batch, key_heads, keys, k_size], &[.., value_size]) =
            (&q.shape()[..], &k.shape()[..], &v.shape()[..])
        else {
            return Err(refuse("each must be [batch, heads, length, size]"));
        };
        if v.shape()[..] != [k_batch, key_heads, keys, value_size] {
            return Err(refuse("k and v must have the same batch, heads and length"));
        } else if size != k_size {
            return Err(refuse("q and k must have the same size along the last axis"));
        } else if k_batch != batch && k_batch != 1 {
            return Err(refuse("the batch of k and v must be that of q, or 1"));
        } else if !heads.is_multiple_of(key_heads) {
            return Err(refuse("the heads of q must be a multiple of those of k and v"));
        }
        ensure!(
            size <= MAX_HEAD_SIZE,
            Unsupported,
            "{NAME}: the head size {size} is past {MAX_HEAD_SIZE}; use matmul and softmax"
        );
        let scale = self.scale;
        ensure!(scale.is_finite(), InvalidArgument, "{NAME}: the scale must be a finite number, not {scale}");

        let group = heads / key_heads.max(1);
        let grouped = |spec: &Spec, layout: &Layout, per_query_head: bool| {
            let shape = Shape::from_iter([batch, key_heads, group, layout.shape[2], layout.shape[3]]);
            let (batch_stride, stride) = (if layout.shape[0] == 1 { 0 } else { layout.strides[0] }, layout.strides[1]);
            let head_strides = if per_query_head { [stride * group as isize, stride] } else { [stride, 0] };
            let strides = [batch_stride, head_strides[0], head_strides[1], layout.strides[2], layout.strides[3]]
                .into_iter()
                .collect();
            spec.viewed(Layout { shape, strides, offset: layout.offset })
        };
        let mut inputs = ArrayVec::<_, 5>::new();
        inputs.extend([grouped(q, &q.layout, true), grouped(k, &k.layout, false), grouped(v, &v.layout, false)]);
        for mask in masks {
            if ![DType::Bool, q.dtype.widened()].contains(&mask.dtype) {
                mask.expect_dtype("attention: a mask that is not Bool", q.dtype)?;
            }
            let scores = Shape::from_iter([batch, heads, queries, keys]);
            inputs.push(grouped(mask, &mask.layout.broadcast_to("attention: the mask", &scores)?, true));
        }
        let output = Spec::dense(q.dtype, checked_shape(NAME, &[batch, heads, queries, value_size])?);
        Ok(Op::new(NAME, inputs, [output], Kind::Attention(self)))
    }

    /// The positions among the op's inputs of the Bool mask and of the float mask.
    pub fn masks(op: &Op) -> [Option<usize>; 2] {
        let find = |is_bool| (3..op.inputs.len()).find(|&input| (op.inputs[input].dtype == DType::Bool) == is_bool);
        [find(true), find(false)]
    }

    /// What to add to an element's index in the first mask to get its index in the last. A negative shift wraps.
    pub fn last_mask_shift(op: &Op) -> usize {
        if let [_, _, _, first, last] = &op.inputs[..] {
            last.layout.offset.wrapping_sub(first.layout.offset)
        } else {
            0
        }
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (output, mask) = (&op.outputs[0], op.inputs.get(3));
        let (dtype, wide) = (output.dtype, output.dtype.widened());
        let [q, k] = [0, 1].map(|input| GemmOperand { spec: &op.inputs[input], line_axis: 3, inner_axis: 4 });
        let v = GemmOperand { spec: &op.inputs[2], line_axis: 4, inner_axis: 3 };
        let matrices = [q.spec, k.spec, v.spec, mask.unwrap_or(q.spec)].map(|spec| spec.layout.select(0..3));
        let matrices = Walk::new(&matrices.each_ref());

        let blocks = v.count().div_ceil(TILE).next_power_of_two().min(4);
        let column_groups = v.count().div_ceil(blocks * TILE);
        let tuning = plan.limits.tuning_for(dtype);
        let skips_hidden = self.skips_hidden_values() && (self.causal || mask.is_some());
        // Either shader has SIDE x SIDE invocations, and takes TILE keys at a step.
        let (launch, groups, split_steps, key_work) = match tuning.decode {
            TeamVariant::Barriers | TeamVariant::Subgroups if q.count() <= FEW_QUERIES => {
                let groups = matrices.len() * q.count() * column_groups;
                // Its workgroups are a quarter of the usual size.
                let splits =
                    (4 * tuning.groups).div_ceil(groups).min(k.count() / DECODE_SPLIT_LEN).clamp(1, DECODE_SPLITS);
                let steps = k.count().div_ceil(splits * TILE).clamp(1, LOOP_BUDGET / (q.len().div_ceil(TILE) + 10));
                let launch = ShaderLaunch::new(&DECODE, "attention_decode")
                    .subgroups(tuning.decode == TeamVariant::Subgroups)
                    .constant("GROUP", SIDE * SIDE)
                    .constant("TEAM", SIDE)
                    .flag("INTERLEAVED", false);
                (launch, groups, steps, memory_work(q.len() + blocks * TILE))
            }
            _ => {
                let groups = matrices.len() * q.count().div_ceil(TILE) * column_groups;
                let value_slabs = blocks * TILE / DEPTH;
                let step_iterations = (q.len().div_ceil(DEPTH) + value_slabs + 3) * SLAB_ITERATIONS
                    + if skips_hidden { value_slabs * (DEPTH / 4 + 1) } else { 0 };
                let key_work = TILE * (q.len() + blocks * TILE + 32);
                (ShaderLaunch::new(&FILE, "attention"), groups, LOOP_BUDGET / step_iterations, key_work as u64)
            }
        };
        let split_len = split_steps * TILE;
        let splits = k.count().div_ceil(split_len).max(1);
        let work = groups as u64 * k.count().max(TILE) as u64 * key_work;

        let mask_stride = |axis: usize| mask.map_or(0, |mask| mask.layout.strides[axis]);
        let start = |launch: ShaderLaunch, is_last: bool| {
            let empty_row = match self.undefined_rows {
                UndefinedRows::ZerosIfHidden => "empty_row_is_zero",
                UndefinedRows::Nan if is_last => "empty_row_is_nan",
                UndefinedRows::Nan | UndefinedRows::ZeroWeights => "empty_row_is_its_sum",
            };
            launch
                .define(Def::Forward("empty_row", empty_row))
                .flag("GUARDED", self.undefined_rows == UndefinedRows::ZeroWeights)
                .element(dtype)
                .constant("SIDE", SIDE)
                .param(matrices.len())
                .param(split_len)
                .param(splits)
                .param(k.count().wrapping_sub(q.count()))
                .param(mask_stride(3))
                .param(mask_stride(4))
                .param(Self::last_mask_shift(op))
                .param_float(dtype, self.scale)
                .param_float(dtype, self.query_scale)
                .param_float(dtype, self.fill)
                .param_vec4(q.param())
                .param_vec4(k.param())
                .param_vec4(v.param())
                .param_walk(&matrices)
        };
        let added_dtype = Self::masks(op)[1].map_or(dtype, |input| op.inputs[input].dtype);
        let [keep, added] = Self::masks(op).map(|input| input.map(Slot::Input));
        let mut launch = start(launch, splits == 1)
            .flag("SCALES_QUERIES", self.query_scale != 1.0)
            .constant("BLOCKS", blocks)
            .flag("CAUSAL", self.causal)
            .flag("SKIPS_HIDDEN", skips_hidden)
            .optional_input("keep", keep, DType::Bool)
            .optional_input("added", added, added_dtype)
            .define(Def::Forward("record", if splits == 1 { "record_nothing" } else { "record_split" }))
            .groups(splits * groups, work);
        for (input, (name, lines, along_inner)) in
            [("q", q, true), ("k", k, true), ("v", v, false)].into_iter().enumerate()
        {
            launch = lines.bind(launch, &tuning, name, Slot::Input(input), along_inner);
        }
        if splits == 1 {
            return plan.push(launch.output("out", Slot::Output(0), dtype));
        }

        let len = output.layout.len();
        let partials = plan.temporary(wide, splits * len);
        let totals = plan.temporary(wide, 2 * splits * matrices.len() * q.count());
        plan.push(launch.output("out", partials, wide).output("totals", totals, wide));
        plan.push(
            start(ShaderLaunch::new(&FILE, "attention_merge"), true)
                .input("partials", partials, wide)
                .input("totals", totals, wide)
                .output("out", Slot::Output(0), dtype)
                .groups(len.div_ceil(SIDE * SIDE), 4 * memory_work(splits * len)),
        );
    }
}

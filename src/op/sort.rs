//! Stable sorting and top-k along one axis. One launch sorts blocks, and each later launch merges pairs of sorted runs.

use super::limits::memory_work;
use super::shader::{Def, Format, ShaderFile, shader_file};
use super::{Function, Kind, Op, Plan, ShaderLaunch, Slot, Spec};
use crate::DType;
use crate::layout::Walk;

static FILE: ShaderFile = shader_file!("sort.wgsl");

const GROUP: usize = 256;
const BLOCK: usize = 2 * GROUP;

/// The op has one input. The outputs are the sorted values and their U32 positions.
#[derive(Clone, Debug)]
pub(crate) struct Sort {
    pub axis: usize,
    pub descending: bool,
}

impl Sort {
    /// Makes the op that keeps the first `kept` entries of each line, which is at most the size of the axis.
    pub fn into_op(self, name: &'static str, x: &Spec, kept: usize) -> Op {
        let mut shape = x.shape().clone();
        shape[self.axis] = kept;
        let outputs = [Spec::dense(x.dtype, shape.clone()), Spec::dense(DType::U32, shape)];
        Op::new(name, [x.clone()], outputs, Kind::Sort(self))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (x, output) = (&op.inputs[0], &op.outputs[0]);
        let lines = Walk::new(&[&x.layout.without(self.axis), &output.layout.without(self.axis)]);
        let (len, kept, bits) = (x.shape()[self.axis], output.shape()[self.axis], Format::bits(x.dtype));
        let (key, key_of) = if x.dtype.size() == 8 { (DType::I64, "wide_key") } else { (DType::U32, "narrow_key") };
        let (sign, infinite) = Self::sign_and_infinity(x.dtype);
        let slots_at = |span: usize| lines.len() * len.div_ceil(span) * span.min(kept);

        let first_span = len.next_power_of_two().min(BLOCK);
        let spans = std::iter::successors(Some(first_span), |&span| (span < len).then_some(2 * span));
        // Passes alternate between two pairs of buffers, each with keys and positions.
        let most = spans.clone().filter(|&span| span < len).map(slots_at).max();
        let passes = spans.clone().count();
        let buffers: Vec<[Slot; 2]> = (1..passes.min(3))
            .map(|_| [key, DType::U32].map(|dtype| plan.temporary(dtype, most.unwrap_or(0))))
            .collect();

        for (pass, span) in spans.enumerate() {
            let launch = if pass == 0 {
                let slots = lines.len() * len.div_ceil(span) * span;
                ShaderLaunch::new(&FILE, "sort_blocks").groups(slots.div_ceil(BLOCK), 32 * memory_work(slots))
            } else {
                let ([keys, positions], slots) = (buffers[(pass - 1) % 2], slots_at(span / 2));
                ShaderLaunch::new(&FILE, "sort_merge")
                    .input("earlier_keys", keys, key)
                    .input("earlier_positions", positions, DType::U32)
                    .groups(slots.div_ceil(GROUP), 32 * memory_work(slots))
            };
            let (emit, name, format, [first, positions]) = match span >= len {
                true => ("emit_result", "values", bits, [0, 1].map(Slot::Output)),
                false => ("emit_run", "keys", key.into(), buffers[pass % 2]),
            };
            plan.push(
                launch
                    .define(Def::Forward("emit", emit))
                    .output(name, first, format)
                    .output("positions", positions, DType::U32)
                    .define(Def::Alias("Key", key.into()))
                    .define(Def::Forward("key_of", key_of))
                    .function("key_less", Function::known("lt", key))
                    .function("key_equal", Function::known("eq", key))
                    .input("x", Slot::Input(0), bits)
                    .param(lines.len())
                    .param(len)
                    .param(kept)
                    .param(span)
                    .param(len.div_ceil(span))
                    .param(x.layout.strides[self.axis])
                    .param(output.layout.strides[self.axis])
                    .param(sign)
                    .param(infinite)
                    .param(if self.descending { u32::MAX } else { 0 })
                    .param_walk(&lines),
            );
        }
    }

    /// The mask of the sign bit and the bits of infinity, in an element's highest word. Each is 0 if the dtype has
    /// none.
    pub fn sign_and_infinity(dtype: DType) -> (u32, u32) {
        match dtype {
            DType::F16 => (1 << 15, half::f16::INFINITY.to_bits().into()),
            DType::BF16 => (1 << 15, half::bf16::INFINITY.to_bits().into()),
            DType::F32 => (1 << 31, f32::INFINITY.to_bits()),
            DType::F64 => (1 << 31, (f64::INFINITY.to_bits() >> 32) as u32),
            DType::I32 | DType::I64 => (1 << 31, 0),
            DType::I8 => (1 << 7, 0),
            DType::U32 | DType::U8 | DType::Bool => (0, 0),
        }
    }
}

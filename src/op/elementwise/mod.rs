//! Elementwise work: a fused chain over views of one shape, written to a dense buffer or into any view.
//!
//! Lowering picks a tiled transpose for some copies. Otherwise it picks how many elements an invocation computes (one,
//! a word of narrow ones, or a vector) and the cheapest [`Indexing`] that the strides allow.

mod builder;
mod chain;
mod transpose;
mod vectors;
mod wgsl;

pub(super) use builder::ChainBuilder;
pub(crate) use chain::{Chain, Step};

use arrayvec::ArrayVec;

use super::limits::{MAX_GROUPS, memory_work};
use super::shader::{Access, Def, Format, ShaderFile, shader_file};
use super::{Kind, Op, Plan, ShaderLaunch, Slot, Spec};
use crate::DType;
use crate::layout::{Layout, Walk};

static FILE: ShaderFile = shader_file!("elementwise.wgsl");

/// How an invocation finds its element. The values are those of `FLAT`, `ROWS` and `STRIDED` in the shader.
#[derive(Clone, Copy, PartialEq)]
enum Indexing {
    Flat,
    Rows,
    Strided,
}

const GROUP: usize = 256;
/// The workgroup size for [`Indexing::Rows`]. It is small because each row is padded to whole workgroups.
const ROW_GROUP: usize = 64;

impl Chain {
    /// The op that writes this chain's values. `inputs` have the shape of `output`, which may be any view.
    pub fn into_op(self, inputs: impl IntoIterator<Item = Spec>, output: Spec) -> Op {
        Op::new(self.name(), inputs, [output], Kind::Elementwise(self))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        // Invocations follow the output through memory, whatever the order of its axes.
        let order = op.outputs[0].layout.memory_order();
        let output = &op.outputs[0].viewed(op.outputs[0].layout.select(order.iter().copied()));
        let views: ArrayVec<&Layout, { Self::MAX_INPUTS + 1 }> =
            op.outputs.iter().chain(&op.inputs).map(|spec| &spec.layout).collect();
        let mut walks = ArrayVec::<Walk, 2>::new();
        walks.extend(views.chunks(Walk::VIEWS).map(|views| Walk::along(views, order.iter().copied())));
        if self.is_copy()
            && let Some(launch) = transpose::launch(&plan.limits, output, &walks[0])
        {
            return plan.push(launch);
        }
        let len = output.layout.len();
        let inner = |walk: &Walk| walk.axes[walk.axes.len() - 1];
        let columns = walks.iter().map(|walk| inner(walk).0).min().unwrap_or(len);

        let per_word = (4 / output.dtype.size()).max(1);
        let whole_words = per_word > 1
            && output.layout.is_contiguous()
            && output.layout.offset.is_multiple_of(per_word)
            && (self.owns_last_word || len.is_multiple_of(per_word));
        let vector_width = self.vector_width(&plan.limits, op, &walks, columns);
        let per_invocation = vector_width.unwrap_or(if whole_words { per_word } else { 1 });
        let row_groups = columns.div_ceil(per_invocation * ROW_GROUP);
        let indexing = if columns == len {
            Indexing::Flat
        } else if vector_width.is_none()
            && columns >= per_invocation * ROW_GROUP / 2
            && columns.is_multiple_of(per_invocation)
            && row_groups <= MAX_GROUPS
        {
            Indexing::Rows
        } else {
            Indexing::Strided
        };

        let format = |dtype| {
            if self.is_copy() { Format::bits(dtype) } else { Format::Value(self.shader_dtype(dtype)) }
        };
        let launch = if let Some(width) = vector_width {
            self.vector_launch(&plan.limits, op, &walks, width, format)
        } else {
            let (entry, access) =
                if whole_words { ("each_word", Access::WriteWords) } else { ("each_element", Access::Write) };
            let launch = ShaderLaunch::new(&FILE, entry)
                .constant("PER_WORD", per_invocation)
                .define(Def::Chain(self.steps_for_shader()))
                .bind("out", Slot::Output(0), format(output.dtype), access);
            op.inputs.iter().enumerate().fold(launch, |launch, (index, input)| {
                launch.input(wgsl::INPUT_NAMES[index], Slot::Input(index), format(input.dtype))
            })
        };
        let mut launch = launch
            .element(format(output.dtype))
            .constant("INDEXING", indexing as usize)
            .constant("GROUP", if indexing == Indexing::Rows { ROW_GROUP } else { GROUP })
            .flag("TWO_WALKS", walks.len() > 1);
        launch.variant.float_is_f64 = self.float() == Some(DType::F64);

        launch = launch.param(if indexing == Indexing::Rows { columns } else { len });
        launch = launch.param_vec4([0_u32; 4]);
        for index in 0..2 {
            launch = launch.param_vec4(walks.get(index).map_or([0; 4], |walk| inner(walk).1));
        }
        let end = launch.params.len() + 2 * Chain::MAX_CONSTANTS;
        launch.params.extend(self.constants.iter().flat_map(|&bits| [bits as u32, (bits >> 32) as u32]));
        launch.params.resize(end, 0);
        for walk in &mut walks {
            if let (Indexing::Rows, Some((size, strides))) = (indexing, walk.axes.last_mut()) {
                (*size, *strides) = (*size / columns, strides.map(|stride| stride * columns as isize));
                if *size == 1 {
                    walk.axes.pop();
                }
            }
            launch = launch.param_walk(walk);
        }
        let work = memory_work(len) * (views.len() + self.steps.len() / 2) as u64;
        plan.push(match indexing {
            Indexing::Rows => launch.rows(len / columns, row_groups, work),
            _ => launch.groups(len.div_ceil(per_invocation * GROUP), work),
        });
    }
}

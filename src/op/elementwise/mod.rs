//! Elementwise work: a fused chain over views of one shape, written to a dense buffer or into any view.

mod builder;
mod chain;
mod fours;
mod transpose;
mod wgsl;

pub(super) use builder::ChainBuilder;
pub(crate) use chain::{Chain, Step};

use arrayvec::ArrayVec;

use super::limits::{MAX_GROUPS, memory_work};
use super::shader::{Access, Def, Format, ShaderFile, shader_file};
use super::{Kind, Launch, Op, Plan, Slot, Spec};
use crate::DType;
use crate::layout::{Layout, Walk};

static FILE: ShaderFile = shader_file!("elementwise.wgsl");

/// The constants of the same names in the shader.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Line,
    Rows,
    Scattered,
}

const GROUP: usize = 256;
/// Rows are padded to whole workgroups, so theirs are small.
const ROW_GROUP: usize = 64;

impl Chain {
    /// The op that writes this chain's values. `inputs` have the shape of `output`, which may be any view.
    pub fn into_op(self, inputs: impl IntoIterator<Item = Spec>, output: Spec) -> Op {
        Op::new(self.name(), inputs, [output], Kind::Elementwise(self))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        // Invocations follow the output through memory, whatever the order of its axes.
        let order = op.outputs[0].layout.memory_order();
        let in_order = |spec: &Spec| spec.layout.select(order.iter().copied());
        let output = &op.outputs[0].viewed(in_order(&op.outputs[0]));
        let inputs: ArrayVec<Layout, { Self::MAX_INPUTS }> = op.inputs.iter().map(in_order).collect();
        let views: ArrayVec<&Layout, { Self::MAX_INPUTS + 1 }> = [&output.layout].into_iter().chain(&inputs).collect();
        let walks: ArrayVec<Walk, 2> = views.chunks(Walk::VIEWS).map(Walk::new).collect();
        if self.is_copy()
            && let Some(launch) = transpose::launch(output, &walks[0])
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
        let (entry, access, each) = if whole_words {
            ("each_word", Access::WriteWords, per_word)
        } else if fours::suit(&plan.limits, op, &walks, columns) {
            ("each_four", Access::WriteVector, 4)
        } else {
            ("each_element", Access::Write, 1)
        };
        let row_groups = columns.div_ceil(each * ROW_GROUP);
        let form = if columns == len {
            Form::Line
        } else if columns >= each * ROW_GROUP / 2 && columns.is_multiple_of(each) && row_groups <= MAX_GROUPS {
            Form::Rows
        } else {
            Form::Scattered
        };

        let steps = self.steps_for_shader();
        let format = |dtype| {
            if self.is_copy() { Format::bits(dtype) } else { Format::Value(self.stand_in(dtype)) }
        };
        let mut launch = Launch::new(&FILE, entry)
            .element(format(output.dtype))
            .constant("FORM", form as usize)
            .constant("GROUP", if form == Form::Rows { ROW_GROUP } else { GROUP })
            .constant("PER_WORD", each)
            .flag("TWO_WALKS", walks.len() > 1)
            .define(Def::Chain(steps))
            .bind("out", Slot::Output(0), format(output.dtype), access);
        launch.variant.float_is_f64 = self.float() == Some(DType::F64);
        if access == Access::WriteVector {
            launch = fours::bind(launch, op, &walks, format(output.dtype));
        } else {
            for (index, input) in op.inputs.iter().enumerate() {
                launch = launch.input(wgsl::INPUT_NAMES[index], Slot::Input(index), format(input.dtype));
            }
        }

        launch = launch.param(if form == Form::Rows { columns } else { len });
        launch = launch.param_vec4([0_u32; 4]);
        for index in 0..2 {
            launch = launch.param_vec4(walks.get(index).map_or([0; 4], |walk| inner(walk).1));
        }
        for index in 0..Chain::MAX_CONSTANTS {
            let bits = self.constants.get(index).copied().unwrap_or(0);
            launch = launch.param(bits as u32).param((bits >> 32) as u32);
        }
        for mut walk in walks {
            if let (Form::Rows, Some((size, strides))) = (form, walk.axes.last_mut()) {
                (*size, *strides) = (*size / columns, strides.map(|stride| stride * columns as isize));
                if *size == 1 {
                    walk.axes.pop();
                }
            }
            launch = launch.param_walk(&walk);
        }
        let work = memory_work(len) * (views.len() + self.steps.len() / 2) as u64;
        plan.push(match form {
            Form::Rows => launch.rows(len / columns, row_groups, work),
            _ => launch.groups(len.div_ceil(each * GROUP), work),
        });
    }
}

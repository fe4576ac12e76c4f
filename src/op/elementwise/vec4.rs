//! Decides when a chain runs four elements at a time, in `shaders/elementwise_vec4.wgsl`, and binds that shader's
//! inputs.

use super::Chain;
use crate::DType;
use crate::layout::Walk;
use crate::op::shader::{Access, Def, Format, ShaderFile, shader_file};
use crate::op::tuning::TeamVariant;
use crate::op::{Limits, Op, ShaderLaunch, Slot};

static FILE: ShaderFile = shader_file!("elementwise_vec4.wgsl");

const SOURCES: [&str; Chain::MAX_INPUTS] =
    ["source0", "source1", "source2", "source3", "source4", "source5", "source6"];
/// Fewer elements would not repay compiling a shader that is four times as long. Chosen by reasoning.
const MIN_LEN: usize = 4096;
/// Shorter rows would leave most of a workgroup idle.
const MIN_COLUMNS: usize = 128;

/// Whether the vec4 shader applies. `walks` cover the output and then the inputs, and each view has one stride within a
/// row of `columns` elements.
pub(super) fn applies(limits: &Limits, op: &Op, walks: &[Walk], columns: usize) -> bool {
    limits.tuning.rows != TeamVariant::Plain
        && op.outputs[0].layout.len() >= MIN_LEN
        && columns >= MIN_COLUMNS
        && columns.is_multiple_of(4)
        && op.inputs.iter().chain(&op.outputs).all(|spec| spec.dtype == DType::F32)
        && has_vectors(walks, 0)
}

/// Links the vec4 shader, and binds each input with vector loads if its layout allows them.
pub(super) fn bind(launch: ShaderLaunch, op: &Op, walks: &[Walk], format: Format) -> ShaderLaunch {
    SOURCES.into_iter().enumerate().fold(launch.define(Def::Link(&FILE)), |launch, (index, name)| {
        let slot = (index < op.inputs.len()).then_some(Slot::Input(index));
        let access =
            if slot.is_some() && has_vectors(walks, index + 1) { Access::ReadVector } else { Access::ReadStrided };
        launch.bind_optional(name, slot, format, access)
    })
}

/// Whether every four adjacent elements of a view's rows are one aligned vec4.
fn has_vectors(walks: &[Walk], view: usize) -> bool {
    let (walk, view) = (&walks[view / Walk::VIEWS], view % Walk::VIEWS);
    let mut strides = walk.axes.iter().rev().map(|(_, strides)| strides[view]);
    walk.origin[view].is_multiple_of(4) && strides.next() == Some(1) && strides.all(|stride| stride % 4 == 0)
}

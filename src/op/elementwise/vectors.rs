//! Decides when a chain runs four or eight elements at a time, in `shaders/elementwise_vectors.wgsl`, and binds that
//! shader's operands.

use super::wgsl::INPUT_NAMES;
use super::{Chain, FILE as PLAIN};
use crate::DType;
use crate::layout::Walk;
use crate::op::shader::{Access, Def, Format, ShaderFile, Spacing, shader_file};
use crate::op::tuning::TeamVariant;
use crate::op::{Limits, Op, ShaderLaunch, Slot};

static FILE: ShaderFile = shader_file!("elementwise_vectors.wgsl");

/// Fewer elements would not repay compiling a shader that is several times as long. Chosen by reasoning.
const MIN_LEN: usize = 4096;

impl Chain {
    /// The elements that an invocation of the vector shader takes, if that shader applies. `walks` cover the output and
    /// then the inputs, and each view has one stride within a row of `columns` elements.
    pub(super) fn vector_width(&self, limits: &Limits, op: &Op, walks: &[Walk], columns: usize) -> Option<usize> {
        let len = op.outputs[0].layout.len();
        if limits.tuning.rows == TeamVariant::Plain || len < MIN_LEN {
            return None;
        }
        let widest = op.inputs.iter().chain(&op.outputs).map(|spec| spec.dtype.size()).max()?;
        [8, 4].into_iter().filter(|width| width * widest <= 16).find(|&width| {
            // Buffers are padded to 16 bytes, so one last vector may run past the end of a single row. An app's
            // own buffer has no padding, but it is only copied, or cast from U8.
            let may_overrun = || {
                let mut inputs = (1..=op.inputs.len()).map(|view| spacing(walks, view, width));
                let is_padded = !self.is_copy() && op.inputs.iter().all(|input| input.dtype != DType::U8);
                self.owns_last_word && is_padded && columns == len && inputs.all(|spacing| spacing != Spacing::Strided)
            };
            walks[0].has_vectors(0, width) && (columns.is_multiple_of(width) || may_overrun())
        })
    }

    /// A launch of the vector shader, with the chain's steps and its buffers.
    pub(super) fn vector_launch(
        &self,
        limits: &Limits,
        op: &Op,
        walks: &[Walk],
        width: usize,
        format: impl Fn(DType) -> Format,
    ) -> ShaderLaunch {
        let (entry, access) =
            if width == 4 { ("each_vec4", Access::WriteVector) } else { ("each_vec8", Access::WriteVec8) };
        let (steps, dtype) = (self.steps_for_shader(), op.outputs[0].dtype);
        let has_halves = steps.iter().any(|step| matches!(step.dtype(), DType::F16 | DType::BF16));
        let launch = ShaderLaunch::new(&PLAIN, entry)
            .define(Def::Link(&FILE))
            .flag("REPEATS_FOR_NAN", limits.converts_halves() && has_halves && dtype.is_float())
            .flag("STORES_HALVES", dtype.size() == 2)
            .constant("RANK", if walks.iter().all(|walk| walk.axes.len() == 2) { 2 } else { 0 })
            .define(Def::VectorChain(steps))
            .bind("out", Slot::Output(0), format(dtype), access);
        op.inputs.iter().enumerate().fold(launch, |launch, (index, input)| {
            let access = Access::ReadPack { width: width as u8, spacing: spacing(walks, index + 1, width) };
            launch.bind(INPUT_NAMES[index], Slot::Input(index), format(input.dtype), access)
        })
    }
}

/// How each `width` consecutive elements of a view's rows lie in memory.
fn spacing(walks: &[Walk], view: usize, width: usize) -> Spacing {
    let (walk, view) = (&walks[view / Walk::VIEWS], view % Walk::VIEWS);
    match walk.axes.last() {
        Some((_, strides)) if strides[view] == 0 => Spacing::Repeated,
        _ if walk.has_vectors(view, width) => Spacing::Aligned,
        _ => Spacing::Strided,
    }
}

//! When rows go four elements at a time, by `shaders/fours.wgsl`.

use super::shader::{Access, Def, ShaderFile, shader_file};
use super::teams::Teams;
use super::tuning::TeamVariant;
use super::{Launch, Limits, Spec};
use crate::DType;
use crate::layout::Walk;

static FOURS: ShaderFile = shader_file!("fours.wgsl");

impl Spec {
    /// Whether the elements along `axis` are whole, aligned vectors of four.
    pub(super) fn has_vectors_along(&self, axis: usize) -> bool {
        let layout = &self.layout;
        let aligned = layout.axes().enumerate().all(|(other, (size, stride))| match other == axis {
            true => stride == 1 && size.is_multiple_of(4),
            false => size == 1 || stride % 4 == 0,
        });
        // An empty operand's binding is shorter than one vector of f64, which wgpu refuses.
        aligned && layout.offset.is_multiple_of(4) && !layout.is_empty()
    }
}

/// How a shader goes along its rows.
#[derive(Clone, Copy)]
pub(super) struct Sweep {
    /// The elements in a step: 1 or 4.
    pub width: usize,
    subgroups: bool,
}

impl Sweep {
    pub const PLAIN: Self = Self { width: 1, subgroups: false };

    /// For operands that each have their rows along the axis beside them.
    pub fn new<'a>(limits: &Limits, operands: impl IntoIterator<Item = (&'a Spec, usize)>) -> Self {
        let style = limits.tuning.rows;
        let fits = |(spec, axis): (&Spec, usize)| spec.dtype == DType::F32 && spec.has_vectors_along(axis);
        if style == TeamVariant::Plain || !operands.into_iter().all(fits) {
            return Self::PLAIN;
        }
        Self { width: 4, subgroups: style == TeamVariant::Subgroups }
    }

    /// The launch of `file` from the first entry point, or in fours from the second.
    pub fn launch(self, file: &'static ShaderFile, [plain, in_fours]: [&'static str; 2]) -> Launch {
        if self.width == 1 {
            return Launch::new(file, plain);
        }
        Launch::new(file, in_fours).subgroups(self.subgroups).define(Def::Link(&FOURS))
    }

    pub fn read(self) -> Access {
        if self.width == 1 { Access::Read } else { Access::ReadVector }
    }

    pub fn write(self) -> Access {
        if self.width == 1 { Access::Write } else { Access::WriteVector }
    }

    /// The teams that each sweep a whole line of `len` elements.
    pub fn teams(self, limits: &Limits, lines: &Walk, len: usize, step: isize) -> Teams {
        Teams::for_whole_lines(lines, len / self.width, step).within(limits, len / self.width)
    }
}

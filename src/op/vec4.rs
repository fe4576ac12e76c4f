//! Decides when softmax, a norm or a reduction reads its rows as vec4s, with the variants in `shaders/vec4.wgsl`.

use super::shader::{Access, Def, ShaderFile, shader_file};
use super::teams::Teams;
use super::tuning::TeamVariant;
use super::{Limits, ShaderLaunch, Spec};
use crate::DType;
use crate::layout::Walk;

static VEC4: ShaderFile = shader_file!("vec4.wgsl");

impl Spec {
    /// Whether the elements along `axis` are contiguous, and divide into whole, aligned vec4s.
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

/// How a shader reads and writes its rows: an element at a time, or a vec4 at a time.
#[derive(Clone, Copy)]
pub(super) struct RowAccess {
    /// The elements in one load: 1 or 4.
    pub width: usize,
    subgroups: bool,
}

impl RowAccess {
    pub const PLAIN: Self = Self { width: 1, subgroups: false };

    /// Picks vec4s if the tuning table and every operand allow them. Each operand comes with the axis of its rows.
    pub fn new<'a>(limits: &Limits, operands: impl IntoIterator<Item = (&'a Spec, usize)>) -> Self {
        let style = limits.tuning.rows;
        let fits = |(spec, axis): (&Spec, usize)| spec.dtype == DType::F32 && spec.has_vectors_along(axis);
        if style == TeamVariant::Plain || !operands.into_iter().all(fits) {
            return Self::PLAIN;
        }
        Self { width: 4, subgroups: style == TeamVariant::Subgroups }
    }

    /// A launch of `file`, with the entry point for this width.
    pub fn launch(self, file: &'static ShaderFile, [plain, vec4]: [&'static str; 2]) -> ShaderLaunch {
        if self.width == 1 {
            return ShaderLaunch::new(file, plain);
        }
        ShaderLaunch::new(file, vec4).subgroups(self.subgroups).define(Def::Link(&VEC4))
    }

    pub fn read(self) -> Access {
        if self.width == 1 { Access::Read } else { Access::ReadVector }
    }

    pub fn write(self) -> Access {
        if self.width == 1 { Access::Write } else { Access::WriteVector }
    }

    /// Teams that each take a whole line of `len` elements.
    pub fn teams(self, limits: &Limits, lines: &Walk, len: usize, stride: isize) -> Teams {
        Teams::for_whole_lines(lines, len / self.width, stride).within(limits, len / self.width)
    }
}

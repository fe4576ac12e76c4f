//! Decides when softmax or a norm reads its rows as vec4s, with the variants in `shaders/vec4.wgsl`.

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

/// The most vec4s of its row that a member keeps in registers.
const MAX_KEPT: usize = 16;
/// The vec4s of a longer row that a member loads at once.
const IN_FLIGHT: usize = 4;

/// How a shader reads and writes its rows, an element at a time or a vec4 at a time, and the teams that take them.
#[derive(Clone, Copy)]
pub(super) struct RowAccess {
    pub teams: Teams,
    style: TeamVariant,
    /// The vec4s of a row that a member takes, rounded up to a power of two so that few variants serve all lengths.
    share: usize,
}

impl RowAccess {
    /// Picks vec4s if the tuning table and every operand allow them. Each operand comes with the axis of its rows. The
    /// first one's rows start at the positions of `lines`, and have `len` elements that are `stride` apart.
    pub fn new<'a>(
        limits: &Limits,
        operands: impl IntoIterator<Item = (&'a Spec, usize)>,
        lines: &Walk,
        (len, stride): (usize, isize),
    ) -> Self {
        let fits = |(spec, axis): (&Spec, usize)| spec.dtype.widened() == DType::F32 && spec.has_vectors_along(axis);
        let style = if operands.into_iter().all(fits) { limits.tuning.rows } else { TeamVariant::Plain };
        if style == TeamVariant::Plain {
            return Self { teams: Teams::for_whole_lines(lines, len, stride).within(limits, len), style, share: 0 };
        }
        let teams = Teams::for_vectors(limits, lines.len(), len / 4);
        let share = (len / 4).div_ceil(teams.size).next_power_of_two();
        Self { teams, style, share }
    }

    /// A launch of `file`, with the entry point for this width.
    pub fn launch(self, file: &'static ShaderFile, [plain, vec4]: [&'static str; 2]) -> ShaderLaunch {
        if self.style == TeamVariant::Plain {
            return ShaderLaunch::new(file, plain);
        }
        let launch = ShaderLaunch::new(file, vec4).subgroups(self.style == TeamVariant::Subgroups);
        let keeps_row = self.share <= MAX_KEPT;
        let steps = if keeps_row { self.share } else { IN_FLIGHT };
        launch.define(Def::Link(&VEC4)).flag("KEEPS_ROW", keeps_row).constant("STEPS", steps)
    }

    pub fn read(self) -> Access {
        if self.style == TeamVariant::Plain { Access::Read } else { Access::ReadVector }
    }

    pub fn write(self) -> Access {
        if self.style == TeamVariant::Plain { Access::Write } else { Access::WriteVector }
    }
}

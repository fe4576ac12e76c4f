//! How `shaders/teams.wgsl` divides a workgroup among lines of elements.

use super::shader::{ShaderFile, shader_file};
use super::{Launch, Limits};
use crate::layout::Walk;

pub(super) static TEAMS: ShaderFile = shader_file!("teams.wgsl");

const GROUP: usize = 256;
/// Few enough that a serial sum stays accurate.
const SERIAL_SHARE: usize = 128;

#[derive(Clone, Copy)]
pub(super) struct Teams {
    pub size: usize,
    interleaved: bool,
}

impl Teams {
    /// For `lines` (view 0 of the walk) of `len` elements that are `step` apart.
    pub fn new(lines: &Walk, len: usize, step: isize) -> Self {
        let (count, strides) = lines.axes[lines.axes.len() - 1];
        Self::with_direction(len, count >= 16 && strides[0].unsigned_abs() < step.unsigned_abs())
    }

    /// `side_by_side`: a line's neighbour is closer in memory than its own next element.
    pub fn with_direction(len: usize, side_by_side: bool) -> Self {
        // 32 adjacent loads fill a cache line, and a member should have a few elements to pay for the barriers.
        let size = match len {
            0..=8 => 1,
            _ if side_by_side => 8,
            9..=64 => 8,
            65..=1023 => 32,
            _ => GROUP,
        };
        Self { size, interleaved: side_by_side && size > 1 }
    }

    /// As [`Self::new`], for a team that sweeps a whole line of up to [`MAX_LINE`] elements.
    pub fn for_whole_lines(lines: &Walk, len: usize, step: isize) -> Self {
        let teams = Self::new(lines, len, step);
        if len > teams.size * (MAX_LINE / GROUP) { Self::with_direction(len, false) } else { teams }
    }

    /// For outputs that each fold a window of this many taps. Neighbouring small windows overlap, so one invocation is best.
    pub fn for_taps(taps: usize) -> Self {
        Self::with_direction(if taps <= 64 { 1 } else { taps }, false)
    }

    /// No larger than the device likes, unless a member would then take more than [`SERIAL_SHARE`] of `len` elements.
    pub fn within(self, limits: &Limits, len: usize) -> Self {
        let fits = |size: &usize| *size >= limits.tuning.team && len <= size * SERIAL_SHARE;
        let size = [1, 8, 32].into_iter().find(fits).unwrap_or(GROUP).min(self.size);
        Self { size, interleaved: self.interleaved && size > 1 }
    }

    pub fn per_group(self) -> usize {
        GROUP / self.size
    }

    /// Gives the launch this division, and enough workgroups for `teams` teams.
    pub fn apply(self, launch: Launch, teams: usize, work: u64) -> Launch {
        launch
            .constant("TEAM", self.size)
            .flag("INTERLEAVED", self.interleaved)
            .groups(teams.div_ceil(self.per_group()), work)
    }
}

/// The longest line that one team sweeps alone. Past it, a member's serial sum would lose accuracy and a GPU
/// would stand idle, so the op is composed of reductions.
pub(crate) const MAX_LINE: usize = GROUP * 256;

/// The largest window that a team can fold within an invocation's loop budget.
pub(super) const MAX_TAPS: usize = GROUP * super::tiles::LOOP_BUDGET;

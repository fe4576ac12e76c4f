//! Chooses how `shaders/teams.wgsl` divides a workgroup into teams, each of which works along one line of elements.
//!
//! The sizes and thresholds here were chosen by reasoning. The tuning table's `team` column caps the size.

use super::shader::{ShaderFile, shader_file};
use super::{Limits, ShaderLaunch};
use crate::layout::Walk;

pub(super) static TEAMS: ShaderFile = shader_file!("teams.wgsl");

const GROUP: usize = 256;
/// The most elements that [`Teams::within`] leaves to one member, so that its serial sum stays accurate.
const SERIAL_SHARE: usize = 128;

/// The number of invocations in a team, and whether neighbouring invocations belong to different teams.
#[derive(Clone, Copy)]
pub(super) struct Teams {
    pub size: usize,
    interleaved: bool,
}

impl Teams {
    /// Teams for lines of `len` elements that are `stride` apart. The lines start at the positions of view 0 of
    /// `lines`.
    pub fn new(lines: &Walk, len: usize, stride: isize) -> Self {
        let (count, strides) = lines.axes[lines.axes.len() - 1];
        Self::with_direction(len, count >= 16 && strides[0].unsigned_abs() < stride.unsigned_abs())
    }

    /// Teams for lines of `len` elements. `side_by_side` says that the next line is closer in memory than a line's own
    /// next element, in which case interleaving the teams coalesces their loads.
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

    /// As [`Self::new`], where one team takes a whole line of up to [`MAX_LINE`] elements.
    pub fn for_whole_lines(lines: &Walk, len: usize, stride: isize) -> Self {
        let teams = Self::new(lines, len, stride);
        if len > teams.size * (MAX_LINE / GROUP) { Self::with_direction(len, false) } else { teams }
    }

    /// Teams for `lines` lines of `vectors` adjacent vec4s. A member takes the tuning table's `share` of those, or fewer
    /// where that would leave the device idle.
    pub fn for_vectors(limits: &Limits, lines: usize, vectors: usize) -> Self {
        let tuning = &limits.tuning;
        let to_fill = (tuning.groups * GROUP).div_ceil(lines.max(1));
        // Eight adjacent vec4s fill a cache line. A device that prefers small teams gains nothing from that.
        let least = if tuning.team > 8 { 8 } else { 1 };
        let size = vectors.div_ceil(tuning.share).max(to_fill.max(least).min(vectors));
        Self { size: size.next_power_of_two().min(GROUP), interleaved: false }.within(limits, vectors)
    }

    /// Teams for outputs that each fold a window of `taps` inputs. Neighbouring small windows overlap, so those get one
    /// invocation each.
    pub fn for_taps(taps: usize) -> Self {
        Self::with_direction(if taps <= 64 { 1 } else { taps }, false)
    }

    /// Shrinks the teams to the tuning table's size, as far as that leaves a member at most [`SERIAL_SHARE`] of the
    /// `len` elements.
    pub fn within(self, limits: &Limits, len: usize) -> Self {
        let fits = |size: &usize| *size >= limits.tuning.team && len <= size * SERIAL_SHARE;
        let size = [1, 8, 32].into_iter().find(fits).unwrap_or(GROUP).min(self.size);
        Self { size, interleaved: self.interleaved && size > 1 }
    }

    pub fn per_group(self) -> usize {
        GROUP / self.size
    }

    /// Gives the launch the teams' constants, and enough workgroups for `teams` teams.
    pub fn apply(self, launch: ShaderLaunch, teams: usize, work: u64) -> ShaderLaunch {
        launch
            .constant("TEAM", self.size)
            .flag("INTERLEAVED", self.interleaved)
            .groups(teams.div_ceil(self.per_group()), work)
    }
}

/// The longest line that softmax and the norms give to one team. On a longer line a member's serial sum would lose
/// accuracy and most of a GPU would be idle, so `Tensor` composes the op from reductions instead.
pub(crate) const MAX_LINE: usize = GROUP * 256;

/// The largest window that a team can fold within an invocation's loop budget.
pub(super) const MAX_TAPS: usize = GROUP * super::tiles::LOOP_BUDGET;

//! Arranges the teams of `attention.wgsl` for an op: how many rows and keys each one takes.

use super::plan::{SOFTMAX, Sizes, Tile};
use crate::DType;
use crate::op::shader::{Def, ShaderFile, shader_file};
use crate::op::tuning::Tuning;
use crate::op::{Limits, ShaderLaunch};

static FILE: ShaderFile = shader_file!("attention.wgsl", SOFTMAX);

/// The most vec4s of a row that a team holds. A longer head is taken in parts.
const MAX_WIDTH: usize = 64;
/// The most rows that a team holds.
const MAX_ROWS: usize = 4;
/// A row of the table whose block has at most this many vec4s is for a GPU with about 128 registers for an invocation.
/// By AMD's compiler, a shader then has room for two vec4s on their way to be staged, or for three rows in decoding.
const SMALL_BLOCK: usize = 8;
/// The vec4s of a row that a member holds where teams divide the keys. So few make a team wide, and its loads from the
/// cache coalesced.
const DECODE_VECTORS: usize = 2;
/// Up to this many rows share a workgroup, however few workgroups there then are, so that the cache is read once.
const DECODE_ROWS: usize = 16;
/// The smaller of the two sizes of workgroup. Only its products fit in workgroup memory.
const SMALL_GROUP: usize = 64;
/// With more workgroup memory than this, too few workgroups would share a multiprocessor.
const MAX_WORKGROUP_BYTES: u32 = 32 << 10;

/// The constants of `attention.wgsl`, which its head explains.
#[derive(Clone, Copy)]
pub(super) struct Teams {
    group: usize,
    team: usize,
    spacing: usize,
    rows: usize,
    vectors: usize,
    keys: usize,
    key_teams: usize,
    merged_rows: usize,
    staged: bool,
    shuffles: bool,
}

/// What an arrangement is chosen for.
struct Problem<'a> {
    sizes: &'a Sizes,
    tuning: Tuning,
    /// The most lanes that can exchange values by shuffles.
    lanes: usize,
    /// How many elements fit in workgroup memory.
    room: usize,
}

impl Problem<'_> {
    fn has_few_registers(&self) -> bool {
        self.tuning.attention.block.iter().product::<usize>() <= SMALL_BLOCK
    }

    /// Teams that are just wide enough for a head, if a member holds up to `most_vectors` vec4s of it.
    fn teams(&self, group: usize, rows: usize, most_vectors: usize) -> Teams {
        let width = self.sizes.head_vectors().min(MAX_WIDTH);
        let team = width.div_ceil(most_vectors).next_power_of_two();
        let (shuffles, vectors) = ((2..=self.lanes).contains(&team), width.div_ceil(team));
        let group = if shuffles || team == 1 { group } else { SMALL_GROUP };
        Teams { group, team, spacing: 1, rows, vectors, keys: 4, key_teams: 1, merged_rows: 1, staged: false, shuffles }
    }

    /// Teams that share staged keys, if there are enough rows to fill the device with them.
    fn sharing_keys(&self) -> Option<Teams> {
        let (sizes, row) = (self.sizes, self.tuning.attention);
        let [rows, vectors] = row.block;
        let teams = self.teams(row.group, rows, vectors);
        let spacing = if teams.shuffles && 2 * teams.team <= self.lanes { 2 } else { 1 };
        // A short head leaves registers for more rows.
        let largest = Teams { rows: (rows * vectors / teams.vectors).min(MAX_ROWS), spacing, staged: true, ..teams };
        let smaller =
            [1, 2, 4].map(|parts| Teams { group: SMALL_GROUP, rows: largest.rows.div_ceil(parts), ..largest });
        let fills_the_device = |teams: &Teams| {
            let invocations = sizes.matrices * sizes.rows.div_ceil(teams.group_rows()) * teams.group;
            2 * sizes.rows > teams.group_rows() && 2 * invocations >= self.tuning.groups * row.group
        };
        let teams = [largest].into_iter().chain(smaller).find(fills_the_device)?;
        let steps = [16, 8, 4].into_iter().filter(|&keys| keys <= row.keys);
        let fits_registers = |it: &Teams| it.keys == 4 || it.fetches() <= 2 || !self.has_few_registers();
        let fits = |it: &Teams| fits_registers(it) && it.elements() <= self.room && it.holds_a_head(sizes);
        steps.map(|keys| Teams { keys, ..teams }).find(fits)
    }

    /// Teams that divide the keys, with as many rows in a workgroup as still leave enough workgroups.
    fn dividing_keys(&self) -> Teams {
        let sizes = self.sizes;
        let blocks = sizes.rows.div_ceil(if self.has_few_registers() { 3 } else { MAX_ROWS });
        let teams = self.teams(self.tuning.attention.decode_group, sizes.rows.div_ceil(blocks), DECODE_VECTORS);
        let affordable =
            if sizes.rows <= DECODE_ROWS { blocks } else { 2 * sizes.matrices * blocks / self.tuning.groups };
        let count = teams.group / teams.team;
        let teams = Teams { key_teams: count / affordable.min(blocks).next_power_of_two().min(count), ..teams };
        Some(Teams { merged_rows: teams.rows, ..teams }).filter(|it| it.elements() <= self.room).unwrap_or(teams)
    }
}

impl Teams {
    pub fn choose(sizes: &Sizes, limits: &Limits, dtype: DType) -> Self {
        let tuning = limits.tuning_for(dtype);
        // The variants without subgroups are the plain ones, which must fit every device.
        let (lanes, bytes) = match tuning.attention.shuffles {
            true => (limits.subgroup as usize, limits.workgroup_bytes.min(MAX_WORKGROUP_BYTES)),
            false => (1, Limits::MIN_WORKGROUP_BYTES),
        };
        let problem = Problem { sizes, tuning, lanes, room: bytes as usize / dtype.widened().size() };
        problem.sharing_keys().unwrap_or_else(|| problem.dividing_keys())
    }

    fn columns(&self) -> usize {
        4 * self.team * self.vectors
    }

    fn holds_a_head(&self, sizes: &Sizes) -> bool {
        sizes.size <= self.columns()
    }

    fn group_rows(&self) -> usize {
        self.group / self.team / self.key_teams * self.rows
    }

    /// The vec4s that an invocation loads ahead of their use.
    fn fetches(&self) -> usize {
        if self.staged { (self.keys * self.columns() / 4).div_ceil(self.group) } else { self.keys * self.vectors }
    }

    /// The elements in workgroup memory. Each of the shader's five arrays has a vector even if it is not used.
    fn elements(&self) -> usize {
        let staged = usize::from(self.staged) * 2 * self.keys * self.columns();
        let exchanged = usize::from(self.team > 1 && !self.shuffles) * self.rows * self.keys * self.group;
        let merged = self.merged_rows * (4 * self.vectors * self.group + 2 * self.group / self.team);
        staged + exchanged + usize::from(self.key_teams > 1) * merged + 5 * 4
    }

    pub fn tile(&self, sizes: &Sizes) -> Tile {
        let launch = ShaderLaunch::new(&FILE, "attention")
            .subgroups(self.shuffles)
            .define(Def::Forward("team_sum", if self.shuffles { "sum_by_shuffles" } else { "sum_of_shared" }))
            .constant("GROUP", self.group)
            .constant("TEAM", self.team)
            .constant("SPACING", self.spacing)
            .constant("ROWS", self.rows)
            .constant("VECTORS", self.vectors)
            .constant("KEYS", self.keys)
            .constant("KEY_VECTORS", self.keys / 4)
            .constant("KEY_TEAMS", self.key_teams)
            .constant("MERGED_ROWS", self.merged_rows)
            .constant("FETCHES", self.fetches())
            .flag("STAGED", self.staged)
            .flag("SHUFFLES", self.shuffles)
            .flag("RESIDENT", self.holds_a_head(sizes))
            .flag("WHOLE_HEADS", [sizes.size, sizes.value_size] == [self.columns(); 2]);
        Tile { launch, rows: self.group_rows(), columns: self.columns(), keys: self.keys * self.key_teams }
    }
}

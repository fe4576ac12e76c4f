//! The tiles that matmul and convolution can use: each one's shader file, constants, workgroup memory and cost.

use super::shader::{Def, Format, ShaderFile, shader_file};
use super::{CooperativeMatrices, Limits, ShaderLaunch};
use crate::DType;

static TILES: ShaderFile = shader_file!("tiles.wgsl");
static WIDE_TILES: ShaderFile = shader_file!("wide_tiles.wgsl");
static MATRIX_TILES: ShaderFile = shader_file!("matrix_tiles.wgsl");
static REGISTER_TILES: ShaderFile = shader_file!("register_tiles.wgsl");

/// The invocations in a workgroup of `register_tiles.wgsl`.
const REGISTER_GROUP: usize = 64;
/// WebGPU's default limit on the invocations in a workgroup.
const MAX_GROUP: usize = 256;

/// The tiles of `wide_tiles.wgsl`: the rows, columns and depth, the blocks of one invocation, and the cost. The costs are
/// from large products on an H200, except that of 128×32. A tile of 128×128 with 2×2 blocks was slower there on most shapes.
const WIDE: [Tile; 4] = [
    Tile::wide([128, 64, 16], [2, 1], 160),
    Tile::wide([64, 64, 16], [2, 1], 170),
    Tile::wide([128, 32, 16], [1, 1], 210),
    Tile::wide([32, 32, 64], [1, 1], 270),
];

/// The tiles of `matrix_tiles.wgsl`: the rows, columns and depth, the rows and columns of one subgroup's share, and the
/// cost, which is from an H200.
const MATRIX: [([usize; 3], [usize; 2], u64); 4] = [
    ([256, 128, 32], [64, 64], 42),
    ([128, 128, 32], [64, 32], 47),
    ([128, 64, 32], [32, 32], 73),
    ([64, 64, 32], [32, 32], 90),
];

/// The part of a product's result that one workgroup, or a few lanes of one, computes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tile {
    pub rows: usize,
    pub columns: usize,
    /// The inner positions in one step.
    pub depth: usize,
    /// The time of one multiply-add on a busy GPU, where that of the largest wide tile is 160.
    pub cost: u64,
    /// The blocks of 4×4 results that an invocation has, or the matrices that a subgroup has, down and across.
    share: [usize; 2],
    /// The slabs that workgroup memory holds.
    buffers: usize,
    kind: TileKind,
}

/// A tile's shader file.
#[derive(Clone, Copy, Debug, PartialEq)]
enum TileKind {
    Plain,
    Registers,
    Wide,
    /// With `halves`, the factors are `f16`, and otherwise `f32`.
    Matrices {
        units: CooperativeMatrices,
        halves: bool,
    },
}

impl Tile {
    pub const fn plain(side: usize) -> Self {
        Self { rows: side, columns: side, depth: 16, cost: 240, share: [1, 1], buffers: 1, kind: TileKind::Plain }
    }

    pub fn in_registers(lanes: usize) -> Self {
        Self { depth: 4, share: [lanes, 1], kind: TileKind::Registers, ..Self::plain(4 * lanes) }
    }

    const fn wide([rows, columns, depth]: [usize; 3], share: [usize; 2], cost: u64) -> Self {
        Self { rows, columns, depth, cost, share, buffers: 1, kind: TileKind::Wide }
    }

    /// The wide tiles and the tiles of matrices that a device can use for operands of these dtypes. The shorter side of
    /// each is at most `max_side`.
    pub fn staged(limits: &Limits, dtypes: [DType; 2], max_side: usize) -> impl Iterator<Item = Self> {
        let tuning = limits.tuning;
        let halves = dtypes == [DType::F16; 2] && tuning.f16;
        let units = limits.matrices.filter(|units| units.f32 || units.f16 && halves);
        let allowed = MATRIX.into_iter().filter(move |(_, [_, columns], _)| *columns <= tuning.matrix_columns);
        let matrices = allowed.filter_map(move |(sizes, share, cost)| {
            let units = units?;
            Self::wide(sizes, share, cost).on_matrices(units, halves && units.f16, limits)
        });
        let fits = |tile: &Self| tile.workgroup_bytes() <= limits.workgroup_bytes as usize;
        let tiles = matrices.chain(WIDE).filter(move |tile| tile.columns <= max_side && fits(tile));
        tiles.map(move |tile| Some(Self { buffers: tuning.slabs, ..tile }).filter(fits).unwrap_or(tile))
    }

    /// Adapts a row of [`MATRIX`] to a device's matrices, subgroups and workgroup memory, if that is possible.
    fn on_matrices(self, units: CooperativeMatrices, halves: bool, limits: &Limits) -> Option<Self> {
        let side = units.side as usize;
        let share = self.share.map(|results| (results / side).min(4));
        let tile = Self { share, kind: TileKind::Matrices { units, halves }, ..self };
        // Wider subgroups have more registers each, so fewer of them take larger shares.
        let shares = [share, [4, share[1]], [4, 4]].into_iter();
        let tile = shares.map(|share| Self { share, ..tile }).find(|tile| tile.invocations() <= MAX_GROUP)?;
        // A lane stages at most two blocks of each operand.
        let deepest = tile.depth.min(2 * 16 * tile.invocations() / tile.rows);
        let depths = std::iter::successors(Some(deepest), |depth| Some(depth / 2)).take_while(|&depth| depth >= side);
        depths
            .map(|depth| Self { depth, ..tile })
            .find(|tile| tile.workgroup_bytes() <= limits.workgroup_bytes as usize)
    }

    fn invocations(self) -> usize {
        match self.kind {
            TileKind::Plain => self.rows * self.columns / 16,
            TileKind::Registers => REGISTER_GROUP,
            // Each invocation stages at most one block of a slab.
            TileKind::Wide => ((self.rows + self.columns) * self.depth / 16).next_power_of_two(),
            TileKind::Matrices { units, .. } => self.shares(units.side as usize) * units.subgroup as usize,
        }
    }

    /// How many shares cover the tile, if their blocks or matrices have this side.
    fn shares(self, side: usize) -> usize {
        self.rows * self.columns / (self.share[0] * self.share[1] * side * side)
    }

    /// An upper bound on the workgroup memory of a wide tile or a tile of matrices, for operands in any order.
    fn workgroup_bytes(self) -> usize {
        let Self { rows, columns, depth, buffers, .. } = self;
        let TileKind::Matrices { units, halves } = self.kind else { return buffers * (rows + columns) * depth * 4 };
        let side = units.side as usize;
        let slab: usize = [rows, columns].map(|lines| lines * depth + 8 * lines.max(depth)).iter().sum();
        let strip = side * ((self.share[1] * side).min(32) + 4);
        buffers * slab * if halves { 2 } else { 4 } + self.shares(side) * strip * 4
    }

    /// The time of a launch of this many tiles, as a number of tiles at the rate of a busy GPU. `groups` workgroups keep
    /// that GPU busy, at two for each multiprocessor.
    pub fn effective_count(self, tiles: usize, groups: usize) -> usize {
        // The last tiles leave, on average, half of the multiprocessors idle.
        let count = if tiles <= groups / 2 { groups / 2 } else { tiles + groups / 4 };
        // On an H200, a small workgroup of a wide tile reaches two thirds of that rate if it has a multiprocessor to itself.
        if self.kind == TileKind::Wide && self.invocations() < MAX_GROUP { count.max(groups * 3 / 4) } else { count }
    }

    /// The tile's work for each inner position: its multiply-adds or, for a small tile, its loads.
    pub fn work(self) -> u64 {
        self.rows as u64 * Limits::ELEMENT_WORK.max(self.columns as u64)
    }

    /// The tiles that one workgroup computes.
    pub fn per_group(self) -> usize {
        if self.kind == TileKind::Registers { REGISTER_GROUP / self.share[0] } else { 1 }
    }

    /// The most loop iterations that an invocation spends on one step.
    pub fn iterations(self) -> usize {
        match self.kind {
            TileKind::Plain => 10,
            TileKind::Registers => 2,
            TileKind::Wide | TileKind::Matrices { .. } => 2 + self.depth / 4,
        }
    }

    /// The most blocks of 4×4 results that an invocation emits.
    pub fn own_blocks(self) -> usize {
        let share = self.share[0] * self.share[1];
        match self.kind {
            TileKind::Matrices { .. } => share.max(self.rows * self.columns / 16 / self.invocations()),
            _ => share,
        }
    }

    /// Whether a lane loads the same four rows of the left operand at every step, even with its vectors along the inner
    /// axis.
    pub fn keeps_rows(self) -> bool {
        self.kind != TileKind::Plain
    }

    /// Whether the operands are loaded as `f16` and not widened.
    pub fn keeps_halves(self) -> bool {
        matches!(self.kind, TileKind::Matrices { halves: true, .. })
    }

    /// Links the tile's file, and gives the launch what that file needs from the prelude.
    pub fn define(self, launch: ShaderLaunch) -> ShaderLaunch {
        let launch = launch.constant("TILE_ROWS", self.rows).constant("TILE_COLUMNS", self.columns);
        let staged = |launch: ShaderLaunch, file| {
            let launch = launch.define(Def::Link(file)).constant("GROUP", self.invocations());
            let launch = launch.constant("DOWN", self.share[0]).constant("ACROSS", self.share[1]);
            launch.constant("DEPTH", self.depth).constant("BUFFERS", self.buffers)
        };
        match self.kind {
            TileKind::Plain => launch.define(Def::Link(&TILES)).constant("SIDE", self.rows / 4),
            TileKind::Registers => launch
                .subgroups(self.share[0] > 1)
                .define(Def::Link(&REGISTER_TILES))
                .constant("MEMBERS", self.share[0]),
            TileKind::Wide => staged(launch, &WIDE_TILES),
            TileKind::Matrices { units, halves } => {
                define_matrices(staged(launch.subgroups(true), &MATRIX_TILES), units, halves)
            }
        }
    }
}

/// Defines the types of `matrix_tiles.wgsl`, and how it reaches its workgroup memory.
fn define_matrices(launch: ShaderLaunch, units: CooperativeMatrices, halves: bool) -> ShaderLaunch {
    let [left, right, sums] = match units.side {
        8 => ["coop_mat8x8<Factor, A>", "coop_mat8x8<Factor, B>", "coop_mat8x8<f32, C>"],
        _ => ["coop_mat16x16<Factor, A>", "coop_mat16x16<Factor, B>", "coop_mat16x16<f32, C>"],
    };
    let (item, [factor_item, sum_item, put, get]) = match units.vec4_arrays {
        true => (4, ["vec4<Factor>", "vec4<f32>", "put_factor_vec4", "get_sum_vec4"]),
        false => (1, ["Factor", "f32", "put_each_factor", "get_each_sum"]),
    };
    launch
        .constant("SIDE", units.side as usize)
        .constant("ITEM", item)
        .define(Def::Alias("Factor", if halves { Format::UnwidenedF16 } else { DType::F32.into() }))
        .define(Def::Type("LeftMatrix", left))
        .define(Def::Type("RightMatrix", right))
        .define(Def::Type("SumMatrix", sums))
        .define(Def::Type("FactorItem", factor_item))
        .define(Def::Type("SumItem", sum_item))
        .define(Def::Forward("put_factors", put))
        .define(Def::Forward("get_sums", get))
}

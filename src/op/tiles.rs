//! What ops need to know of the shaders that multiply in tiles: their sizes, and how they read an operand.

use super::shader::{Access, Def, Format, ShaderFile, shader_file};
use super::tuning::{ProductShader, ShapeClass, Tuning};
use super::{Launch, Limits, Slot, Spec};
use crate::DType;

pub(super) static BLOCKS: ShaderFile = shader_file!("blocks.wgsl");
pub(super) static TILES: ShaderFile = shader_file!("tiles.wgsl");
static WIDE_TILES: ShaderFile = shader_file!("wide_tiles.wgsl");
static REGISTER_TILES: ShaderFile = shader_file!("register_tiles.wgsl");

/// Inner positions in a slab of the plain tile.
pub(super) const DEPTH: usize = 16;
/// The loop iterations that an invocation spends on one slab, at most.
pub(super) const SLAB_ITERATIONS: usize = 10;
/// What a launch may plan to loop in one invocation. Lavapipe silently ends loops after 65,535 iterations in all.
pub(super) const LOOP_BUDGET: usize = 40_000;
const MAX_GROUP_WORK: u64 = 1 << 29;

/// How workgroups share a product.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    tile: Tile,
    tiles: usize,
    inner: usize,
    /// The inner positions that one tile sums.
    pub part_len: usize,
}

/// What one of the tiles' shader files makes of its constant.
#[derive(Clone, Copy)]
struct Tile {
    file: &'static ShaderFile,
    constant: (&'static str, usize),
    subgroups: bool,
    /// Results along a side.
    side: usize,
    per_group: usize,
    /// The blocks of 4×4 results that an invocation has.
    own_blocks: usize,
    /// The inner positions in a step, and the loop iterations that it takes at most.
    depth: usize,
    iterations: usize,
}

impl Tile {
    /// For each inner position: its multiply-adds or, for a small tile, its loads.
    fn work(self) -> u64 {
        self.side as u64 * Limits::ELEMENT_WORK.max(self.side as u64)
    }

    fn plain(invocations: usize) -> Self {
        Self {
            file: &TILES,
            constant: ("SIDE", invocations),
            subgroups: false,
            side: 4 * invocations,
            per_group: 1,
            own_blocks: 1,
            depth: DEPTH,
            iterations: SLAB_ITERATIONS,
        }
    }

    fn wide(side: usize) -> Self {
        Self { file: &WIDE_TILES, side, own_blocks: 4, depth: 8, iterations: 11, ..Self::plain(side / 8) }
    }

    fn in_registers(members: usize) -> Self {
        Self {
            file: &REGISTER_TILES,
            constant: ("MEMBERS", members),
            subgroups: members > 1,
            side: 4 * members,
            per_group: 64 / members,
            own_blocks: members,
            depth: 4,
            iterations: 2,
        }
    }
}

impl Tiling {
    pub fn new(limits: &Limits, matrices: usize, [rows, inner, columns]: [usize; 3], dtype: DType) -> Self {
        let tuning = limits.tuning_for(dtype);
        let tile = match tuning.product_shader(ShapeClass::of(matrices, [rows, inner, columns])) {
            ProductShader::Wide(side) => Tile::wide(side),
            ProductShader::Registers(members) => Tile::in_registers(members as usize),
            // Two slabs of f64 fit WebGPU's 16 KiB of workgroup memory only at the small size.
            _ if rows.min(columns) <= 32 || dtype == DType::F64 => Tile::plain(8),
            _ => Tile::plain(16),
        };
        let tiles = matrices * rows.div_ceil(tile.side) * columns.div_ceil(tile.side);
        let parts = tuning.splits(tiles, tile.per_group, inner);
        // A launch is only cut between workgroups, so one must fit the budget, at the cost that a convolution has.
        let affordable = limits.work_budget.min(MAX_GROUP_WORK) / (2 * tile.work() * tile.per_group as u64);
        let part_len = inner.div_ceil(parts).min(tuning.min_split_len.max(affordable as usize));
        let steps = part_len.div_ceil(tile.depth).clamp(1, LOOP_BUDGET / tile.iterations);
        Self { tile, tiles, inner, part_len: steps * tile.depth }
    }

    /// With parts short enough that an invocation may also loop over its part once for each of its blocks.
    pub fn with_second_pass(self) -> Self {
        let Tile { depth, iterations, own_blocks, .. } = self.tile;
        Self { part_len: self.part_len.min(LOOP_BUDGET / (iterations + own_blocks * depth) * depth), ..self }
    }

    /// Gives the launch its kind of tile, and its workgroups. `cost` is the work of one multiply-add, with its loads.
    pub fn apply(self, launch: Launch, cost: u64) -> Launch {
        let Tile { file, constant, subgroups, per_group, depth, .. } = self.tile;
        let work = cost * self.tile.work() * self.tiles as u64 * self.inner.max(depth) as u64;
        let tiles = self.inner.div_ceil(self.part_len).max(1) * self.tiles;
        let launch = launch.subgroups(subgroups).define(Def::Link(file));
        launch.constant(constant.0, constant.1).groups(tiles.div_ceil(per_group), work)
    }
}

/// An operand of a product, as lines along the inner axis. Its other axes are the batch.
#[derive(Clone, Copy)]
pub(super) struct Lines<'a> {
    pub spec: &'a Spec,
    pub line_axis: usize,
    pub inner_axis: usize,
}

impl Lines<'_> {
    pub fn count(self) -> usize {
        self.spec.shape()[self.line_axis]
    }

    pub fn len(self) -> usize {
        self.spec.shape()[self.inner_axis]
    }

    /// Whether the elements of a line are closer in memory than the lines are.
    pub fn runs_along_inner(self) -> bool {
        let strides = &self.spec.layout.strides;
        self.count() == 1 || strides[self.inner_axis].unsigned_abs() <= strides[self.line_axis].unsigned_abs()
    }

    /// How its elements are loaded.
    pub fn format(self, tuning: &Tuning) -> Format {
        if tuning.f16 && self.spec.dtype == DType::F16 { Format::NativeF16 } else { self.spec.dtype.into() }
    }

    /// Binds `load4_name`, as single vector loads if the layout allows.
    pub fn bind(self, launch: Launch, tuning: &Tuning, name: &'static str, slot: Slot, along_inner: bool) -> Launch {
        let vector_axis = if along_inner { self.inner_axis } else { self.line_axis };
        let access = if self.spec.has_vectors_along(vector_axis) { Access::ReadVector } else { Access::ReadFour };
        launch.bind(name, slot, self.format(tuning), access)
    }

    /// The shader's `Lines`, for a field with `@align(16)`.
    pub fn param(self) -> [isize; 4] {
        let strides = &self.spec.layout.strides;
        [self.count() as isize, self.len() as isize, strides[self.line_axis], strides[self.inner_axis]]
    }
}

//! The host's side of the tiled products in matmul, convolution and attention: the choice of tile and of split-K, and
//! how an operand is bound.

use super::shader::{Access, Def, Format, ShaderFile, shader_file};
use super::tuning::{ProductShader, ShapeClass, Tuning};
use super::{Limits, ShaderLaunch, Slot, Spec};
use crate::DType;

pub(super) static BLOCKS: ShaderFile = shader_file!("blocks.wgsl");
pub(super) static TILES: ShaderFile = shader_file!("tiles.wgsl");
static WIDE_TILES: ShaderFile = shader_file!("wide_tiles.wgsl");
static REGISTER_TILES: ShaderFile = shader_file!("register_tiles.wgsl");

/// Inner positions in a slab of the plain tile.
pub(super) const DEPTH: usize = 16;
/// The loop iterations that an invocation spends on one slab, at most.
pub(super) const SLAB_ITERATIONS: usize = 10;
/// The most loop iterations that a launch may plan for one invocation. Lavapipe silently ends loops after 65,535
/// iterations in all, and the difference is a margin for the loops that a plan does not count.
pub(super) const LOOP_BUDGET: usize = 40_000;
/// The most work for one workgroup, on a device with a larger budget.
pub(super) const MAX_GROUP_WORK: u64 = 1 << 29;

/// How a product is divided into tiles, and its inner axis into splits.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    tile: Tile,
    tiles: usize,
    inner: usize,
    /// The inner positions in one split.
    pub split_len: usize,
}

/// The geometry of one kind of tile, which follows from its shader file and that file's one constant.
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
    /// The tile's work for each inner position: its multiply-adds or, for a small tile, its loads.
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
        let splits = tuning.splits(tiles, tile.per_group, inner);
        // A launch can be divided only between workgroups, so one workgroup must fit the work budget. The factor of 2
        // is the cost of a convolution's multiply-add.
        let affordable = limits.work_budget.min(MAX_GROUP_WORK) / (2 * tile.work() * tile.per_group as u64);
        let split_len = inner.div_ceil(splits).min(tuning.min_split_len.max(affordable as usize));
        let steps = split_len.div_ceil(tile.depth).clamp(1, LOOP_BUDGET / tile.iterations);
        Self { tile, tiles, inner, split_len: steps * tile.depth }
    }

    /// Shortens the splits so that an invocation can also loop over its split once more for each of its blocks, as a
    /// transposed convolution does when a weight is not finite.
    pub fn with_second_pass(self) -> Self {
        let Tile { depth, iterations, own_blocks, .. } = self.tile;
        Self { split_len: self.split_len.min(LOOP_BUDGET / (iterations + own_blocks * depth) * depth), ..self }
    }

    /// Gives the launch its kind of tile, and its workgroups. `cost` is the work of one multiply-add, with its loads.
    pub fn apply(self, launch: ShaderLaunch, cost: u64) -> ShaderLaunch {
        let Tile { file, constant, subgroups, per_group, depth, .. } = self.tile;
        let work = cost * self.tile.work() * self.tiles as u64 * self.inner.max(depth) as u64;
        let tiles = self.inner.div_ceil(self.split_len).max(1) * self.tiles;
        let launch = launch.subgroups(subgroups).define(Def::Link(file));
        launch.constant(constant.0, constant.1).groups(tiles.div_ceil(per_group), work)
    }
}

/// An operand of a product, seen as lines along the inner axis: the rows of the left operand, or the columns of the
/// right. Its other axes are the batch.
#[derive(Clone, Copy)]
pub(super) struct GemmOperand<'a> {
    pub spec: &'a Spec,
    pub line_axis: usize,
    pub inner_axis: usize,
}

impl GemmOperand<'_> {
    /// The number of lines: `m` or `n`.
    pub fn count(self) -> usize {
        self.spec.shape()[self.line_axis]
    }

    /// The inner size, `k`.
    pub fn len(self) -> usize {
        self.spec.shape()[self.inner_axis]
    }

    /// Whether the elements of a line are closer in memory than the lines are.
    pub fn runs_along_inner(self) -> bool {
        let strides = &self.spec.layout.strides;
        self.count() == 1 || strides[self.inner_axis].unsigned_abs() <= strides[self.line_axis].unsigned_abs()
    }

    /// The format in which the shader loads the elements.
    pub fn format(self, tuning: &Tuning) -> Format {
        if tuning.f16 && self.spec.dtype == DType::F16 { Format::NativeF16 } else { self.spec.dtype.into() }
    }

    /// Binds `load4_name`, as single vector loads if the layout allows.
    pub fn bind(
        self,
        launch: ShaderLaunch,
        tuning: &Tuning,
        name: &'static str,
        slot: Slot,
        along_inner: bool,
    ) -> ShaderLaunch {
        let vector_axis = if along_inner { self.inner_axis } else { self.line_axis };
        let access = if self.spec.has_vectors_along(vector_axis) { Access::ReadVector } else { Access::ReadStrided };
        launch.bind(name, slot, self.format(tuning), access)
    }

    /// The fields of the shader's `GemmOperand`, for a uniform's field with `@align(16)`.
    pub fn param(self) -> [isize; 4] {
        let strides = &self.spec.layout.strides;
        [self.count() as isize, self.len() as isize, strides[self.line_axis], strides[self.inner_axis]]
    }
}

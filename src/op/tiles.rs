//! The host's side of the tiled products in matmul and convolution: the choice of tile and of split-K, and how an
//! operand is bound.

use super::shader::{Access, Format, ShaderFile, shader_file};
use super::tile_shapes::Tile;
use super::tuning::{ProductShader, ShapeClass, Tuning};
use super::{Limits, ShaderLaunch, Slot, Spec};
use crate::DType;

pub(super) static BLOCKS: ShaderFile = shader_file!("blocks.wgsl");

/// The most loop iterations that a launch may plan for one invocation. Lavapipe silently ends loops after 65,535
/// iterations in all, and the difference is a margin for the loops that a plan does not count.
pub(super) const LOOP_BUDGET: usize = 40_000;
/// The most work for one workgroup, on a device with a larger budget.
pub(super) const MAX_GROUP_WORK: u64 = 1 << 29;
/// What split-K adds, in the unit of [`Tile::cost`]: a launch of 5 µs for each workgroup that it keeps waiting, and the
/// store and the load of one partial result. Both are from an H200.
const LAUNCH_COST: u64 = 50_000_000;
const PARTIAL_COST: u64 = 9_000;

/// How a product is divided into tiles, and its inner axis into splits.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub tile: Tile,
    tiles: usize,
    inner: usize,
    /// The inner positions in one split.
    pub split_len: usize,
}

impl Tiling {
    /// The tiling for a batch of `matrices` products of these sizes, whose operands have these dtypes.
    pub fn new(
        limits: &Limits,
        matrices: usize,
        sizes @ [rows, inner, columns]: [usize; 3],
        dtypes: [DType; 2],
    ) -> Self {
        let tuning = limits.tuning_for(dtypes[0]);
        let count = |tile: Tile| matrices * rows.div_ceil(tile.rows) * columns.div_ceil(tile.columns);
        let splits = |tile: Tile| tuning.splits(count(tile), tile.per_group(), inner);
        let split_into = |tile: Tile, splits: usize| {
            // A launch can be divided only between workgroups, so one workgroup must fit the work budget. The factor of
            // 2 is the cost of a convolution's multiply-add.
            let affordable = limits.work_budget.min(MAX_GROUP_WORK) / (2 * tile.work() * tile.per_group() as u64);
            let split_len = inner.div_ceil(splits).min(tuning.min_split_len.max(affordable as usize));
            let steps = split_len.div_ceil(tile.depth).clamp(1, LOOP_BUDGET / tile.iterations());
            Self { tile, tiles: count(tile), inner, split_len: steps * tile.depth }
        };
        // Two slabs of f64 fit WebGPU's 16 KiB of workgroup memory only at the small size.
        let plain = Tile::plain(if rows.min(columns) <= 32 || dtypes[0] == DType::F64 { 32 } else { 64 });
        let filling = |tile: Tile| split_into(tile, splits(tile));
        match tuning.product_shader(ShapeClass::of(matrices, sizes)) {
            ProductShader::Wide(max_side) => Tile::staged(limits, dtypes, max_side)
                .flat_map(|tile| [1, (splits(tile) - 1).max(1), splits(tile)].map(|splits| split_into(tile, splits)))
                .min_by_key(|tiling| tiling.estimated_time(tuning.groups))
                .unwrap_or_else(|| filling(plain)),
            ProductShader::Registers(lanes) => filling(Tile::in_registers(lanes as usize)),
            _ => filling(plain),
        }
    }

    /// The time on a GPU that `groups` workgroups keep busy, in the unit of [`Tile::cost`]. Padding takes as long as
    /// real terms.
    fn estimated_time(self, groups: usize) -> u64 {
        let (tile, splits) = (self.tile, self.splits() as u64);
        let (area, tiles) = ((tile.rows * tile.columns) as u64, self.tiles as u64);
        let count = tile.effective_count(self.tiles * self.splits(), groups) as u64;
        // The first slab's loads are not hidden behind any arithmetic, so they count as one more step.
        let multiplying = count * area * tile.cost * (self.split_len + tile.depth) as u64;
        let summing = groups as u64 * LAUNCH_COST + splits * tiles * area * PARTIAL_COST;
        multiplying + if splits > 1 { summing } else { 0 }
    }

    /// Shortens the splits so that an invocation can also loop over its split once more for each of its blocks, as a
    /// transposed convolution does when a weight is not finite.
    pub fn with_second_pass(self) -> Self {
        let tile = self.tile;
        let steps = LOOP_BUDGET / (tile.iterations() + tile.own_blocks() * tile.depth);
        Self { split_len: self.split_len.min(steps * tile.depth), ..self }
    }

    pub fn splits(self) -> usize {
        self.inner.div_ceil(self.split_len).max(1)
    }

    /// Gives the launch its kind of tile, and its workgroups. `cost` is the work of one multiply-add, with its loads.
    pub fn apply(self, launch: ShaderLaunch, cost: u64) -> ShaderLaunch {
        let work = cost * self.tile.work() * self.tiles as u64 * self.inner.max(self.tile.depth) as u64;
        self.tile.define(launch).groups((self.splits() * self.tiles).div_ceil(self.tile.per_group()), work)
    }

    /// The format in which the tile loads an operand.
    pub fn format(self, tuning: &Tuning, dtype: DType) -> Format {
        if self.tile.keeps_halves() { Format::UnwidenedF16 } else { tuning.format(dtype) }
    }
}

impl Tuning {
    /// The format in which a product's shader loads and widens an operand.
    pub(super) fn format(&self, dtype: DType) -> Format {
        if self.f16 && dtype == DType::F16 { Format::NativeF16 } else { dtype.into() }
    }
}

impl Spec {
    /// How `load4_name` reads elements along `axis`: as single vector loads if the layout allows.
    pub(super) fn read_along(&self, axis: usize) -> Access {
        if self.has_vectors_along(axis) { Access::ReadVector } else { Access::ReadStrided }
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
        tuning.format(self.spec.dtype)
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
        launch.bind(name, slot, self.format(tuning), self.access(along_inner))
    }

    /// How `load4_name` reads the operand, along its lines or across them.
    pub fn access(self, along_inner: bool) -> Access {
        self.spec.read_along(if along_inner { self.inner_axis } else { self.line_axis })
    }

    /// The fields of the shader's `GemmOperand`, for a uniform's field with `@align(16)`.
    pub fn param(self) -> [isize; 4] {
        let strides = &self.spec.layout.strides;
        [self.count() as isize, self.len() as isize, strides[self.line_axis], strides[self.inner_axis]]
    }
}

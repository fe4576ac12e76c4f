//! What ops need to know of `shaders/tiles.wgsl`: its sizes, and how it reads an operand.

use super::shader::{Access, ShaderFile, shader_file};
use super::{Launch, Slot, Spec};
use crate::DType;

pub(super) static TILES: ShaderFile = shader_file!("tiles.wgsl");

/// Inner positions in a slab.
pub(super) const DEPTH: usize = 16;
/// The loop iterations that an invocation spends on one slab, at most.
pub(super) const SLAB_ITERATIONS: usize = 10;
/// What a launch may plan to loop in one invocation. Lavapipe silently ends loops after 65,535 iterations in all.
pub(super) const LOOP_BUDGET: usize = 40_000;

/// About the workgroups that a large GPU needs to be busy.
const BUSY_GROUPS: usize = 256;
/// Below this many inner positions, a part would not pay for the launches that sum the parts.
const MIN_PART: usize = 2048;

/// How workgroups share a product.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// The shader's `SIDE`.
    side: usize,
    tiles: usize,
    inner: usize,
    /// The inner positions that one workgroup sums.
    pub part_len: usize,
}

impl Tiling {
    pub fn new(matrices: usize, [rows, inner, columns]: [usize; 3], dtype: DType) -> Self {
        // Two slabs of f64 fit WebGPU's 16 KiB of workgroup memory only at the small size.
        let side = if rows.min(columns) <= 32 || dtype == DType::F64 { 8 } else { 16 };
        let tiles = matrices * rows.div_ceil(4 * side) * columns.div_ceil(4 * side);
        let parts = BUSY_GROUPS.div_ceil(tiles).min(inner / MIN_PART).max(1);
        let part_len = inner.div_ceil(parts).div_ceil(DEPTH).clamp(1, LOOP_BUDGET / SLAB_ITERATIONS) * DEPTH;
        Self { side, tiles, inner, part_len }
    }

    /// Gives the launch its `SIDE` and workgroups. `cost` is the work of one multiply-add, with its loads.
    pub fn apply(self, launch: Launch, cost: u64) -> Launch {
        let work = cost * (self.tiles * 16 * self.side * self.side) as u64 * self.inner.max(DEPTH) as u64;
        launch.constant("SIDE", self.side).groups(self.inner.div_ceil(self.part_len).max(1) * self.tiles, work)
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

    /// Binds `load4_name`, as single vector loads if the layout allows.
    pub fn bind(self, launch: Launch, name: &'static str, slot: Slot, along_inner: bool) -> Launch {
        let layout = &self.spec.layout;
        let vector_axis = if along_inner { self.inner_axis } else { self.line_axis };
        let aligned = layout.axes().enumerate().all(|(axis, (size, stride))| match axis == vector_axis {
            true => stride == 1 && size.is_multiple_of(4),
            false => size == 1 || stride % 4 == 0,
        });
        // An empty operand's binding is shorter than one vector of f64, which wgpu refuses.
        let access = if aligned && layout.offset.is_multiple_of(4) && !layout.is_empty() {
            Access::ReadVector
        } else {
            Access::ReadFour
        };
        launch.bind(name, slot, self.spec.dtype, access)
    }

    /// The shader's `Lines`, for a field with `@align(16)`.
    pub fn param(self) -> [isize; 4] {
        let strides = &self.spec.layout.strides;
        [self.count() as isize, self.len() as isize, strides[self.line_axis], strides[self.inner_axis]]
    }
}

//! Transposing copies, which `shaders/transpose.wgsl` does a tile at a time so that both reads and writes are
//! coalesced.

use crate::DType;
use crate::layout::Walk;
use crate::op::limits::memory_work;
use crate::op::shader::{Access, Format, ShaderFile, shader_file};
use crate::op::tiles::BLOCKS;
use crate::op::tuning::TeamVariant;
use crate::op::{Limits, ShaderLaunch, Slot, Spec};

static FILE: ShaderFile = shader_file!("transpose.wgsl", BLOCKS);

/// The side of a tile: in elements for `transpose_tiles`, and in blocks for `transpose_blocks`.
const TILE: usize = 32;
const TILE_BLOCKS: usize = 16;

/// The tiled launch for a copy whose sides are contiguous along different axes, or `None` for any other copy. The views
/// of `walk` are the output and the input.
pub(super) fn launch(limits: &Limits, output: &Spec, walk: &Walk) -> Option<ShaderLaunch> {
    let mut others = walk.clone();
    let mut take_dense_axis = |view: usize| {
        let axis = others.axes.iter().position(|&(size, strides)| strides[view] == 1 && size >= TILE / 2)?;
        Some(others.axes.remove(axis))
    };
    let ((columns, column_strides), (rows, row_strides)) = (take_dense_axis(0)?, take_dense_axis(1)?);
    if column_strides[1].unsigned_abs() <= 1 {
        return None;
    }
    if others.axes.is_empty() {
        others.axes.push((1, [0; Walk::VIEWS]));
    }
    let (size, format) = (output.dtype.size(), Format::bits(output.dtype));
    let side = 16 / size;
    let strides = others.axes.iter().flat_map(|(_, strides)| *strides).chain([column_strides[1], row_strides[0]]);
    let mut lengths = strides.map(isize::unsigned_abs).chain(others.origin).chain([rows, columns]);
    let has_blocks = matches!(size, 2 | 4) && lengths.all(|len| len.is_multiple_of(side));
    let (launch, tile) = if has_blocks && limits.tuning.rows != TeamVariant::Plain {
        let launch = ShaderLaunch::new(&FILE, "transpose_blocks")
            .element(DType::U32)
            .constant("SIDE", side)
            .bind("x", Slot::Input(0), DType::U32, Access::ReadVector)
            .bind("out", Slot::Output(0), DType::U32, Access::WriteVector);
        (launch, TILE_BLOCKS * side)
    } else if size >= 4 || (size == 2 && limits.converts_halves()) {
        let launch = ShaderLaunch::new(&FILE, "transpose_tiles").element(format);
        (launch.input("x", Slot::Input(0), format).output("out", Slot::Output(0), format), TILE)
    } else {
        // Narrow elements would need atomics, where the plain copy writes whole words.
        return None;
    };
    let tiles = others.len() * rows.div_ceil(tile) * columns.div_ceil(tile);
    let launch = launch.param(rows).param(columns).param(column_strides[1]).param(row_strides[0]).param_walk(&others);
    Some(launch.groups(tiles, 3 * memory_work(output.layout.len())))
}

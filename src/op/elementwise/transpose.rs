//! Transposing copies, which `shaders/transpose.wgsl` does a tile at a time so that both reads and writes are
//! coalesced.

use crate::layout::Walk;
use crate::op::limits::memory_work;
use crate::op::shader::{Format, ShaderFile, shader_file};
use crate::op::{ShaderLaunch, Slot, Spec};

static FILE: ShaderFile = shader_file!("transpose.wgsl");

const TILE: usize = 32;

/// The tiled launch for a copy whose sides are contiguous along different axes, or `None` for any other copy. The views
/// of `walk` are the output and the input.
pub(super) fn launch(output: &Spec, walk: &Walk) -> Option<ShaderLaunch> {
    let mut others = walk.clone();
    let mut take_dense_axis = |view: usize| {
        let axis = others.axes.iter().position(|&(size, strides)| strides[view] == 1 && size >= TILE / 2)?;
        Some(others.axes.remove(axis))
    };
    let ((columns, column_strides), (rows, row_strides)) = (take_dense_axis(0)?, take_dense_axis(1)?);
    // Narrow elements would need an atomic each, where the plain copy writes whole words.
    if output.dtype.size() < 4 || column_strides[1].unsigned_abs() <= 1 {
        return None;
    }
    if others.axes.is_empty() {
        others.axes.push((1, [0; Walk::VIEWS]));
    }
    let format = Format::bits(output.dtype);
    let tiles = others.len() * rows.div_ceil(TILE) * columns.div_ceil(TILE);
    let launch = ShaderLaunch::new(&FILE, "transpose_tiles")
        .element(format)
        .input("x", Slot::Input(0), format)
        .output("out", Slot::Output(0), format)
        .param(rows)
        .param(columns)
        .param(column_strides[1])
        .param(row_strides[0])
        .param_walk(&others);
    Some(launch.groups(tiles, 3 * memory_work(output.layout.len())))
}

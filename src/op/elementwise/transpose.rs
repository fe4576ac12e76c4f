//! The copies that go faster a tile at a time.

use crate::layout::Walk;
use crate::op::limits::memory_work;
use crate::op::shader::{Format, ShaderFile, shader_file};
use crate::op::{Launch, Slot, Spec};

static FILE: ShaderFile = shader_file!("transpose.wgsl");

const TILE: usize = 32;

/// The tiled launch for a copy, if it suits. `walk` is over the output and the input.
pub(super) fn launch(output: &Spec, walk: &Walk) -> Option<Launch> {
    let mut others = walk.clone();
    let mut take_dense_axis = |view: usize| {
        let axis = others.axes.iter().position(|&(size, strides)| strides[view] == 1 && size >= TILE / 2)?;
        Some(others.axes.remove(axis))
    };
    let ((columns, column_steps), (rows, row_steps)) = (take_dense_axis(0)?, take_dense_axis(1)?);
    // Narrow elements would need an atomic each, where the plain copy writes whole words.
    if output.dtype.size() < 4 || column_steps[1].unsigned_abs() <= 1 {
        return None;
    }
    if others.axes.is_empty() {
        others.axes.push((1, [0; Walk::VIEWS]));
    }
    let format = Format::bits(output.dtype);
    let tiles = others.len() * rows.div_ceil(TILE) * columns.div_ceil(TILE);
    let launch = Launch::new(&FILE, "transpose_tiles")
        .element(format)
        .input("x", Slot::Input(0), format)
        .output("out", Slot::Output(0), format)
        .param(rows)
        .param(columns)
        .param(column_steps[1])
        .param(row_steps[0])
        .param_walk(&others);
    Some(launch.groups(tiles, 3 * memory_work(output.layout.len())))
}

//! Decides whether an op runs on `attention_matrices.wgsl`, and sizes that shader's tile.

use super::plan::{SOFTMAX, Sizes, Tile};
use crate::DType;
use crate::op::shader::{Def, ShaderFile, shader_file};
use crate::op::{Limits, Op, ShaderLaunch};

static FILE: ShaderFile = shader_file!("attention_matrices.wgsl", SOFTMAX);

/// The shader's `KEYS`: the keys in a step, and the columns in a pass.
const KEYS: usize = 32;
/// The most passes for each tile of rows, over all of a subgroup's tiles. In subgroups of 32 lanes with matrices of
/// 16 × 16, their queries and results then take 96 registers.
const MAX_PASSES: usize = 4;
/// With fewer rows, nearly all of a tile would be padding.
const MIN_ROWS: usize = 16;

/// The tile for an op, if the device has the matrices for it and its operands are whole vectors of F16.
pub(super) fn tile(op: &Op, sizes: &Sizes, limits: &Limits) -> Option<Tile> {
    let (tuning, subgroups) = (&limits.tuning, limits.tuning.attention.matrices);
    let matrices = limits.matrices.filter(|_| tuning.f16 && subgroups > 0)?;
    let (side, group) = (matrices.side as usize, subgroups * matrices.subgroup as usize);
    let are_halves = op.inputs[..3].iter().all(|it| it.dtype == DType::F16 && it.has_vectors_along(4));
    if !are_halves || sizes.rows < MIN_ROWS || group > 256 {
        return None;
    }
    let passes = (4 * sizes.head_vectors()).div_ceil(KEYS);
    let fits = |&row_tiles: &usize| {
        let rows = subgroups * row_tiles * side;
        // The staged keys and values; and for each row its weights, its sums and its totals.
        let bytes = 2 * KEYS * (2 * passes * KEYS + 16) + rows * ((2 * KEYS + 16) + (4 * KEYS + 16) + 12) + 16;
        // Two tiles of rows halve the loads of keys and values, and also the number of workgroups.
        let fills_the_device = 2 * sizes.rows > rows && sizes.matrices * sizes.rows / rows >= tuning.groups;
        (row_tiles == 1 || fills_the_device)
            && row_tiles * passes <= MAX_PASSES
            && rows <= group
            && bytes <= limits.workgroup_bytes as usize
    };
    let row_tiles = [2, 1].into_iter().find(fits)?;
    let (rows, columns) = (subgroups * row_tiles * side, passes * KEYS);
    let [left, right, sums] = match side {
        8 => ["coop_mat8x8<f16, A>", "coop_mat8x8<f16, B>", "coop_mat8x8<f32, C>"],
        _ => ["coop_mat16x16<f16, A>", "coop_mat16x16<f16, B>", "coop_mat16x16<f32, C>"],
    };
    let launch = ShaderLaunch::new(&FILE, "attention_matrices")
        .define(Def::Type("Left", left))
        .define(Def::Type("Right", right))
        .define(Def::Type("Sums", sums))
        .constant("GROUP", group)
        .constant("SUBGROUPS", subgroups)
        .constant("SIDE", side)
        .constant("ROW_TILES", row_tiles)
        .constant("HEAD_TILES", columns / side)
        .constant("STEP_TILES", KEYS / side)
        .constant("PASSES", passes)
        .constant("FETCHES", (KEYS * columns / 4).div_ceil(group))
        .constant("ROW_TURNS", rows * KEYS / 4 / group);
    Some(Tile { launch, rows, columns, keys: KEYS })
}

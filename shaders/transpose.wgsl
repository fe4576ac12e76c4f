// A transposing copy: the source and the target are contiguous along different axes.
//
// A workgroup reads one tile into workgroup memory along the source's axis, and writes it out along the target's, so
// that both sides touch whole cache lines.
//
// The prelude gives T, the input `x` and the output `out`, all as raw bits.

struct Params {
    first_group: u32,
    // `x` is dense down a column, and `out` along a row.
    rows: u32,
    columns: u32,
    x_column_stride: u32,
    out_row_stride: u32,
    // The views are the other axes of `out` and of `x`.
    walks: array<Walk, 1>,
}

const TILE = 32u;
const GROUP = 256u;

// One element of padding in each row avoids bank conflicts when a column is read.
var<workgroup> tile: array<T, TILE * (TILE + 1u)>;

@compute @workgroup_size(GROUP)
fn transpose_tiles(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let index = params.first_group + group.x;
    let across = (params.columns + TILE - 1u) / TILE;
    let down = (params.rows + TILE - 1u) / TILE;
    let starts = locate(0u, index / across / down);
    let corner = vec2(index / across % down, index % across) * TILE;
    let fast = local % TILE;

    for (var first = 0u; first < TILE; first += GROUP / TILE) {
        let slow = first + local / TILE;
        if (corner.x + fast < params.rows) & (corner.y + slow < params.columns) {
            tile[slow * (TILE + 1u) + fast] = load_x(starts.y + corner.x + fast + (corner.y + slow) * params.x_column_stride);
        }
    }
    workgroupBarrier();
    for (var first = 0u; first < TILE; first += GROUP / TILE) {
        let slow = first + local / TILE;
        if (corner.x + slow < params.rows) & (corner.y + fast < params.columns) {
            store_out(starts.x + (corner.x + slow) * params.out_row_stride + corner.y + fast, tile[fast * (TILE + 1u) + slow]);
        }
    }
}

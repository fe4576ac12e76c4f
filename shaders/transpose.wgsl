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

// Where a workgroup's tile starts: its matrix in each view, and its first row and column.
struct TileOrigin {
    starts: vec4<u32>,
    corner: vec2<u32>,
}

fn tile_origin(group: vec3<u32>, side: u32) -> TileOrigin {
    let index = params.first_group + group.x;
    let across = (params.columns + side - 1u) / side;
    let down = (params.rows + side - 1u) / side;
    return TileOrigin(locate(0u, index / across / down), vec2(index / across % down, index % across) * side);
}

@compute @workgroup_size(GROUP)
fn transpose_tiles(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let origin = tile_origin(group, TILE);
    let starts = origin.starts;
    let corner = origin.corner;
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

// The variant for operands that divide into aligned vectors of 16 bytes, which needs no workgroup memory. An invocation
// transposes a square block in registers, with one vector for each row of it. Both operands are bound as vectors
// of words.
//
// The prelude gives SIDE, the elements in a vector, which is 4 or 8.

// The side of a workgroup's tile, in blocks. Adjacent invocations take RUN blocks along a row of `out`, and then move
// along `x`, so that a subgroup touches whole sectors of both. On an H200, 4 was faster than 8 and 16.
const BLOCKS = 16u;
const RUN = 4u;

// Four vectors of `x`, from the element at `at`, each `step` elements after the one before.
fn load_vectors(at: u32, step: u32) -> Block {
    return Block(vector_x(at / SIDE), vector_x((at + step) / SIDE), vector_x((at + 2u * step) / SIDE), vector_x((at + 3u * step) / SIDE));
}

fn store_vectors(at: u32, step: u32, rows: Block) {
    out_data[at / SIDE] = rows[0];
    out_data[(at + step) / SIDE] = rows[1];
    out_data[(at + 2u * step) / SIDE] = rows[2];
    out_data[(at + 3u * step) / SIDE] = rows[3];
}

fn low_halves(a: vec4<u32>, b: vec4<u32>) -> vec4<u32> {
    return (a & vec4(0xffffu)) | (b << vec4(16u));
}

fn high_halves(a: vec4<u32>, b: vec4<u32>) -> vec4<u32> {
    return (a >> vec4(16u)) | (b & vec4(0xffff0000u));
}

@compute @workgroup_size(GROUP)
fn transpose_blocks(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let origin = tile_origin(group, BLOCKS * SIDE);
    let row = origin.corner.x + SIDE * (local / RUN % BLOCKS);
    let column = origin.corner.y + SIDE * (local / (RUN * BLOCKS) * RUN + local % RUN);
    if (row >= params.rows) | (column >= params.columns) {
        return;
    }
    let source = origin.starts.y + row + column * params.x_column_stride;
    let destination = origin.starts.x + row * params.out_row_stride + column;
    if SIDE == 4u {
        store_vectors(destination, params.out_row_stride, transposed(load_vectors(source, params.x_column_stride)));
        return;
    }
    // A word of the result holds an element of an even column, and one of the odd column after it.
    let even = load_vectors(source, 2u * params.x_column_stride);
    let odd = load_vectors(source + params.x_column_stride, 2u * params.x_column_stride);
    let low = Block(low_halves(even[0], odd[0]), low_halves(even[1], odd[1]), low_halves(even[2], odd[2]), low_halves(even[3], odd[3]));
    let high = Block(high_halves(even[0], odd[0]), high_halves(even[1], odd[1]), high_halves(even[2], odd[2]), high_halves(even[3], odd[3]));
    store_vectors(destination, 2u * params.out_row_stride, transposed(low));
    store_vectors(destination + params.out_row_stride, 2u * params.out_row_stride, transposed(high));
}

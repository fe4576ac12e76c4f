// The tile of a product for a GPU's matrix units. It defines the items that `blocks.wgsl` lists.
//
// Each subgroup keeps DOWN x ACROSS cooperative matrices of F32 sums. The operands are staged in workgroup memory a slab
// at a time, in the order in which they were loaded, since a matrix can be read from either order. The next slab is
// prefetched while the current one is multiplied. A matrix's elements cannot be read in place, so the results pass
// through workgroup memory too, a strip of up to 32 columns of one row of matrices at a time.
//
// The prelude gives:
// - GROUP, TILE_ROWS and TILE_COLUMNS; DOWN and ACROSS, which are 2 or 4; DEPTH, the inner positions in a slab; and
//   BUFFERS, the slabs that workgroup memory holds, which is 1 or 2;
// - `Factor`, and the matrices' SIDE and types, `LeftMatrix`, `RightMatrix` and `SumMatrix`;
// - ITEM, the elements in an item of workgroup memory, which is 4 where matrices may be loaded from an array of vec4s
//   and otherwise 1; `FactorItem` and `SumItem`, the items' types; and `put_factors` and `get_sums`, which call the
//   functions below for that kind of item.

const MEMBERS = GROUP;
const SUBGROUPS_ACROSS = TILE_COLUMNS / (ACROSS * SIDE);
// A driver may make subgroups narrower than GROUP allows for. The spare ones then only stage operands.
const SUBGROUPS = TILE_ROWS / (DOWN * SIDE) * SUBGROUPS_ACROSS;

// The blocks of each operand in a slab. A lane stages at most two of each.
const LEFT_BLOCKS = TILE_ROWS * DEPTH / 16u;
const RIGHT_BLOCKS = TILE_COLUMNS * DEPTH / 16u;
// The elements in a row of each operand's part of a slab. The padding spreads a matrix's rows over the memory's banks,
// and keeps them aligned to 16 bytes.
const LEFT_PITCH = select(TILE_ROWS, DEPTH, LEFT_INNER) + 8u;
const RIGHT_PITCH = select(TILE_COLUMNS, DEPTH, RIGHT_INNER) + 8u;
const LEFT_SLAB = select(DEPTH, TILE_ROWS, LEFT_INNER) * LEFT_PITCH;
const SLAB = LEFT_SLAB + select(DEPTH, TILE_COLUMNS, RIGHT_INNER) * RIGHT_PITCH;
const STRIP_MATRICES = min(ACROSS, 32u / SIDE);
const STRIPS = DOWN * ACROSS / STRIP_MATRICES;
const STRIP_PITCH = STRIP_MATRICES * SIDE + 4u;
const STRIP = SIDE * STRIP_PITCH;

var<workgroup> slabs: array<FactorItem, BUFFERS * SLAB / ITEM>;
var<workgroup> strips: array<SumItem, SUBGROUPS * STRIP / ITEM>;

fn put_factor_vec4(at: u32, factors: vec4<Factor>) {
    slabs[at / 4u] = factors;
}

fn put_each_factor(at: u32, factors: vec4<Factor>) {
    for (var k = 0u; k < 4u; k++) { // @unroll
        slabs[at + k] = factors[k];
    }
}

fn get_sum_vec4(at: u32) -> vec4<f32> {
    return strips[at / 4u];
}

fn get_each_sum(at: u32) -> vec4<f32> {
    return vec4(strips[at], strips[at + 1u], strips[at + 2u], strips[at + 3u]);
}

// Where a line and an inner position lie in an operand's part of a slab.
fn slab_offset(corner: vec2<u32>, pitch: u32, along_inner: bool) -> u32 {
    return select(corner.y * pitch + corner.x, corner.x * pitch + corner.y, along_inner);
}

// The blocks that a lane stages.
struct Staged {
    left: array<Vectors, 2>,
    right: array<Vectors, 2>,
}

// Whether a lane has a block in this turn, of an operand that has `blocks`.
fn has_block(lane: u32, turn: u32, blocks: u32) -> bool {
    return ((turn + 1u) * GROUP <= blocks) | ((turn == 0u) & (lane < blocks));
}

// A lane's second block has the lines of its first, and lies half a slab further along the inner axis.
fn own_corner(lane: u32, turn: u32, lines: u32, along_inner: bool) -> vec2<u32> {
    let depth = min(DEPTH, 16u * GROUP / lines);
    return staged_corner(lane, lines, depth, along_inner) + vec2(0u, turn * depth);
}

fn prefetch(origin: TileOrigin, lane: u32, start: u32) -> Staged {
    var staged = Staged();
    for (var turn = 0u; turn < 2u; turn++) { // @unroll
        if has_block(lane, turn, LEFT_BLOCKS) {
            let corner = own_corner(lane, turn, TILE_ROWS, LEFT_INNER);
            staged.left[turn] = left_vectors(origin, corner.x, start + corner.y);
        }
        if has_block(lane, turn, RIGHT_BLOCKS) {
            let corner = own_corner(lane, turn, TILE_COLUMNS, RIGHT_INNER);
            staged.right[turn] = right_vectors(origin, corner.x, start + corner.y);
        }
    }
    return staged;
}

fn stage_vectors(at: u32, pitch: u32, vectors: Vectors) {
    for (var k = 0u; k < 4u; k++) { // @unroll
        put_factors(at + k * pitch, vectors[k]);
    }
}

fn stage(slab: u32, lane: u32, staged: Staged) {
    for (var turn = 0u; turn < 2u; turn++) { // @unroll
        if has_block(lane, turn, LEFT_BLOCKS) {
            let corner = own_corner(lane, turn, TILE_ROWS, LEFT_INNER);
            stage_vectors(slab + slab_offset(corner, LEFT_PITCH, LEFT_INNER), LEFT_PITCH, staged.left[turn]);
        }
        if has_block(lane, turn, RIGHT_BLOCKS) {
            let corner = own_corner(lane, turn, TILE_COLUMNS, RIGHT_INNER);
            stage_vectors(slab + LEFT_SLAB + slab_offset(corner, RIGHT_PITCH, RIGHT_INNER), RIGHT_PITCH, staged.right[turn]);
        }
    }
}

fn left_matrix(slab: u32, row: u32, inner: u32) -> LeftMatrix {
    let at = (slab + slab_offset(vec2(row, inner), LEFT_PITCH, LEFT_INNER)) / ITEM;
    if LEFT_INNER {
        return coopLoadT<LeftMatrix>(&slabs[at], LEFT_PITCH / ITEM);
    }
    return coopLoad<LeftMatrix>(&slabs[at], LEFT_PITCH / ITEM);
}

fn right_matrix(slab: u32, column: u32, inner: u32) -> RightMatrix {
    let at = (slab + LEFT_SLAB + slab_offset(vec2(column, inner), RIGHT_PITCH, RIGHT_INNER)) / ITEM;
    if RIGHT_INNER {
        return coopLoad<RightMatrix>(&slabs[at], RIGHT_PITCH / ITEM);
    }
    return coopLoadT<RightMatrix>(&slabs[at], RIGHT_PITCH / ITEM);
}

// Indexed only by constants, so that every driver keeps it in registers.
alias Sums = array<SumMatrix, DOWN * ACROSS>;

// Adds the terms of SIDE inner positions, and reads each matrix once.
fn add_step(sums: ptr<function, Sums>, slab: u32, corner: vec2<u32>, inner: u32) {
    var right: array<RightMatrix, ACROSS>;
    for (var across = 0u; across < ACROSS; across++) { // @unroll
        right[across] = right_matrix(slab, corner.y + across * SIDE, inner);
    }
    for (var down = 0u; down < DOWN; down++) { // @unroll
        let left = left_matrix(slab, corner.x + down * SIDE, inner);
        for (var across = 0u; across < ACROSS; across++) { // @unroll
            (*sums)[down * ACROSS + across] = coopMultiplyAdd(left, right[across], (*sums)[down * ACROSS + across]);
        }
    }
}

// Stores the matrices of one strip from `start` on.
fn store_strip(sums: ptr<function, Sums>, strip: u32, start: u32) {
    for (var down = 0u; down < DOWN; down++) { // @unroll
        for (var across = 0u; across < ACROSS; across++) { // @unroll
            if (down * ACROSS + across) / STRIP_MATRICES == strip {
                let at = (start + across % STRIP_MATRICES * SIDE) / ITEM;
                coopStoreT((*sums)[down * ACROSS + across], &strips[at], STRIP_PITCH / ITEM);
            }
        }
    }
}

// The first row and column of a subgroup's results.
fn subgroup_corner(subgroup: u32) -> vec2<u32> {
    return vec2(subgroup / SUBGROUPS_ACROSS * DOWN, subgroup % SUBGROUPS_ACROSS * ACROSS) * SIDE;
}

fn multiply_tile(group: Workgroup, origin: TileOrigin, lane: u32, first: u32, end: u32) {
    let subgroup = lane / group.width;
    let corner = subgroup_corner(subgroup);
    var sums: Sums;
    var staged = prefetch(origin, lane, first);
    var slab = 0u;
    for (var start = first; start < end; start += DEPTH) {
        stage(slab, lane, staged);
        workgroupBarrier();
        staged = prefetch(origin, lane, start + DEPTH);
        if subgroup < SUBGROUPS {
            for (var inner = 0u; inner < DEPTH; inner += SIDE) {
                add_step(&sums, slab, corner, inner);
            }
        }
        if BUFFERS == 1u {
            workgroupBarrier();
        } else {
            slab = SLAB - slab;
        }
    }
    for (var strip = 0u; strip < STRIPS; strip++) {
        if subgroup < SUBGROUPS {
            store_strip(&sums, strip, subgroup * STRIP);
        }
        workgroupBarrier();
        emit_strips(origin, lane, strip);
        workgroupBarrier();
    }
}

// Emits the strip that each subgroup has stored. Neighbouring lanes take neighbouring blocks of a row.
fn emit_strips(origin: TileOrigin, lane: u32, strip: u32) {
    const BLOCKS_DOWN = SIDE / 4u;
    const BLOCKS_ACROSS = STRIP_MATRICES * SIDE / 4u;
    let strip_corner = vec2(strip * STRIP_MATRICES / ACROSS, strip * STRIP_MATRICES % ACROSS) * SIDE;
    for (var block = lane; block < SUBGROUPS * BLOCKS_DOWN * BLOCKS_ACROSS; block += GROUP) {
        let subgroup = block / (BLOCKS_DOWN * BLOCKS_ACROSS);
        let corner = 4u * vec2(block / BLOCKS_ACROSS % BLOCKS_DOWN, block % BLOCKS_ACROSS);
        let at = subgroup * STRIP + corner.x * STRIP_PITCH + corner.y;
        let sums = Block(get_sums(at), get_sums(at + STRIP_PITCH), get_sums(at + 2u * STRIP_PITCH), get_sums(at + 3u * STRIP_PITCH));
        emit_block(origin, subgroup_corner(subgroup) + strip_corner + corner, sums);
    }
}

fn loaded_row(lane: u32) -> u32 {
    return own_corner(lane, 0u, TILE_ROWS, LEFT_INNER).x;
}

// The plain tile. A workgroup of SIDE x SIDE invocations computes TILE x TILE results, one block in each
// invocation's registers, from slabs of DEPTH inner positions staged in workgroup memory as they were loaded.
//
// It defines what `blocks.wgsl` lists. The prelude gives SIDE.

const GROUP = SIDE * SIDE;
const MEMBERS = GROUP;
const TILE = SIDE * 4u;
const OWN_BLOCKS = 1u;
const DEPTH = 16u;
// One spare vector a row keeps the staging stores on different memory banks.
const SLAB_ROW = SIDE + 1u;

// Vector `j` of the block for lines `4 * b..` and inner positions `4 * q..` is at `(4 * q + j) * SLAB_ROW + b`.
var<workgroup> left_slab: array<vec4<T>, DEPTH * SLAB_ROW>;
var<workgroup> right_slab: array<vec4<T>, DEPTH * SLAB_ROW>;

struct SlabVector {
    line: u32,
    inner: u32,
    at: u32,
}

// The `index`-th vector of a slab, in an order that makes neighbouring invocations read neighbouring memory.
fn slab_vector(index: u32, along_inner: bool) -> SlabVector {
    if along_inner {
        let line = index / 4u;
        let inner = index % 4u * 4u;
        return SlabVector(line, inner, (inner + line % 4u) * SLAB_ROW + line / 4u);
    }
    let inner = index / SIDE;
    return SlabVector(index % SIDE * 4u, inner, inner * SLAB_ROW + index % SIDE);
}

// The blocks that this invocation multiplies at four inner positions, as they were staged.
fn staged_left(local: u32, inner: u32) -> Block {
    let l = inner * SLAB_ROW + local / SIDE;
    return Block(left_slab[l], left_slab[l + SLAB_ROW], left_slab[l + 2u * SLAB_ROW], left_slab[l + 3u * SLAB_ROW]);
}

fn staged_right(local: u32, inner: u32) -> Block {
    let r = inner * SLAB_ROW + local % SIDE;
    return Block(right_slab[r], right_slab[r + SLAB_ROW], right_slab[r + 2u * SLAB_ROW], right_slab[r + 3u * SLAB_ROW]);
}

// This invocation's block of the staged slabs' product, as four rows.
fn slab_product(local: u32, left_inner: bool, right_inner: bool) -> Block {
    var sum = Block();
    for (var inner = 0u; inner < DEPTH; inner += 4u) {
        var left = staged_left(local, inner);
        var right = staged_right(local, inner);
        if !left_inner {
            left = turned(left);
        }
        if right_inner {
            right = turned(right);
        }
        sum = plus_block_product(sum, left, right);
    }
    return sum;
}

// The block at rows `local / SIDE * 4..` and columns `local % SIDE * 4..` of the tile, over `first..end` of the
// inner axis. `first` is a multiple of DEPTH, and so is `end` unless the operands end there.
fn tile_product(job: Job, local: u32, first: u32, end: u32) -> Block {
    var sum = Block();
    for (var start = first; start < end; start += DEPTH) {
        for (var pass_start = 0u; pass_start < DEPTH * SIDE; pass_start += GROUP) {
            let left = slab_vector(pass_start + local, LEFT_INNER);
            left_slab[left.at] = left_four(job, left.line, start + left.inner);
            let right = slab_vector(pass_start + local, RIGHT_INNER);
            right_slab[right.at] = right_four(job, right.line, start + right.inner);
        }
        workgroupBarrier();
        // Summing each slab apart makes the serial sum DEPTH times shorter, and so more accurate.
        sum = block_sum(sum, slab_product(local, LEFT_INNER, RIGHT_INNER));
        workgroupBarrier();
    }
    return sum;
}

fn tile_blocks(job: Job, seat: u32, first: u32, end: u32) -> Blocks {
    return Blocks(tile_product(job, seat, first, end));
}

fn block_corner(seat: u32, block: u32) -> vec2<u32> {
    return 4u * vec2(seat / SIDE, seat % SIDE);
}

fn loaded_column(seat: u32) -> u32 {
    return seat % SIDE * 4u;
}

// The plain tile of a product, which every adapter can run. It defines the items that `blocks.wgsl` lists.
//
// A workgroup of SIDE x SIDE invocations computes a square tile, with one 4 x 4 block in each invocation's
// registers. The operands are staged in workgroup memory a slab at a time, where a slab is DEPTH inner positions of the
// tile's lines. Vectors are staged as they were loaded, and transposed afterwards if need be.
//
// The prelude gives SIDE.

const GROUP = SIDE * SIDE;
const MEMBERS = GROUP;
const DEPTH = 16u;
// One vector of padding in each row avoids bank conflicts in the staging stores.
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
fn slab_product(local: u32) -> Block {
    var sum = Block();
    for (var inner = 0u; inner < DEPTH; inner += 4u) {
        let left = transposed_if(!LEFT_INNER, staged_left(local, inner));
        sum = plus_block_product(sum, left, transposed_if(RIGHT_INNER, staged_right(local, inner)));
    }
    return sum;
}

// `first` is a multiple of DEPTH, and so is `end` unless the operands end there.
fn multiply_tile(group: Workgroup, origin: TileOrigin, local: u32, first: u32, end: u32) {
    var sum = Block();
    for (var start = first; start < end; start += DEPTH) {
        for (var pass_start = 0u; pass_start < DEPTH * SIDE; pass_start += GROUP) {
            let left = slab_vector(pass_start + local, LEFT_INNER);
            left_slab[left.at] = left_vec4(origin, left.line, start + left.inner);
            let right = slab_vector(pass_start + local, RIGHT_INNER);
            right_slab[right.at] = right_vec4(origin, right.line, start + right.inner);
        }
        workgroupBarrier();
        // Each slab is summed separately, which makes the serial sum DEPTH times shorter, and so more accurate.
        sum = block_sum(sum, slab_product(local));
        workgroupBarrier();
    }
    emit_block(origin, 4u * vec2(local / SIDE, local % SIDE), sum);
}

fn loaded_row(lane: u32) -> u32 {
    return lane % SIDE * 4u;
}

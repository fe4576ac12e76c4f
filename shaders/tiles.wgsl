// The core of every tiled product. A workgroup of SIDE x SIDE invocations computes a tile of TILE x TILE results,
// a 4 x 4 block in each invocation's registers, from slabs of DEPTH inner positions staged in workgroup memory.
//
// Both operands are seen as lines along the inner axis: the rows of the left one, and the columns of the right.
// A slab is staged as vectors that run the way the operand lies in memory, along the inner axis (LEFT_INNER,
// RIGHT_INNER) or across lines, and blocks are turned in registers. So a transposed operand is read in place.
//
// The shader gives `Job`, and `left_four(job, line, inner)` and `right_four`, which load one such vector,
// with zeros outside the operand. `line` counts from the tile's first. The prelude gives SIDE, T and the two flags.

const GROUP = SIDE * SIDE;
const TILE = SIDE * 4u;
const DEPTH = 16u;
// One spare vector a row keeps the staging stores on different memory banks.
const SLAB_ROW = SIDE + 1u;

alias Block = array<vec4<T>, 4>;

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

fn turned(b: Block) -> Block {
    return Block(
        vec4(b[0].x, b[1].x, b[2].x, b[3].x),
        vec4(b[0].y, b[1].y, b[2].y, b[3].y),
        vec4(b[0].z, b[1].z, b[2].z, b[3].z),
        vec4(b[0].w, b[1].w, b[2].w, b[3].w),
    );
}

fn block_sum(a: Block, b: Block) -> Block {
    return Block(a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]);
}

fn row_product(sum: vec4<T>, row: vec4<T>, right: Block) -> vec4<T> {
    return sum + row.x * right[0] + row.y * right[1] + row.z * right[2] + row.w * right[3];
}

// This invocation's block of the staged slabs' product, as four rows.
fn slab_product(local: u32, left_inner: bool, right_inner: bool) -> Block {
    var sum = Block();
    for (var inner = 0u; inner < DEPTH; inner += 4u) {
        let l = inner * SLAB_ROW + local / SIDE;
        let r = inner * SLAB_ROW + local % SIDE;
        var left = Block(left_slab[l], left_slab[l + SLAB_ROW], left_slab[l + 2u * SLAB_ROW], left_slab[l + 3u * SLAB_ROW]);
        var right = Block(right_slab[r], right_slab[r + SLAB_ROW], right_slab[r + 2u * SLAB_ROW], right_slab[r + 3u * SLAB_ROW]);
        if !left_inner {
            left = turned(left);
        }
        if right_inner {
            right = turned(right);
        }
        sum = Block(
            row_product(sum[0], left[0], right),
            row_product(sum[1], left[1], right),
            row_product(sum[2], left[2], right),
            row_product(sum[3], left[3], right),
        );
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

// An operand's lines, for `load4_*`.
struct Lines {
    count: u32,
    len: u32,
    line_step: u32,
    inner_step: u32,
}

struct Four {
    at: u32,
    step: u32,
    count: u32,
}

// Where the slab vector at a line and an inner position lies, and how much of it is inside the operand.
fn four_at(lines: Lines, start: u32, line: u32, inner: u32, along_inner: bool) -> Four {
    let at = start + line * lines.line_step + inner * lines.inner_step;
    if along_inner {
        return Four(at, lines.inner_step, select(0u, remaining(lines.len, inner), line < lines.count));
    }
    return Four(at, lines.line_step, select(0u, remaining(lines.count, line), inner < lines.len));
}

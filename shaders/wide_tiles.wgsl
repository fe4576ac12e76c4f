// A tile for large products. It defines the items that `blocks.wgsl` lists.
//
// A workgroup has SIDE x SIDE invocations with 8 x 8 results each, which halves the reads of workgroup memory for each
// multiply-add, compared with `tiles.wgsl`. An invocation's four blocks lie half a tile apart, so that neighbouring
// invocations read adjacent vectors. Each invocation stages at most one block of a slab, and prefetches its block of
// the next slab while the current one is multiplied.
//
// The prelude gives SIDE, which is 8 or 16.

const GROUP = SIDE * SIDE;
const MEMBERS = GROUP;
const TILE = SIDE * 8u;
const OWN_BLOCKS = 4u;
const DEPTH = 8u;
// The number of vec4s across one operand's slab, and the number of blocks in that slab.
const QUADS = TILE / 4u;
const SLAB_BLOCKS = QUADS * DEPTH / 4u;
// One vector of padding in each row avoids bank conflicts in the staging stores.
const SLAB_ROW = QUADS + 1u;

// A row for each inner position of the left operand, and then of the right one. Vectors run across lines.
var<workgroup> slabs: array<vec4<T>, 2u * DEPTH * SLAB_ROW>;

// The first line and inner position of the block that a lane stages. Neighbouring lanes read neighbouring memory.
fn staged_corner(lane: u32) -> vec2<u32> {
    let index = lane % SLAB_BLOCKS;
    let along_inner = select(RIGHT_INNER, LEFT_INNER, lane < SLAB_BLOCKS);
    return 4u * select(vec2(index % QUADS, index / QUADS), vec2(index / 2u, index % 2u), along_inner);
}

fn staged_block(origin: TileOrigin, lane: u32, start: u32) -> Block {
    let corner = staged_corner(lane);
    var block = Block();
    if lane < SLAB_BLOCKS {
        block = transposed(left_block(origin, corner.x, start + corner.y));
    } else if lane < 2u * SLAB_BLOCKS {
        block = right_block(origin, corner.x, start + corner.y);
    }
    return block;
}

fn plus_outer_product(sum: Block, left: vec4<T>, right: vec4<T>) -> Block {
    return Block(sum[0] + left.x * right, sum[1] + left.y * right, sum[2] + left.z * right, sum[3] + left.w * right);
}

fn tile_blocks(origin: TileOrigin, lane: u32, first: u32, end: u32) -> Blocks {
    let corner = staged_corner(lane);
    let at = (lane / SLAB_BLOCKS * DEPTH + corner.y) * SLAB_ROW + corner.x / 4u;
    var staged = staged_block(origin, lane, first);
    var totals = Blocks();
    for (var run = first; run < end; run += RUN) {
        var sums = Blocks();
        for (var start = run; start < min(run + RUN, end); start += DEPTH) {
            if lane < 2u * SLAB_BLOCKS {
                slabs[at] = staged[0];
                slabs[at + SLAB_ROW] = staged[1];
                slabs[at + 2u * SLAB_ROW] = staged[2];
                slabs[at + 3u * SLAB_ROW] = staged[3];
            }
            workgroupBarrier();
            staged = staged_block(origin, lane, start + DEPTH);
            for (var inner = 0u; inner < DEPTH; inner++) {
                let l = inner * SLAB_ROW + lane / SIDE;
                let r = (DEPTH + inner) * SLAB_ROW + lane % SIDE;
                let upper = slabs[l];
                let lower = slabs[l + SIDE];
                let near = slabs[r];
                let far = slabs[r + SIDE];
                sums[0] = plus_outer_product(sums[0], upper, near);
                sums[1] = plus_outer_product(sums[1], upper, far);
                sums[2] = plus_outer_product(sums[2], lower, near);
                sums[3] = plus_outer_product(sums[3], lower, far);
            }
            workgroupBarrier();
        }
        totals = blocks_sum(totals, sums);
    }
    return totals;
}

fn block_corner(lane: u32, block: u32) -> vec2<u32> {
    return 4u * vec2(lane / SIDE + block / 2u * SIDE, lane % SIDE + block % 2u * SIDE);
}

fn loaded_column(lane: u32) -> u32 {
    return staged_corner(lane).x;
}

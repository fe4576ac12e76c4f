// A tile for large products: SIDE x SIDE invocations with 8 x 8 results each, which halves the reads of workgroup
// memory for each multiply-add. An invocation's four blocks lie half a tile apart, so neighbours read adjacent vectors.
//
// Each invocation stages at most one block of a slab, and loads the next one while this slab is multiplied.
// It defines what `blocks.wgsl` lists. The prelude gives SIDE, which is 8 or 16.

const GROUP = SIDE * SIDE;
const MEMBERS = GROUP;
const TILE = SIDE * 8u;
const OWN_BLOCKS = 4u;
const DEPTH = 8u;
// Vectors across a slab, and blocks in one.
const QUADS = TILE / 4u;
const SLAB_BLOCKS = QUADS * DEPTH / 4u;
// One spare vector a row keeps the staging stores on different memory banks.
const SLAB_ROW = QUADS + 1u;

// A row for each inner position of the left operand, and then of the right one. Vectors run across lines.
var<workgroup> slabs: array<vec4<T>, 2u * DEPTH * SLAB_ROW>;

// The first line and inner position of the block that a member stages. Neighbours read neighbouring memory.
fn staged_corner(seat: u32) -> vec2<u32> {
    let index = seat % SLAB_BLOCKS;
    let along_inner = select(RIGHT_INNER, LEFT_INNER, seat < SLAB_BLOCKS);
    return 4u * select(vec2(index % QUADS, index / QUADS), vec2(index / 2u, index % 2u), along_inner);
}

fn staged_block(job: Job, seat: u32, start: u32) -> Block {
    let corner = staged_corner(seat);
    var block = Block();
    if seat < SLAB_BLOCKS {
        block = turned(left_block(job, corner.x, start + corner.y));
    } else if seat < 2u * SLAB_BLOCKS {
        block = right_block(job, corner.x, start + corner.y);
    }
    return block;
}

fn plus_outer_product(sum: Block, left: vec4<T>, right: vec4<T>) -> Block {
    return Block(sum[0] + left.x * right, sum[1] + left.y * right, sum[2] + left.z * right, sum[3] + left.w * right);
}

fn tile_blocks(job: Job, seat: u32, first: u32, end: u32) -> Blocks {
    let corner = staged_corner(seat);
    let at = (seat / SLAB_BLOCKS * DEPTH + corner.y) * SLAB_ROW + corner.x / 4u;
    var staged = staged_block(job, seat, first);
    var totals = Blocks();
    for (var run = first; run < end; run += RUN) {
        var sums = Blocks();
        for (var start = run; start < min(run + RUN, end); start += DEPTH) {
            if seat < 2u * SLAB_BLOCKS {
                slabs[at] = staged[0];
                slabs[at + SLAB_ROW] = staged[1];
                slabs[at + 2u * SLAB_ROW] = staged[2];
                slabs[at + 3u * SLAB_ROW] = staged[3];
            }
            workgroupBarrier();
            staged = staged_block(job, seat, start + DEPTH);
            for (var inner = 0u; inner < DEPTH; inner++) {
                let l = inner * SLAB_ROW + seat / SIDE;
                let r = (DEPTH + inner) * SLAB_ROW + seat % SIDE;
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

fn block_corner(seat: u32, block: u32) -> vec2<u32> {
    return 4u * vec2(seat / SIDE + block / 2u * SIDE, seat % SIDE + block % 2u * SIDE);
}

fn loaded_column(seat: u32) -> u32 {
    return staged_corner(seat).x;
}

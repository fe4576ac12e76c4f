// The tile of a product for a GPU's ordinary arithmetic units. It defines the items that `blocks.wgsl` lists.
//
// Each invocation keeps DOWN x ACROSS blocks of results in registers, as one running sum each. With two blocks it
// reads a quarter less workgroup memory for each multiply-add than in `tiles.wgsl`. It also stages at most one block of each
// slab, and prefetches its block of the next slab while the current one is multiplied.
//
// A small tile has too few blocks for a whole workgroup, so SLICES sets of lanes each take a part of every slab, and
// add up their results at the end.
//
// The prelude gives GROUP; TILE_ROWS and TILE_COLUMNS, which are multiples of 32; DOWN and ACROSS, which are 1 or 2;
// DEPTH, the inner positions in a slab; and BUFFERS, the slabs that workgroup memory holds, which is 1 or 2.

const LANES_DOWN = TILE_ROWS / 4u / DOWN;
const LANES_ACROSS = TILE_COLUMNS / 4u / ACROSS;
const SLICE_LANES = LANES_DOWN * LANES_ACROSS;
const SLICES = GROUP / SLICE_LANES;
const MEMBERS = GROUP;

// The blocks that make up one slab: first the left operand's, and then the right one's.
const LEFT_BLOCKS = TILE_ROWS * DEPTH / 16u;
const SLAB_BLOCKS = LEFT_BLOCKS + TILE_COLUMNS * DEPTH / 16u;
const SLAB_ROW = (TILE_ROWS + TILE_COLUMNS) / 4u;
const SLAB = DEPTH * SLAB_ROW;

// A slab has a row for each inner position, with the left operand's lines and then the right one's.
var<workgroup> slabs: array<vec4<T>, BUFFERS * SLAB>;

// Where the vector of four lines lies in its row of a slab. Neighbouring lanes that load along the inner axis store to
// different rows, so the xor spreads them over the memory's banks. Padding would do so too, but then the deepest tile
// would not fit in 16 KiB.
fn swizzled(vector: u32, inner: u32, along_inner: bool) -> u32 {
    return select(vector, vector ^ (inner / 4u * max(32u / DEPTH, 1u) % 8u), along_inner);
}

fn own_corner(lane: u32) -> vec2<u32> {
    if lane < LEFT_BLOCKS {
        return staged_corner(lane, TILE_ROWS, DEPTH, LEFT_INNER);
    }
    return staged_corner(lane - LEFT_BLOCKS, TILE_COLUMNS, DEPTH, RIGHT_INNER);
}

// The block stays as it was loaded, because an instruction that transposed it would have to wait for the loads.
fn prefetch(origin: TileOrigin, lane: u32, corner: vec2<u32>, start: u32) -> Vectors {
    var vectors = Vectors();
    if lane < LEFT_BLOCKS {
        vectors = left_vectors(origin, corner.x, start + corner.y);
    } else if lane < SLAB_BLOCKS {
        vectors = right_vectors(origin, corner.x, start + corner.y);
    }
    return vectors;
}

fn stage_block(start: u32, corner: vec2<u32>, vectors: Vectors, along_inner: bool) {
    let at = start + corner.y * SLAB_ROW + swizzled(corner.x / 4u, corner.y, along_inner);
    let block = transposed_if(along_inner, widened_block(vectors));
    for (var k = 0u; k < 4u; k++) { // @unroll
        slabs[at + k * SLAB_ROW] = block[k];
    }
}

fn plus_outer_product(sum: Block, left: vec4<T>, right: vec4<T>) -> Block {
    return Block(sum[0] + left.x * right, sum[1] + left.y * right, sum[2] + left.z * right, sum[3] + left.w * right);
}

// Indexed only by constants, so that every driver keeps it in registers.
alias Sums = array<Block, DOWN * ACROSS>;

// Adds the terms of one inner position. An invocation's blocks lie half a tile apart, so that neighbouring lanes read
// adjacent vectors.
fn add_position(sums: ptr<function, Sums>, left_at: u32, right_at: u32) {
    var right: array<vec4<T>, ACROSS>;
    for (var across = 0u; across < ACROSS; across++) { // @unroll
        right[across] = slabs[right_at + across * LANES_ACROSS];
    }
    for (var down = 0u; down < DOWN; down++) { // @unroll
        let left = slabs[left_at + down * LANES_DOWN];
        for (var across = 0u; across < ACROSS; across++) { // @unroll
            (*sums)[down * ACROSS + across] = plus_outer_product((*sums)[down * ACROSS + across], left, right[across]);
        }
    }
}

// The block at an index that is not a constant.
fn block_at(sums: ptr<function, Sums>, own: u32) -> Block {
    var block = Block();
    for (var down = 0u; down < DOWN; down++) { // @unroll
        for (var across = 0u; across < ACROSS; across++) { // @unroll
            if own == down * ACROSS + across {
                block = (*sums)[down * ACROSS + across];
            }
        }
    }
    return block;
}

fn multiply_tile(group: Workgroup, origin: TileOrigin, lane: u32, first: u32, end: u32) {
    let slice = lane / SLICE_LANES % SLICES;
    // Lanes pair up both down and across, so that every two of them read the same vector of each operand. NVIDIA's
    // workgroup memory serves such reads at twice the rate.
    let down = lane % 2u + lane % SLICE_LANES / (2u * LANES_ACROSS) * 2u;
    let across = lane / 2u % LANES_ACROSS;
    let corner = own_corner(lane);
    var sums = Sums();
    var staged = prefetch(origin, lane, corner, first);
    var slab = 0u;
    for (var start = first; start < end; start += DEPTH) {
        if lane < LEFT_BLOCKS {
            stage_block(slab, corner, staged, LEFT_INNER);
        } else if lane < SLAB_BLOCKS {
            stage_block(slab + TILE_ROWS / 4u, corner, staged, RIGHT_INNER);
        }
        workgroupBarrier();
        staged = prefetch(origin, lane, corner, start + DEPTH);
        for (var step = 0u; step < DEPTH / SLICES; step += 4u) {
            let inner = slice * (DEPTH / SLICES) + step;
            let left = slab + inner * SLAB_ROW + swizzled(down, inner, LEFT_INNER);
            let right = slab + inner * SLAB_ROW + TILE_ROWS / 4u + swizzled(across, inner, RIGHT_INNER);
            for (var k = 0u; k < 4u; k++) { // @unroll
                add_position(&sums, left + k * SLAB_ROW, right + k * SLAB_ROW);
            }
        }
        if BUFFERS == 1u {
            workgroupBarrier();
        } else {
            slab = SLAB - slab;
        }
    }
    // This loop is not unrolled, since each turn holds 16 copies of the activation.
    for (var own = 0u; own < DOWN * ACROSS; own++) {
        let block = sum_of_slices(block_at(&sums, own), lane);
        if slice == 0u {
            emit_block(origin, 4u * vec2(down + own / ACROSS * LANES_DOWN, across + own % ACROSS * LANES_ACROSS), block);
        }
    }
}

// In the first slice, the sum of the blocks that the slices hold for the same results.
fn sum_of_slices(block: Block, lane: u32) -> Block {
    if SLICES == 1u {
        return block;
    }
    const OTHERS = GROUP - SLICE_LANES;
    workgroupBarrier();
    if lane >= SLICE_LANES {
        for (var k = 0u; k < 4u; k++) { // @unroll
            slabs[lane - SLICE_LANES + k * OTHERS] = block[k];
        }
    }
    workgroupBarrier();
    var sum = block;
    if lane < SLICE_LANES {
        for (var at = lane; at < OTHERS; at += SLICE_LANES) {
            sum = block_sum(sum, Block(slabs[at], slabs[at + OTHERS], slabs[at + 2u * OTHERS], slabs[at + 3u * OTHERS]));
        }
    }
    return sum;
}

fn loaded_row(lane: u32) -> u32 {
    return own_corner(lane).x;
}

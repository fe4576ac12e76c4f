// A tile of a product that needs no workgroup memory and no barrier. It defines the items that `blocks.wgsl` lists.
//
// MEMBERS adjacent lanes share a tile. For every four inner positions, each lane loads one block of each operand, and
// reads the other lanes' left blocks by subgroup shuffles. A workgroup holds many such tiles, which may belong to
// different matrices, so small and skinny products waste little on padding.
//
// The prelude gives TILE_ROWS, which is 4, or 16 or 32 if no subgroup is narrower than a quarter of that.

const GROUP = 64u;
const MEMBERS = TILE_ROWS / 4u;
const OWN_BLOCKS = MEMBERS;

// This replaces the function of `blocks.wgsl`, since a workgroup here has many tiles.
fn tile_index(group: Workgroup, local: u32) -> u32 {
    return (params.first_group + group.id.x) * (GROUP / MEMBERS) + local / MEMBERS;
}

// The block of lane `lane ^ mask`. Without subgroups a tile has one lane; `subgroups.wgsl` has the real shuffle.
fn shuffled_block(block: Block, mask: u32) -> Block {
    return block;
}

fn plus_step(before: Blocks, left: Block, right: Block) -> Blocks {
    var sums = before;
    sums[0] = plus_block_product(sums[0], left, right);
    if MEMBERS >= 4u {
        sums[1u % MEMBERS] = plus_block_product(sums[1u % MEMBERS], shuffled_block(left, 1u), right);
        sums[2u % MEMBERS] = plus_block_product(sums[2u % MEMBERS], shuffled_block(left, 2u), right);
        sums[3u % MEMBERS] = plus_block_product(sums[3u % MEMBERS], shuffled_block(left, 3u), right);
    }
    if MEMBERS == 8u {
        sums[4u % MEMBERS] = plus_block_product(sums[4u % MEMBERS], shuffled_block(left, 4u), right);
        sums[5u % MEMBERS] = plus_block_product(sums[5u % MEMBERS], shuffled_block(left, 5u), right);
        sums[6u % MEMBERS] = plus_block_product(sums[6u % MEMBERS], shuffled_block(left, 6u), right);
        sums[7u % MEMBERS] = plus_block_product(sums[7u % MEMBERS], shuffled_block(left, 7u), right);
    }
    return sums;
}

// A shorter last split goes on over zeros, because a subgroup may hold tiles of two splits and must not diverge.
fn multiply_tile(group: Workgroup, origin: TileOrigin, lane: u32, first: u32, end: u32) {
    var sums = Blocks();
    for (var inner = 0u; inner < params.split_len; inner += 4u) {
        sums = plus_step(sums, left_block(origin, 4u * lane, first + inner), right_block(origin, 4u * lane, first + inner));
    }
    let blocks = sums;
    for (var own = 0u; own < OWN_BLOCKS; own++) {
        emit_block(origin, 4u * vec2(lane ^ own, lane), blocks[own]);
    }
}

fn loaded_row(lane: u32) -> u32 {
    return 4u * lane;
}

// A tile of a product that needs no workgroup memory and no barrier. It defines the items that `blocks.wgsl` lists.
//
// MEMBERS adjacent lanes share a tile. For every four inner positions, each lane loads one block of each operand, and
// reads the other lanes' left blocks by subgroup shuffles. A workgroup holds many such tiles, which may belong to
// different matrices, so small and skinny products waste little on padding.
//
// The prelude gives MEMBERS, which is 1, or 4 or 8 if no subgroup is narrower than that.

const GROUP = 64u;

// This replaces the function of `blocks.wgsl`, since a workgroup here has many tiles.
fn tile_index(group: Workgroup, local: u32) -> u32 {
    return (params.first_group + group.id.x) * (GROUP / MEMBERS) + local / MEMBERS;
}

// The block of lane `lane ^ mask`. Without subgroups a tile has one lane; `subgroups.wgsl` has the real shuffle.
fn shuffled_block(block: Block, mask: u32) -> Block {
    return block;
}

// Indexed only by constants while it is summed, so that every driver keeps it in registers.
alias Blocks = array<Block, MEMBERS>;

fn plus_step(before: Blocks, left: Block, right: Block) -> Blocks {
    var sums = before;
    for (var mask = 0u; mask < MEMBERS; mask++) { // @unroll
        var rows = left;
        if mask > 0u {
            rows = shuffled_block(left, mask);
        }
        sums[mask] = plus_block_product(sums[mask], rows, right);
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
    for (var own = 0u; own < MEMBERS; own++) {
        emit_block(origin, 4u * vec2(lane ^ own, lane), blocks[own]);
    }
}

fn loaded_row(lane: u32) -> u32 {
    return 4u * lane;
}

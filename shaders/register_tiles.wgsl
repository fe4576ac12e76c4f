// A tile that needs no workgroup memory and no barrier. At each step, each of MEMBERS adjacent invocations loads one
// block of either operand, and takes the others' left blocks from their registers, by subgroup shuffles.
//
// A workgroup holds many such tiles, of any matrices, so small and skinny products waste little on padding.
// It defines what `blocks.wgsl` lists. The prelude gives MEMBERS: 1, or 4 or 8 if no subgroup is narrower.

const GROUP = 64u;
const TILE = MEMBERS * 4u;
const OWN_BLOCKS = MEMBERS;

// This replaces the function of `blocks.wgsl`, since a workgroup here has many tiles.
fn tile_index(group: Workgroup, local: u32) -> u32 {
    return (params.first_group + group.id.x) * (GROUP / MEMBERS) + local / MEMBERS;
}

// Without subgroups, an invocation is its tile's only member.
fn neighbours_block(block: Block, mask: u32) -> Block {
    return block;
}

fn plus_step(before: Blocks, left: Block, right: Block) -> Blocks {
    var sums = before;
    sums[0] = plus_block_product(sums[0], left, right);
    if MEMBERS >= 4u {
        sums[1u % MEMBERS] = plus_block_product(sums[1u % MEMBERS], neighbours_block(left, 1u), right);
        sums[2u % MEMBERS] = plus_block_product(sums[2u % MEMBERS], neighbours_block(left, 2u), right);
        sums[3u % MEMBERS] = plus_block_product(sums[3u % MEMBERS], neighbours_block(left, 3u), right);
    }
    if MEMBERS == 8u {
        sums[4u % MEMBERS] = plus_block_product(sums[4u % MEMBERS], neighbours_block(left, 4u), right);
        sums[5u % MEMBERS] = plus_block_product(sums[5u % MEMBERS], neighbours_block(left, 5u), right);
        sums[6u % MEMBERS] = plus_block_product(sums[6u % MEMBERS], neighbours_block(left, 6u), right);
        sums[7u % MEMBERS] = plus_block_product(sums[7u % MEMBERS], neighbours_block(left, 7u), right);
    }
    return sums;
}

// A shorter last part goes on over zeros, since a subgroup may hold tiles of two parts and must not diverge.
fn tile_blocks(job: Job, seat: u32, first: u32, end: u32) -> Blocks {
    var totals = Blocks();
    for (var run = 0u; run < params.part_len; run += RUN) {
        var sums = Blocks();
        for (var inner = run; inner < min(run + RUN, params.part_len); inner += 4u) {
            sums = plus_step(sums, left_block(job, 4u * seat, first + inner), right_block(job, 4u * seat, first + inner));
        }
        totals = blocks_sum(totals, sums);
    }
    return totals;
}

fn block_corner(seat: u32, block: u32) -> vec2<u32> {
    return 4u * vec2(seat ^ block, seat);
}

fn loaded_column(seat: u32) -> u32 {
    return 4u * seat;
}

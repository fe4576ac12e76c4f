// The subgroup forms of items in `common.wgsl`, `teams.wgsl` and `register_tiles.wgsl`. A variant that uses subgroups
// links this file first, so that these replace the items of the same names.
//
// They work with subgroups of any width, and need nothing more from the prelude.

struct Workgroup {
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(subgroup_size) width: u32,
}

struct Invocation {
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
}

// No API says which `local_invocation_index` a lane has, so invocations are numbered by their lanes.
fn local_index(group: Workgroup, invocation: Invocation) -> u32 {
    return invocation.subgroup * group.width + invocation.lane;
}

fn shuffled_block(block: Block, mask: u32) -> Block {
    return Block(
        subgroupShuffleXor(block[0], mask),
        subgroupShuffleXor(block[1], mask),
        subgroupShuffleXor(block[2], mask),
        subgroupShuffleXor(block[3], mask),
    );
}

// Members in one subgroup combine their values by shuffles. Only a team that spans several subgroups goes through
// workgroup memory.
fn team_total(group: Workgroup, me: Member, value: Partial, mode: u32) -> Partial {
    let span = TEAM * SPACING;
    var total = value;
    for (var reach = SPACING; reach < min(span, group.width); reach <<= 1u) {
        total = combine(total, subgroupShuffleXor(total, reach), mode);
    }
    let apart = max(group.width, SPACING);
    if apart < span {
        let first = me.local - me.rank * SPACING;
        team_values[me.local] = total;
        workgroupBarrier();
        total = team_values[first];
        for (var offset = apart; offset < span; offset += apart) {
            total = combine(total, team_values[first + offset], mode);
        }
        workgroupBarrier();
    }
    return total;
}

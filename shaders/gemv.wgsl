// GEMV: a product with few rows, whose cost is that of reading the right operand once.
//
// A team computes ROWS x 4 results, and its members take four inner positions each in turn. If the right operand is
// contiguous along the inner axis, a team's members are adjacent invocations, and otherwise they are INTERLEAVED.
// Either way, neighbouring invocations load neighbouring vectors.
//
// The prelude gives ROWS, which is 1 or 4, and all that `matmul.wgsl` and `teams.wgsl` need.

alias Partial = vec4<T>;

fn combine(a: Partial, b: Partial, mode: u32) -> Partial {
    return a + b;
}

@compute @workgroup_size(GROUP)
fn matmul_gemv(group: Workgroup, invocation: Invocation) {
    let size = vec2(ROWS, 4u);
    let me = member(group.id, local_index(group, invocation), tile_count(size));
    let origin = tile_origin(me.team, size);
    var sums = Block();
    // Every member loops the same number of times, the last time perhaps over zeros, so that a subgroup does not
    // diverge.
    for (var offset = 0u; offset < params.split_len; offset += 4u * TEAM) {
        let inner = origin.split * params.split_len + offset + 4u * me.rank;
        let right = right_block(origin, 0u, inner);
        if ROWS == 1u {
            sums[0] += plus_row_product(vec4<T>(), left_vec4(origin, 0u, inner), right);
        } else {
            sums = block_sum(sums, plus_block_product(Block(), left_block(origin, 0u, inner), right));
        }
    }
    for (var row = 0u; row < ROWS; row++) {
        let total = team_total(group, me, sums[0], 0u);
        if me.is_real & (me.rank == 0u) {
            emit_vec4(origin, origin.row + row, origin.column, total);
        }
        sums = Block(sums[1], sums[2], sums[3], sums[0]);
    }
}

// A product with few rows, whose cost is reading the right operand once. A team takes ROWS rows of four columns,
// and its members take turns along the inner axis, a block at a time.
//
// Where the right operand lies along the inner axis, a team's members are adjacent; otherwise they are INTERLEAVED.
// Either way neighbours load neighbouring vectors. The prelude gives ROWS, which is 1 or 4, and all that `matmul.wgsl` needs.

alias Partial = vec4<T>;

fn combine(a: Partial, b: Partial, how: u32) -> Partial {
    return a + b;
}

@compute @workgroup_size(GROUP)
fn matmul_gemv(group: Workgroup, who: Invocation) {
    let size = vec2(ROWS, 4u);
    let me = member(group.id, local_index(group, who), job_count(size));
    let job = job_at(me.team, size);
    var sums = Block();
    // Every member takes as many steps, the last perhaps over zeros, so that a subgroup does not diverge.
    for (var offset = 0u; offset < params.part_len; offset += 4u * TEAM) {
        let inner = job.part * params.part_len + offset + 4u * me.rank;
        let right = right_block(job, 0u, inner);
        if ROWS == 1u {
            sums[0] += plus_row_product(vec4<T>(), left_four(job, 0u, inner), right);
        } else {
            sums = block_sum(sums, plus_block_product(Block(), left_block(job, 0u, inner), right));
        }
    }
    for (var row = 0u; row < ROWS; row++) {
        let total = team_total(group, me, sums[0], 0u);
        if me.is_real & (me.rank == 0u) {
            emit_four(job, job.row + row, job.column, total);
        }
        sums = Block(sums[1], sums[2], sums[3], sums[0]);
    }
}

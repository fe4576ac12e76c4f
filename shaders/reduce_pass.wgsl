// One pass of a tree reduction. A line is the set of elements behind one result.
//
// A team reduces one chunk of one line: each member folds a few elements, and the team combines the members' values
// pairwise. The next pass reduces the chunks' results, until a line has only one chunk.
//
// `reduce.wgsl` or `arg_reduce.wgsl` defines `Partial`, `fetch`, `combine` and `emit`. The prelude gives the teams'
// constants, and what that file needs.

struct Params {
    first_group: u32,
    lines: u32,
    chunks: u32,
    // Elements in a line, and in a chunk.
    len: u32,
    chunk_len: u32,
    // What `mean` divides by in its last pass.
    divisor: u32,
    // For `reduce_vec4.wgsl`, an input element that changes no result.
    identity: f32,
    // The first walk finds the start of a line, and the second finds a position within a line.
    walks: array<Walk, 2>,
}

@compute @workgroup_size(GROUP)
fn reduce_pass(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let me = member(group, local, params.lines * params.chunks);
    let chunk = me.team / params.lines;
    let line = me.team - chunk * params.lines;
    let line_start = locate(0u, line);
    let first = chunk * params.chunk_len;
    let count = min(params.chunk_len, params.len - first);

    // A member starts from its first element, so min and max need no identity value.
    var mine = Partial();
    if me.rank < count {
        mine = fetch(line_start, first + me.rank);
    }
    for (var k = me.rank + TEAM; k < count; k += TEAM) {
        mine = combine(mine, fetch(line_start, first + k), 0u);
    }
    let total = team_combine(me, count, mine, 0u);
    if me.is_real & (me.rank == 0u) {
        emit(line * params.chunks + chunk, total);
    }
}

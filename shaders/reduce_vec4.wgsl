// The vec4 variant of `reduce_pass.wgsl`, for an input of F32, F16 or BF16 whose lines each have one stride.
//
// A vec4 holds four adjacent elements of one line or, with ACROSS, one element of each of four adjacent lines. `Params`
// then counts vec4s along the lines, or across them. Across lines, a pass stores its results chunk by chunk, so that the
// next pass can read them in the same way.
//
// The prelude gives ACROSS, `Partial` (a vec4 with ACROSS), `fetch_vec4`, `combine` and `emit_vec4`, each of which calls
// the function here for that direction, and what `reduce.wgsl` needs.

// The loads that a member starts before it uses the first.
const IN_FLIGHT = 4u;

fn fetch_across(elements: vec4<f32>) -> vec4<T> {
    return vec4(widen(elements.x), widen(elements.y), widen(elements.z), widen(elements.w));
}

fn fetch_along(elements: vec4<f32>) -> T {
    let wide = fetch_across(elements);
    return fold(fold(wide.x, wide.y), fold(wide.z, wide.w));
}

fn combine_across(a: vec4<T>, b: vec4<T>, mode: u32) -> vec4<T> {
    return vec4(fold(a.x, b.x), fold(a.y, b.y), fold(a.z, b.z), fold(a.w, b.w));
}

fn combine_along(a: T, b: T, mode: u32) -> T {
    return fold(a, b);
}

fn emit_across(line: u32, chunk: u32, totals: vec4<T>) {
    store4_out(4u * (chunk * params.lines + line), vec4(finish(totals.x), finish(totals.y), finish(totals.z), finish(totals.w)));
}

fn emit_along(line: u32, chunk: u32, total: T) {
    emit(line * params.chunks + chunk, total);
}

@compute @workgroup_size(GROUP)
fn reduce_vec4(group: Workgroup, invocation: Invocation) {
    let me = member(group.id, local_index(group, invocation), params.lines * params.chunks);
    let chunk = me.team / params.lines;
    let line = me.team - chunk * params.lines;
    let first = chunk * params.chunk_len;
    let count = min(params.chunk_len, params.len - first);
    let stride = select(4u, params.walks[1].axes[0].strides.x, ACROSS);
    let start = locate(0u, select(line, 4u * line, ACROSS)).x + first * stride;

    var mine = fetch_vec4(vec4(params.identity));
    var k = me.rank;
    for (; k + (IN_FLIGHT - 1u) * TEAM < count; k += IN_FLIGHT * TEAM) {
        let a = load4_x(start + k * stride, 1u, 4u);
        let b = load4_x(start + (k + TEAM) * stride, 1u, 4u);
        let c = load4_x(start + (k + 2u * TEAM) * stride, 1u, 4u);
        let d = load4_x(start + (k + 3u * TEAM) * stride, 1u, 4u);
        mine = combine(mine, combine(combine(fetch_vec4(a), fetch_vec4(b), 0u), combine(fetch_vec4(c), fetch_vec4(d), 0u), 0u), 0u);
    }
    for (; k < count; k += TEAM) {
        mine = combine(mine, fetch_vec4(load4_x(start + k * stride, 1u, 4u)), 0u);
    }
    let total = team_total(group, me, mine, 0u);
    if me.is_real & (me.rank == 0u) {
        emit_vec4(line, chunk, total);
    }
}

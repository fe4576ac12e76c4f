// scatter and scatter_add, with the same result however invocations are scheduled, and with no float atomics.
//
// `scatter_targets` checks the indices, and a stable sort then puts each line's duplicates side by side, in order.
// The last of each run of duplicates writes. To add, it first sums its run: a pass of `scatter_sum` makes each
// entry the sum of itself and up to FAN - 1 duplicates before it, `reach` apart, and `reach` grows by FAN a pass.
// The prelude's `plus` may be another associative op, such as a product. An invocation takes one entry of `[lines, len]`.

struct Params {
    first_group: u32,
    count: u32,
    len: u32,
    // The size of the indexed axis.
    size: u32,
    reach: u32,
    // Along the axis, in the views of the walk.
    steps: vec4<u32>,
    // Over the lines of `indices`, `source`, `x` and `out`.
    walks: array<Walk, 1>,
}

const GROUP = 256u;
const FAN = 32u;

@compute @workgroup_size(GROUP)
fn scatter_targets(@builtin(global_invocation_id) id: vec3<u32>) {
    let at = params.first_group * GROUP + id.x;
    if at < params.count {
        let index = load_indices(locate(0u, at / params.len).x + at % params.len * params.steps.x);
        store_out(at, checked_index(index, params.size));
    }
}

// An entry's own value, or what the pass before made of it.
fn entry_value(starts: vec4<u32>, at: u32) -> T {
    if HAS_SUMS {
        return load_sums(at);
    }
    return load_source(starts.y + load_order(at) * params.steps.y);
}

fn duplicates_sum(starts: vec4<u32>, at: u32) -> T {
    let destination = load_targets(at);
    var sum = entry_value(starts, at);
    let earlier = min(at % params.len / params.reach, FAN - 1u);
    for (var k = 1u; k <= earlier; k++) {
        if load_targets(at - k * params.reach) != destination {
            break;
        }
        sum = plus(sum, entry_value(starts, at - k * params.reach));
    }
    return sum;
}

@compute @workgroup_size(GROUP)
fn scatter_sum(@builtin(global_invocation_id) id: vec3<u32>) {
    let at = params.first_group * GROUP + id.x;
    if at < params.count {
        store_out(at, duplicates_sum(locate(0u, at / params.len), at));
    }
}

// The prelude names one of these `new_value`.
fn replacement(starts: vec4<u32>, at: u32, destination: u32) -> T {
    return entry_value(starts, at);
}

fn accumulation(starts: vec4<u32>, at: u32, destination: u32) -> T {
    return plus(load_x(starts.z + destination * params.steps.z), duplicates_sum(starts, at));
}

@compute @workgroup_size(GROUP)
fn scatter_write(@builtin(global_invocation_id) id: vec3<u32>) {
    let at = params.first_group * GROUP + id.x;
    if at >= params.count {
        return;
    }
    let destination = load_targets(at);
    let next = select(at + 1u, at, (at + 1u) % params.len == 0u);
    if (destination != BAD_INDEX) & ((next == at) | (load_targets(next) != destination)) {
        let starts = locate(0u, at / params.len);
        store_out(starts.w + destination * params.steps.w, new_value(starts, at, destination));
    }
}

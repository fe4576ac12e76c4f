// scatter and scatter_add, with no float atomics, and with a result that does not depend on how invocations are
// scheduled.
//
// The indices are seen as `[lines, len]`, and in every launch an invocation takes one entry.
// 1. `scatter_targets` checks the indices.
// 2. A stable sort puts each line's duplicate indices side by side, in their original order.
// 3. To accumulate, each pass of `scatter_sum` adds to an entry up to FAN - 1 earlier duplicates that are `reach`
//    apart. `reach` is multiplied by FAN from one pass to the next.
// 4. In `scatter_write`, the last entry of each run of duplicates takes the final such sum and stores the result.
//
// The prelude gives T, `plus` (any associative op), `new_value`, the inputs `indices`, `source` and `x`, the sort's
// results `targets` and `order`, the previous pass's `sums` if any, and the output `out`.

struct Params {
    first_group: u32,
    count: u32,
    len: u32,
    // The size of the indexed axis.
    size: u32,
    reach: u32,
    // The stride of the indexed axis in each view of the walk.
    strides: vec4<u32>,
    // The views are the lines of `indices`, `source`, `x` and `out`.
    walks: array<Walk, 1>,
}

const GROUP = 256u;
const FAN = 32u;

@compute @workgroup_size(GROUP)
fn scatter_targets(@builtin(global_invocation_id) id: vec3<u32>) {
    let at = params.first_group * GROUP + id.x;
    if at < params.count {
        let index = load_indices(locate(0u, at / params.len).x + at % params.len * params.strides.x);
        store_out(at, checked_index(index, params.size));
    }
}

// An entry's value from `source`, or its partial sum from the previous pass.
fn entry_value(starts: vec4<u32>, at: u32) -> T {
    if HAS_SUMS {
        return load_sums(at);
    }
    return load_source(starts.y + load_order(at) * params.strides.y);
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

// The prelude's `new_value` calls one of the next two.
fn replacement(starts: vec4<u32>, at: u32, destination: u32) -> T {
    return entry_value(starts, at);
}

fn accumulation(starts: vec4<u32>, at: u32, destination: u32) -> T {
    return plus(load_x(starts.z + destination * params.strides.z), duplicates_sum(starts, at));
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
        store_out(starts.w + destination * params.strides.w, new_value(starts, at, destination));
    }
}

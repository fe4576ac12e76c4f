// gather and index_select: each invocation reads one index, and copies one element from that position of an axis.
// The prelude gives the inputs `x` and `indices`, and the output `out`.

struct Params {
    first_group: u32,
    count: u32,
    // The size of the indexed axis, and its stride in `x`.
    size: u32,
    step: u32,
    // The part of that axis which `x` holds. The launch whose part starts at 0 gives zero for a bad index.
    part_start: u32,
    part_len: u32,
    // Over `out`, `indices`, and `x` at the start of the part.
    walks: array<Walk, 1>,
}

const GROUP = 256u;

@compute @workgroup_size(GROUP)
fn gather(@builtin(global_invocation_id) id: vec3<u32>) {
    let position = params.first_group * GROUP + id.x;
    if position >= params.count {
        return;
    }
    let at = locate(0u, position);
    let index = checked_index(load_indices(at.y), params.size);
    if index - params.part_start < params.part_len {
        store_out(at.x, load_x(at.z + (index - params.part_start) * params.step));
    } else if (index == BAD_INDEX) & (params.part_start == 0u) {
        store_out(at.x, T());
    }
}

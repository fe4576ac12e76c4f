// gather and index_select. Each invocation reads one index, and copies one element from that position of an axis.
//
// The prelude gives T, the inputs `x` and `indices`, what `checked_index` needs, and the output `out`.

struct Params {
    first_group: u32,
    count: u32,
    // The size of the indexed axis, and its stride in `x`.
    size: u32,
    stride: u32,
    // The range of that axis that is bound as `x`. A source too large to bind takes one launch for each range, and the
    // launch whose range starts at 0 stores the zero for a bad index.
    range_start: u32,
    range_len: u32,
    // The views are `out`, `indices`, and `x` at the start of the range.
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
    if index - params.range_start < params.range_len {
        store_out(at.x, load_x(at.z + (index - params.range_start) * params.stride));
    } else if (index == BAD_INDEX) & (params.range_start == 0u) {
        store_out(at.x, T());
    }
}

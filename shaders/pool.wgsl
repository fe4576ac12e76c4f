// Max and average pooling. A team takes one output, and folds the taps of its window that lie inside the input.
//
// The prelude gives T, SPATIAL_RANK, the teams' constants, `fold`, `finish` (which calls `unchanged` or `averaged`),
// the input `x` and the output `out`.

struct Params {
    first_group: u32,
    count: u32,
    // Whether an average counts the taps in the padding.
    count_padding: u32,
    geometry: WindowGeometry,
}

// A member folds this many taps separately and then adds them to its total, because the rounding error of a serial sum
// grows with its length.
const RUN = 64u;

alias Partial = T;

fn combine(a: T, b: T, mode: u32) -> T {
    return fold(a, b);
}

fn unchanged(total: T, taps: u32) -> T {
    return total;
}

fn averaged(total: T, taps: u32) -> T {
    return div_float(total, T(taps));
}

// How many taps of a window that starts at `corner` come before `limit`. Both count from the start of the padding.
fn taps_before(corner: vec3<u32>, limit: vec3<u32>) -> vec3<u32> {
    let room = limit - min(corner, limit);
    return min((room + params.geometry.dilation - 1u) / params.geometry.dilation, params.geometry.kernel);
}

@compute @workgroup_size(GROUP)
fn pool(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let geometry = params.geometry;
    let me = member(group, local, params.count);
    let place = unravel(me.team, geometry.output);
    let corner = place.xyz * geometry.stride;
    let skipped = taps_before(corner, geometry.padding);
    let inside = taps_before(corner, geometry.padding + geometry.input) - skipped;
    let first = corner + skipped * geometry.dilation - geometry.padding;
    let start = plane_start(place.w / geometry.x_channels, place.w % geometry.x_channels) + offset_in_plane(first);

    let taps = volume(inside);
    var mine = T();
    for (var run = me.rank; run < taps; run += RUN * TEAM) {
        let end = min(run + RUN * TEAM, taps);
        var run_total = T();
        for (var k = run; k < end; k += TEAM) {
            let value = load_x(start + offset_in_plane(unravel(k, inside).xyz * geometry.dilation));
            run_total = select(fold(run_total, value), value, k == run);
        }
        mine = select(fold(mine, run_total), run_total, run == me.rank);
    }
    let total = team_combine(me, taps, mine, 0u);
    if me.is_real & (me.rank == 0u) {
        let padded_taps = volume(taps_before(corner, geometry.padding + geometry.input + geometry.end_padding));
        store_out(me.team, finish(total, select(taps, padded_taps, params.count_padding != 0u)));
    }
}

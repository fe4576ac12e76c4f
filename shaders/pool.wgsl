// Max and average pooling, which fold the taps of each window that lie inside the input.
//
// In `pool_windows`, an invocation takes one output. If the last axis has no window, as when it holds the channels, it
// takes WIDTH adjacent outputs as one vector. In `pool_teams`, for large windows, a team takes one output.
//
// The prelude gives T, SPATIAL_RANK, DILATED, `fold`, `finish` (which calls `unchanged` or `averaged`), the input `x` and
// the output `out`. For `pool_teams` it gives the teams' constants. For `pool_windows` it gives WIDTH, which is 1 or 4;
// `Outputs`, the type of that many elements; and `load_outputs`, `fold_outputs` and `emit_outputs` for that type.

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
    return min(select(room, (room + params.geometry.dilation - 1u) / params.geometry.dilation, DILATED), params.geometry.kernel);
}

// The taps of a window that lie inside the input.
struct Window {
    // The index in `x` of the first, and how many there are along each axis.
    start: u32,
    inside: vec3<u32>,
    // What an average divides by.
    divisor: u32,
}

fn window_of(output: u32) -> Window {
    let geometry = params.geometry;
    let place = unravel(output, geometry.output);
    let corner = place.xyz * geometry.stride;
    let skipped = taps_before(corner, geometry.padding);
    let inside = taps_before(corner, geometry.padding + geometry.input) - skipped;
    let first = corner + skipped * geometry.dilation - geometry.padding;
    let start = plane_start(place.w / geometry.x_channels, place.w % geometry.x_channels) + offset_in_plane(first);
    let with_padding = taps_before(corner, geometry.padding + geometry.input + geometry.end_padding);
    return Window(start, inside, volume(select(inside, with_padding, params.count_padding != 0u)));
}

fn load_four(at: u32) -> vec4<T> {
    return vector_x(at / 4u);
}

fn fold_four(a: vec4<T>, b: vec4<T>) -> vec4<T> {
    return vec4(fold(a.x, b.x), fold(a.y, b.y), fold(a.z, b.z), fold(a.w, b.w));
}

fn emit_four(at: u32, totals: vec4<T>, taps: u32) {
    store4_out(at, vec4(finish(totals.x, taps), finish(totals.y, taps), finish(totals.z, taps), finish(totals.w, taps)));
}

fn load_one(at: u32) -> T {
    return load_x(at);
}

fn fold_one(a: T, b: T) -> T {
    return fold(a, b);
}

fn emit_one(at: u32, total: T, taps: u32) {
    store_out(at, finish(total, taps));
}

@compute @workgroup_size(GROUP)
fn pool_windows(@builtin(global_invocation_id) id: vec3<u32>) {
    let output = (params.first_group * GROUP + id.x) * WIDTH;
    if output >= params.count {
        return;
    }
    let window = window_of(output);
    let steps = params.geometry.dilation * params.geometry.x_strides;
    var total = Outputs();
    var is_first = true;
    for (var depth = 0u; depth < select(1u, window.inside.x, SPATIAL_RANK == 3u); depth++) {
        for (var row = 0u; row < window.inside.y; row++) {
            let start = window.start + depth * steps.x + row * steps.y;
            for (var column = 0u; column < select(window.inside.z, 1u, WIDTH == 4u); column++) {
                let values = load_outputs(start + column * steps.z);
                total = select(fold_outputs(total, values), values, is_first);
                is_first = false;
            }
        }
    }
    emit_outputs(output, total, window.divisor);
}

@compute @workgroup_size(GROUP)
fn pool_teams(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let me = member(group, local, params.count);
    let window = window_of(me.team);
    let taps = volume(window.inside);
    var mine = T();
    for (var run = me.rank; run < taps; run += RUN * TEAM) {
        let end = min(run + RUN * TEAM, taps);
        var run_total = T();
        for (var k = run; k < end; k += TEAM) {
            let value = load_x(window.start + offset_in_plane(unravel(k, window.inside).xyz * params.geometry.dilation));
            run_total = select(fold(run_total, value), value, k == run);
        }
        mine = select(fold(mine, run_total), run_total, run == me.rank);
    }
    let total = team_combine(me, taps, mine, 0u);
    if me.is_real & (me.rank == 0u) {
        emit_one(me.team, total, window.divisor);
    }
}

// Resamples one axis: each output is a weighted sum of a run of consecutive inputs. A team computes one output.
//
// The host computes the tables of runs and weights, so the filter and its coordinates are the same on every device.
//
// The prelude gives T, the teams' constants, the inputs `x`, `runs` (a start and a length for each output position) and
// `weights`, and the output `out`.

struct Params {
    first_group: u32,
    count: u32,
    x_stride: u32,
    // The views are `x` at the start of the axis, `runs` and `weights`.
    walks: array<Walk, 1>,
}

alias Partial = T;

fn combine(a: T, b: T, mode: u32) -> T {
    return a + b;
}

@compute @workgroup_size(GROUP)
fn resample(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let me = member(group, local, params.count);
    let at = locate(0u, me.team);
    let first = load_runs(at.y);
    let taps = load_runs(at.y + 1u);
    var sum = T();
    for (var k = me.rank; k < taps; k += TEAM) {
        sum += load_weights(at.z + k) * load_x(at.x + (first + k) * params.x_stride);
    }
    sum = team_combine(me, TEAM, sum, 0u);
    if me.is_real & (me.rank == 0u) {
        store_out(me.team, sum);
    }
}

// softmax and log_softmax. A team takes one line, in three sweeps: its maximum, its sum, and the results.
// The prelude gives LOG, the input `x` and the output `out`.

struct Params {
    first_group: u32,
    lines: u32,
    len: u32,
    x_step: u32,
    out_step: u32,
    // Over the lines of `x` and of `out`.
    walks: array<Walk, 1>,
}

alias Partial = T;
const SUM = 0u;
const MAXIMUM = 1u;
// A member sums this many terms apart from the rest, since a serial sum's error grows with its length.
const RUN = 16u;

fn combine(a: T, b: T, how: u32) -> T {
    if how == MAXIMUM {
        return maximum_float(a, b);
    }
    return a + b;
}

@compute @workgroup_size(GROUP)
fn softmax(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let me = member(group, local, params.lines);
    let start = locate(0u, me.team);

    var greatest = load_x(start.x);
    for (var k = me.rank; k < params.len; k += TEAM) {
        greatest = maximum_float(greatest, load_x(start.x + k * params.x_step));
    }
    greatest = team_combine(me, TEAM, greatest, MAXIMUM);

    var sum = T();
    for (var run = me.rank; run < params.len; run += RUN * TEAM) {
        let end = min(run + RUN * TEAM, params.len);
        var part = T();
        for (var k = run; k < end; k += TEAM) {
            part += exp_float(load_x(start.x + k * params.x_step) - greatest);
        }
        sum += part;
    }
    sum = team_combine(me, TEAM, sum, SUM);

    if !me.is_real {
        return;
    }
    let log_sum = log_float(sum);
    let scale = recip_float(sum);
    for (var k = me.rank; k < params.len; k += TEAM) {
        let shifted = load_x(start.x + k * params.x_step) - greatest;
        if LOG {
            store_out(start.y + k * params.out_step, shifted - log_sum);
        } else {
            store_out(start.y + k * params.out_step, exp_float(shifted) * scale);
        }
    }
}

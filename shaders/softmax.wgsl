// softmax, exp(x - max) / sum, and log_softmax, x - max - log(sum), where sum is the sum of exp(x - max) along an axis.
//
// A team takes one line, and reads it three times: for the maximum, for the sum, and to store the results.
//
// The prelude gives T, LOG, the teams' constants, the input `x` and the output `out`.

struct Params {
    first_group: u32,
    lines: u32,
    len: u32,
    x_stride: u32,
    out_stride: u32,
    // The views are the lines of `x` and of `out`.
    walks: array<Walk, 1>,
}

alias Partial = T;
const SUM = 0u;
const MAXIMUM = 1u;
// A member sums this many terms separately and then adds them to its total, because the rounding error of a serial sum
// grows with its length.
const RUN = 16u;

fn combine(a: T, b: T, mode: u32) -> T {
    if mode == MAXIMUM {
        return maximum_float(a, b);
    }
    return a + b;
}

@compute @workgroup_size(GROUP)
fn softmax(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let me = member(group, local, params.lines);
    let start = locate(0u, me.team);

    var row_max = load_x(start.x);
    for (var k = me.rank; k < params.len; k += TEAM) {
        row_max = maximum_float(row_max, load_x(start.x + k * params.x_stride));
    }
    row_max = team_combine(me, TEAM, row_max, MAXIMUM);

    var sum = T();
    for (var run = me.rank; run < params.len; run += RUN * TEAM) {
        let end = min(run + RUN * TEAM, params.len);
        var run_total = T();
        for (var k = run; k < end; k += TEAM) {
            run_total += exp_float(load_x(start.x + k * params.x_stride) - row_max);
        }
        sum += run_total;
    }
    sum = team_combine(me, TEAM, sum, SUM);

    if !me.is_real {
        return;
    }
    let log_sum = log_float(sum);
    let scale = recip_float(sum);
    for (var k = me.rank; k < params.len; k += TEAM) {
        let shifted = load_x(start.x + k * params.x_stride) - row_max;
        if LOG {
            store_out(start.y + k * params.out_stride, shifted - log_sum);
        } else {
            store_out(start.y + k * params.out_stride, exp_float(shifted) * scale);
        }
    }
}

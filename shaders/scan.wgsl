// Inclusive prefix sums along one axis. A team takes one chunk of one line: each member sums a short run of consecutive
// elements, and the team scans those sums.
//
// A line of several chunks takes three steps. `scan_totals` sums each chunk, another scan turns those totals into
// `carries`, and `scan` starts each chunk from its carry.
//
// The prelude gives T, the teams' constants, the input `x`, `widen` from its type to T, `plus`, `negate`, `from_u32`,
// `carries` if any, and the output `out`. With MULTIPLIES, `plus` is a multiplication, and the sums are products.

struct Params {
    first_group: u32,
    lines: u32,
    chunks: u32,
    len: u32,
    // Elements for each member.
    run_len: u32,
    x_stride: u32,
    out_stride: u32,
    // The views are the lines of `x` and of `out`.
    walks: array<Walk, 1>,
}

struct Run {
    line: u32,
    chunk: u32,
    starts: vec4<u32>,
    first: u32,
    end: u32,
}

fn run_of(me: Member) -> Run {
    let chunk = me.team / params.lines;
    let line = me.team - chunk * params.lines;
    let first = (chunk * TEAM + me.rank) * params.run_len;
    return Run(line, chunk, locate(0u, line), first, min(first + params.run_len, params.len));
}

// For floats the identity of a sum is -0, because adding +0 would turn a sum of -0 into +0.
fn scan_identity() -> T {
    if MULTIPLIES {
        return from_u32(1u);
    }
    return negate(T());
}

fn element(run: Run, position: u32) -> T {
    return widen(load_x(run.starts.x + position * params.x_stride));
}

fn run_sum(run: Run) -> T {
    var sum = scan_identity();
    for (var position = run.first; position < run.end; position++) {
        sum = plus(sum, element(run, position));
    }
    return sum;
}

alias Partial = T;

fn combine(a: T, b: T, mode: u32) -> T {
    return plus(a, b);
}

@compute @workgroup_size(GROUP)
fn scan_totals(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let me = member(group, local, params.lines * params.chunks);
    let run = run_of(me);
    let total = team_combine(me, TEAM, run_sum(run), 0u);
    if me.is_real & (me.rank == 0u) {
        store_out(run.line * params.chunks + run.chunk, total);
    }
}

// The sum of the runs of all earlier members, by a Hillis-Steele scan, which doubles its reach each round.
fn earlier_runs(me: Member, run: Run) -> T {
    var sum = run_sum(run);
    team_values[me.local] = sum;
    workgroupBarrier();
    for (var reach = 1u; reach < TEAM; reach <<= 1u) {
        if me.rank >= reach {
            sum = plus(team_values[me.local - reach * SPACING], sum);
        }
        workgroupBarrier();
        team_values[me.local] = sum;
        workgroupBarrier();
    }
    if me.rank == 0u {
        return scan_identity();
    }
    return team_values[me.local - SPACING];
}

@compute @workgroup_size(GROUP)
fn scan(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let me = member(group, local, params.lines * params.chunks);
    let run = run_of(me);
    var before = scan_identity();
    if TEAM > 1u {
        before = earlier_runs(me, run);
    }
    if !me.is_real {
        return;
    }
    if HAS_CARRIES & (run.chunk > 0u) {
        before = plus(load_carries(run.line * params.chunks + run.chunk - 1u), before);
    }
    var sum = scan_identity();
    for (var position = run.first; position < run.end; position++) {
        sum = plus(sum, element(run, position));
        store_out(run.starts.y + position * params.out_stride, plus(before, sum));
    }
}

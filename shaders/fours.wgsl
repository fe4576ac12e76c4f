// Softmax, the norms and reductions for F32 rows that can be loaded and stored as vectors of four.
// Each is linked with the file of its plain variant, and takes that one's `Params` and prelude.

fn four_of_x(at: u32) -> vec4<f32> {
    return load4_x(at, 1u, 4u);
}

fn sum_of_four(four: vec4<T>) -> T {
    return (four.x + four.y) + (four.z + four.w);
}

fn exp_of_four(four: vec4<T>) -> vec4<T> {
    return vec4(exp_float(four.x), exp_float(four.y), exp_float(four.z), exp_float(four.w));
}

@compute @workgroup_size(GROUP)
fn softmax_fours(group: Workgroup, who: Invocation) {
    let me = member(group.id, local_index(group, who), params.lines);
    let start = locate(0u, me.team);

    var greatest = -infinity();
    for (var k = 4u * me.rank; k < params.len; k += 4u * TEAM) {
        let four = four_of_x(start.x + k);
        greatest = maximum_float(greatest, maximum_float(maximum_float(four.x, four.y), maximum_float(four.z, four.w)));
    }
    greatest = team_total(group, me, greatest, MAXIMUM);

    var sum = T();
    for (var run = 4u * me.rank; run < params.len; run += 4u * RUN * TEAM) {
        var part = vec4<T>();
        for (var k = run; k < min(run + 4u * RUN * TEAM, params.len); k += 4u * TEAM) {
            part += exp_of_four(four_of_x(start.x + k) - greatest);
        }
        sum += sum_of_four(part);
    }
    sum = team_total(group, me, sum, SUM);

    if !me.is_real {
        return;
    }
    let log_sum = log_float(sum);
    let scale = recip_float(sum);
    for (var k = 4u * me.rank; k < params.len; k += 4u * TEAM) {
        let shifted = four_of_x(start.x + k) - greatest;
        if LOG {
            store4_out(start.y + k, shifted - log_sum);
        } else {
            store4_out(start.y + k, exp_of_four(shifted) * scale);
        }
    }
}

// As `moments`.
fn moments_in_fours(group: Workgroup, me: Member, start: u32, centre: T) -> Partial {
    var sums = vec4<T>();
    var squares = vec4<T>();
    for (var k = 4u * me.rank; k < params.len; k += 4u * TEAM) {
        let distances = four_of_x(start + k) - centre;
        sums += distances;
        squares += distances * distances;
    }
    return row_means(team_total(group, me, Partial(sum_of_four(sums), sum_of_four(squares)), 0u));
}

@compute @workgroup_size(GROUP)
fn normalize_fours(group: Workgroup, who: Invocation) {
    let me = member(group.id, local_index(group, who), params.rows);
    let start = locate(0u, me.team).x;
    let raw = moments_in_fours(group, me, start, T());
    var centre = T();
    var error = T();
    var variance = raw.y;
    if CENTRED {
        centre = raw.x;
        let centred = moments_in_fours(group, me, start, centre);
        error = centred.x;
        variance = corrected_variance(centred);
    }
    if !me.is_real {
        return;
    }
    let scale = rsqrt_float(variance + params.eps);
    for (var k = 4u * me.rank; k < params.len; k += 4u * TEAM) {
        var values = ((four_of_x(start + k) - centre) - error) * scale;
        if HAS_WEIGHT {
            values *= load4_weight(params.weight_start + k, 1u, 4u);
        }
        if HAS_BIAS {
            values += load4_bias(params.bias_start + k, 1u, 4u);
        }
        store4_out(me.team * params.len + k, values);
    }
}

// In place of that of `reduce.wgsl`, for a pass that counts a vector as one element.
fn fetch(line_start: vec4<u32>, position: u32) -> T {
    let four = four_of_x(line_start.x + 4u * position);
    return fold(fold(widen(four.x), widen(four.y)), fold(widen(four.z), widen(four.w)));
}

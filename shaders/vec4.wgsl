// The vec4 variants of softmax, the norms and reductions, for F32 rows that are contiguous and aligned.
//
// A team takes one row, as in the plain variants, but each member loads and stores four elements at a time. Each
// variant is linked with the file of its plain variant, and takes that file's `Params` and prelude.

fn x_vec4(at: u32) -> vec4<f32> {
    return load4_x(at, 1u, 4u);
}

fn sum_vec4(elements: vec4<T>) -> T {
    return (elements.x + elements.y) + (elements.z + elements.w);
}

fn exp_vec4(elements: vec4<T>) -> vec4<T> {
    return vec4(exp_float(elements.x), exp_float(elements.y), exp_float(elements.z), exp_float(elements.w));
}

@compute @workgroup_size(GROUP)
fn softmax_vec4(group: Workgroup, invocation: Invocation) {
    let me = member(group.id, local_index(group, invocation), params.lines);
    let start = locate(0u, me.team);

    var row_max = -infinity();
    for (var k = 4u * me.rank; k < params.len; k += 4u * TEAM) {
        let elements = x_vec4(start.x + k);
        row_max = maximum_float(row_max, maximum_float(maximum_float(elements.x, elements.y), maximum_float(elements.z, elements.w)));
    }
    row_max = team_total(group, me, row_max, MAXIMUM);

    var sum = T();
    for (var run = 4u * me.rank; run < params.len; run += 4u * RUN * TEAM) {
        var run_total = vec4<T>();
        for (var k = run; k < min(run + 4u * RUN * TEAM, params.len); k += 4u * TEAM) {
            run_total += exp_vec4(x_vec4(start.x + k) - row_max);
        }
        sum += sum_vec4(run_total);
    }
    sum = team_total(group, me, sum, SUM);

    if !me.is_real {
        return;
    }
    let log_sum = log_float(sum);
    let scale = recip_float(sum);
    for (var k = 4u * me.rank; k < params.len; k += 4u * TEAM) {
        let shifted = x_vec4(start.x + k) - row_max;
        if LOG {
            store4_out(start.y + k, shifted - log_sum);
        } else {
            store4_out(start.y + k, exp_vec4(shifted) * scale);
        }
    }
}

// The vec4 form of `moments` in `norm.wgsl`.
fn moments_vec4(group: Workgroup, me: Member, start: u32, centre: T) -> Partial {
    var sums = vec4<T>();
    var squares = vec4<T>();
    for (var k = 4u * me.rank; k < params.len; k += 4u * TEAM) {
        let distances = x_vec4(start + k) - centre;
        sums += distances;
        squares += distances * distances;
    }
    return row_means(team_total(group, me, Partial(sum_vec4(sums), sum_vec4(squares)), 0u));
}

@compute @workgroup_size(GROUP)
fn normalize_vec4(group: Workgroup, invocation: Invocation) {
    let me = member(group.id, local_index(group, invocation), params.rows);
    let start = locate(0u, me.team).x;
    let raw = moments_vec4(group, me, start, T());
    var centre = T();
    var error = T();
    var variance = raw.y;
    if CENTRED {
        centre = raw.x;
        let centred = moments_vec4(group, me, start, centre);
        error = centred.x;
        variance = corrected_variance(centred);
    }
    if !me.is_real {
        return;
    }
    let scale = rsqrt_float(variance + params.eps);
    for (var k = 4u * me.rank; k < params.len; k += 4u * TEAM) {
        var values = ((x_vec4(start + k) - centre) - error) * scale;
        if HAS_WEIGHT {
            values *= load4_weight(params.weight_start + k, 1u, 4u);
        }
        if HAS_BIAS {
            values += load4_bias(params.bias_start + k, 1u, 4u);
        }
        store4_out(me.team * params.len + k, values);
    }
}

// Replaces `fetch` in `reduce.wgsl`, for a first pass that counts a vec4 as one element.
fn fetch(line_start: vec4<u32>, position: u32) -> T {
    let elements = x_vec4(line_start.x + 4u * position);
    return fold(fold(widen(elements.x), widen(elements.y)), fold(widen(elements.z), widen(elements.w)));
}

// The vec4 variants of softmax and the norms, for rows of F32, F16 or BF16 that are contiguous and aligned.
//
// A team takes one row, as in the plain variants, but each member loads and stores four elements at a time. In one round
// a member holds STEPS such vectors in registers. With KEEPS_ROW a row has one round, and so is read once. Otherwise
// each pass reads it again.
//
// Each variant is linked with the file of its plain variant, and takes that file's `Params` and prelude. The prelude
// also gives STEPS, KEEPS_ROW and ROUNDS_TO_HALF.

var<private> held: array<vec4<f32>, STEPS>;

fn round_count() -> u32 {
    return select((params.len + 4u * TEAM * STEPS - 1u) / (4u * TEAM * STEPS), 1u, KEEPS_ROW);
}

// The last steps of the last round may be past the row's end.
fn column_at(me: Member, round: u32, step: u32) -> u32 {
    return 4u * (me.rank + (round * STEPS + step) * TEAM);
}

// Fills `held`, unless an earlier pass has left the row there. All the loads start before any is used.
fn hold(me: Member, start: u32, round: u32, is_first_pass: bool) {
    if is_first_pass | !KEEPS_ROW {
        for (var step = 0u; step < STEPS; step++) { // @unroll
            held[step] = load4_x(start + column_at(me, round, step), 1u, remaining(params.len, column_at(me, round, step)));
        }
    }
}

fn sum_vec4(elements: vec4<T>) -> T {
    return (elements.x + elements.y) + (elements.z + elements.w);
}

// The greatest of a member's elements. Unlike `maximum_float` it may miss a NaN, which reaches the row's sum anyway.
fn member_max(me: Member, start: u32) -> T {
    var greatest = vec4(-infinity());
    for (var round = 0u; round < round_count(); round++) {
        hold(me, start, round, true);
        for (var step = 0u; step < STEPS; step++) { // @unroll
            if column_at(me, round, step) < params.len {
                greatest = max(greatest, held[step]);
            }
        }
    }
    return maximum_float(maximum_float(greatest.x, greatest.y), maximum_float(greatest.z, greatest.w));
}

// e^x for x <= 0. The error that WGSL allows the built-in is far below the last place of an F16 or a BF16.
fn exp_vec4(x: vec4<T>) -> vec4<T> {
    if ROUNDS_TO_HALF {
        // As unsigned integers, the numbers from here to minus infinity are adjacent, and every NaN is outside them.
        let lowest = bitcast<u32>(-FLOAT_EXP_LIMIT);
        let vanishes = bitcast<vec4<u32>>(x) - lowest <= vec4(0xff800000u - lowest);
        return select(exp2(x * FLOAT_LOG2_E), vec4(0.0), vanishes);
    }
    return vec4(exp_float(x.x), exp_float(x.y), exp_float(x.z), exp_float(x.w));
}

fn softmax_results(elements: vec4<T>, row_max: T, log_sum: T, scale: T) -> vec4<T> {
    if LOG {
        return (elements - row_max) - log_sum;
    }
    if KEEPS_ROW {
        return elements * scale;
    }
    return exp_vec4(elements - row_max) * scale;
}

@compute @workgroup_size(GROUP)
fn softmax_vec4(group: Workgroup, invocation: Invocation) {
    let me = member(group.id, local_index(group, invocation), params.lines);
    let start = locate(0u, me.team);
    let row_max = team_total(group, me, member_max(me, start.x), MAXIMUM);

    // The exponentials replace the elements that are held, so that a row that is kept computes them once.
    var sum = T();
    for (var round = 0u; round < round_count(); round++) {
        hold(me, start.x, round, false);
        var run_total = vec4<T>();
        for (var step = 0u; step < STEPS; step++) { // @unroll
            if column_at(me, round, step) < params.len {
                let powers = exp_vec4(held[step] - row_max);
                run_total += powers;
                held[step] = select(powers, held[step], LOG);
            }
        }
        sum += sum_vec4(run_total);
    }
    sum = team_total(group, me, sum, SUM);

    if !me.is_real {
        return;
    }
    let log_sum = log_float(sum);
    // The sum is from 1 to the row's length, or NaN.
    let scale = float_keep_nan(float_ratio(1.0, sum), sum);
    for (var round = 0u; round < round_count(); round++) {
        hold(me, start.x, round, false);
        for (var step = 0u; step < STEPS; step++) { // @unroll
            if column_at(me, round, step) < params.len {
                store4_out(start.y + column_at(me, round, step), softmax_results(held[step], row_max, log_sum, scale));
            }
        }
    }
}

// The vec4 form of `moments` in `norm.wgsl`.
fn moments_vec4(group: Workgroup, me: Member, start: u32, centre: T, is_first_pass: bool) -> Partial {
    var sums = vec4<T>();
    var squares = vec4<T>();
    for (var round = 0u; round < round_count(); round++) {
        hold(me, start, round, is_first_pass);
        for (var step = 0u; step < STEPS; step++) { // @unroll
            if column_at(me, round, step) < params.len {
                let distances = held[step] - centre;
                sums += distances;
                squares += distances * distances;
            }
        }
    }
    return row_means(team_total(group, me, Partial(sum_vec4(sums), sum_vec4(squares)), 0u));
}

// The error that WGSL allows the built-in is far below the last place of an F16 or a BF16, and it takes a hundred fewer
// instructions, which every member would repeat.
fn inverse_deviation(variance: T) -> T {
    let is_normal = bitcast<u32>(variance) - 0x00800000u < 0x7f000000u;
    if ROUNDS_TO_HALF & is_normal {
        return inverseSqrt(variance);
    }
    return rsqrt_float(variance);
}

fn with_affine(normalized: vec4<T>, column: u32) -> vec4<T> {
    var values = normalized;
    if HAS_WEIGHT {
        values *= load4_weight(params.weight_start + column, 1u, 4u);
    }
    if HAS_BIAS {
        values += load4_bias(params.bias_start + column, 1u, 4u);
    }
    return values;
}

@compute @workgroup_size(GROUP)
fn normalize_vec4(group: Workgroup, invocation: Invocation) {
    let me = member(group.id, local_index(group, invocation), params.rows);
    let start = locate(0u, me.team).x;
    let raw = moments_vec4(group, me, start, T(), true);
    var centre = T();
    var error = T();
    var variance = raw.y;
    if CENTRED {
        centre = raw.x;
        let centred = moments_vec4(group, me, start, centre, false);
        error = centred.x;
        variance = corrected_variance(centred);
    }
    if !me.is_real {
        return;
    }
    let scale = inverse_deviation(variance + params.eps);
    for (var round = 0u; round < round_count(); round++) {
        hold(me, start, round, false);
        for (var step = 0u; step < STEPS; step++) { // @unroll
            if column_at(me, round, step) < params.len {
                let column = column_at(me, round, step);
                store4_out(me.team * params.len + column, with_affine(((held[step] - centre) - error) * scale, column));
            }
        }
    }
}

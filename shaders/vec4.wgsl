// The vec4 variants of softmax and the norms, for rows of F32, F16 or BF16 that are contiguous and aligned.
//
// A team takes one row, as in the plain variants, but each member loads and stores four elements at a time. A member
// keeps its share of the row in registers, so the row is read once. If KEPT is 0, each pass reads the row again instead.
//
// Each variant is linked with the file of its plain variant, and takes that file's `Params` and prelude. The prelude
// also gives KEPT, the most vec4s that a member has, and for softmax ROUNDS_TO_HALF.

// Every loop that indexes it has a constant count, so that drivers unroll the loop and keep this in registers.
var<private> kept: array<vec4<f32>, max(KEPT, 1u)>;

// How many steps a member takes along its row. The last ones may be past the row's end.
fn step_count() -> u32 {
    return select((params.len + 4u * TEAM - 1u) / (4u * TEAM), KEPT, KEPT > 0u);
}

fn column_at(me: Member, step: u32) -> u32 {
    return 4u * (me.rank + step * TEAM);
}

// Starts all of a member's loads before it uses any.
fn keep_row(me: Member, start: u32) {
    for (var step = 0u; step < KEPT; step++) {
        kept[step] = load4_x(start + column_at(me, step), 1u, remaining(params.len, column_at(me, step)));
    }
}

fn row_vec4(me: Member, start: u32, step: u32) -> vec4<f32> {
    if KEPT > 0u {
        return kept[step];
    }
    return load4_x(start + column_at(me, step), 1u, 4u);
}

fn sum_vec4(elements: vec4<T>) -> T {
    return (elements.x + elements.y) + (elements.z + elements.w);
}

// The greatest of a member's elements. Unlike `maximum_float` it may miss a NaN, which reaches the row's sum anyway.
fn member_max(me: Member, start: u32) -> T {
    var greatest = vec4(-infinity());
    for (var step = 0u; step < step_count(); step++) {
        if column_at(me, step) < params.len {
            greatest = max(greatest, row_vec4(me, start, step));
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

@compute @workgroup_size(GROUP)
fn softmax_vec4(group: Workgroup, invocation: Invocation) {
    let me = member(group.id, local_index(group, invocation), params.lines);
    let start = locate(0u, me.team);
    keep_row(me, start.x);
    let row_max = team_total(group, me, member_max(me, start.x), MAXIMUM);

    // The exponentials replace the elements that are kept, so that they are computed once.
    let keeps_powers = (KEPT > 0u) & !LOG;
    var sum = T();
    var run_total = vec4<T>();
    for (var step = 0u; step < step_count(); step++) {
        if column_at(me, step) < params.len {
            let powers = exp_vec4(row_vec4(me, start.x, step) - row_max);
            run_total += powers;
            if keeps_powers {
                kept[step] = powers;
            }
        }
        if step % RUN == RUN - 1u {
            sum += sum_vec4(run_total);
            run_total = vec4<T>();
        }
    }
    sum = team_total(group, me, sum + sum_vec4(run_total), SUM);

    if !me.is_real {
        return;
    }
    let log_sum = log_float(sum);
    // The sum is from 1 to the row's length, or NaN.
    let scale = float_keep_nan(float_ratio(1.0, sum), sum);
    for (var step = 0u; step < step_count(); step++) {
        if column_at(me, step) < params.len {
            var results = row_vec4(me, start.x, step);
            if LOG {
                results = (results - row_max) - log_sum;
            } else if keeps_powers {
                results *= scale;
            } else {
                results = exp_vec4(results - row_max) * scale;
            }
            store4_out(start.y + column_at(me, step), results);
        }
    }
}

// The vec4 form of `moments` in `norm.wgsl`.
fn moments_vec4(group: Workgroup, me: Member, start: u32, centre: T) -> Partial {
    var sums = vec4<T>();
    var squares = vec4<T>();
    for (var step = 0u; step < step_count(); step++) {
        if column_at(me, step) < params.len {
            let distances = row_vec4(me, start, step) - centre;
            sums += distances;
            squares += distances * distances;
        }
    }
    return row_means(team_total(group, me, Partial(sum_vec4(sums), sum_vec4(squares)), 0u));
}

@compute @workgroup_size(GROUP)
fn normalize_vec4(group: Workgroup, invocation: Invocation) {
    let me = member(group.id, local_index(group, invocation), params.rows);
    let start = locate(0u, me.team).x;
    keep_row(me, start);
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
    for (var step = 0u; step < step_count(); step++) {
        let column = column_at(me, step);
        if column < params.len {
            var values = ((row_vec4(me, start, step) - centre) - error) * scale;
            if HAS_WEIGHT {
                values *= load4_weight(params.weight_start + column, 1u, 4u);
            }
            if HAS_BIAS {
                values += load4_bias(params.bias_start + column, 1u, 4u);
            }
            store4_out(me.team * params.len + column, values);
        }
    }
}

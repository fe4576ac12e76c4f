// Layer and RMS normalisation of the last axis: (x - mean) / sqrt(variance + eps) * weight + bias.
//
// A team takes one row, and its members take the elements in turn. With CENTRED, which is layer norm, a first pass
// estimates the mean. A second pass sums the squared distances from that estimate and also measures the estimate's
// error, so a large mean causes no cancellation. RMS norm needs only the first pass, and takes the mean as 0.
//
// The prelude gives T, CENTRED, the teams' constants, the input `x`, `weight` and `bias` if any, and the output `out`.

struct Params {
    first_group: u32,
    rows: u32,
    len: u32,
    x_stride: u32,
    weight_start: u32,
    weight_stride: u32,
    bias_start: u32,
    bias_stride: u32,
    eps: T,
    // The one view is the rows of `x`.
    walks: array<Walk, 1>,
}

alias Partial = vec2<T>;

fn combine(a: Partial, b: Partial, mode: u32) -> Partial {
    return a + b;
}

fn row_means(sums: Partial) -> Partial {
    return Partial(div_float(sums.x, T(params.len)), div_float(sums.y, T(params.len)));
}

// The mean of `x - centre` over a row, and the mean of its square.
fn moments(me: Member, start: u32, centre: T) -> Partial {
    var sums = Partial();
    for (var k = me.rank; k < params.len; k += TEAM) {
        let distance = load_x(start + k * params.x_stride) - centre;
        sums += Partial(distance, distance * distance);
    }
    return row_means(team_combine(me, TEAM, sums, 0u));
}

// The variance, from the moments around an estimate of the mean. An infinite second moment is returned as it is,
// because the squared error may be infinite too, and the difference would be NaN.
fn corrected_variance(centred: Partial) -> T {
    return select(relu_float(centred.y - centred.x * centred.x), centred.y, is_inf_float(centred.y));
}

@compute @workgroup_size(GROUP)
fn normalize_rows(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let me = member(group, local, params.rows);
    let start = locate(0u, me.team).x;
    let raw = moments(me, start, T());
    var centre = T();
    var error = T();
    var variance = raw.y;
    if CENTRED {
        centre = raw.x;
        let centred = moments(me, start, centre);
        error = centred.x;
        variance = corrected_variance(centred);
    }
    if !me.is_real {
        return;
    }
    let scale = rsqrt_float(variance + params.eps);
    for (var k = me.rank; k < params.len; k += TEAM) {
        var value = ((load_x(start + k * params.x_stride) - centre) - error) * scale;
        if HAS_WEIGHT {
            value *= load_weight(params.weight_start + k * params.weight_stride);
        }
        if HAS_BIAS {
            value += load_bias(params.bias_start + k * params.bias_stride);
        }
        store_out(me.team * params.len + k, value);
    }
}

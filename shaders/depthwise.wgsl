// Depthwise convolution, in which each filter reads one channel. Its cost is that of reading the input and writing the
// result, so it needs no workgroup memory.
//
// An invocation computes a strip of four outputs down the height, or along the only axis, for WIDTH adjacent channels.
// Neighbouring invocations follow the result's order in memory: they take the next channels if DENSE_PIXELS says that
// those are last, and otherwise the next column.
//
// The prelude gives all that `conv.wgsl` needs, and:
// - GROUP; WIDTH, which is 1 or 4; `Channels`, the type of that many elements; and `load_channels`, `load_taps` and
//   `emit_channels`, which call the functions below for that width;
// - SIDE, the kernel's height and width if they are equal and common, so that the loops can be unrolled, or else 0;
// - OVERLAPS, which says that each output of a strip reads at its next tap what the next output reads at this one.

// The direction of a strip.
const ALONG = select(vec3(0u, 1u, 0u), vec3(0u, 0u, 1u), SPATIAL_RANK == 1u);

fn one_input(at: u32) -> T {
    return load_x(at);
}

fn four_inputs(at: u32) -> vec4<T> {
    return vector_x(at / 4u);
}

fn one_tap(at: u32) -> T {
    return load_weight(at);
}

fn four_taps(at: u32) -> vec4<T> {
    return load4_weight(at, params.filters.line_stride, 4u);
}

fn emit_one(at: u32, channel: u32, sum: T) {
    store_out(at, with_epilogue(sum, params.bias_start + channel * params.bias_stride, params.residual_start + at));
}

fn emit_four(at: u32, channel: u32, sums: vec4<T>) {
    let bias = load4_bias(params.bias_start + channel * params.bias_stride, params.bias_stride, 4u);
    store4_out(at, finish_vec4(sums, bias, load4_residual(params.residual_start + at, 1u, 4u)));
}

// The input at these coordinates of the plane at `start`, or zeros in the padding.
fn input_at(start: u32, place: vec3<u32>) -> Channels {
    var values = Channels();
    if is_inside(place) {
        values = load_channels(start + offset_in_plane(place));
    }
    return values;
}

alias Strip = array<Channels, 4>;

// Adds the terms of the `count` taps that lie along the strip. The first output reads `place` at the first of them,
// whose weight is at `weights`.
fn add_taps(sums: ptr<function, Strip>, start: u32, place: vec3<u32>, weights: u32, weight_step: u32, count: u32) {
    let step = ALONG * params.geometry.stride;
    var values = Strip();
    if OVERLAPS {
        for (var k = 0u; k < 3u; k++) { // @unroll
            values[k + 1u] = input_at(start, place + k * step);
        }
    }
    for (var tap = 0u; tap < count; tap++) {
        let first = place + tap * ALONG * params.geometry.dilation;
        let weight = load_taps(weights + tap * weight_step);
        for (var k = 0u; k < 4u; k++) { // @unroll
            if OVERLAPS && k < 3u {
                values[k] = values[min(k + 1u, 3u)];
            } else {
                values[k] = input_at(start, first + k * step);
            }
            (*sums)[k] += weight * values[k];
        }
    }
}

@compute @workgroup_size(GROUP)
fn conv_depthwise(@builtin(global_invocation_id) id: vec3<u32>) {
    let geometry = params.geometry;
    let index = params.first_group * GROUP + id.x;
    let channel_sets = params.groups * params.filters.count / WIDTH;
    let strips = select(geometry.output, (geometry.output + 3u) / 4u, ALONG == vec3(1u));
    let strip = unravel(select(index, index / channel_sets, DENSE_PIXELS), strips);
    let batch = select(strip.w / channel_sets, strip.w, DENSE_PIXELS);
    let channel = select(strip.w, index, DENSE_PIXELS) % channel_sets * WIDTH;
    if batch >= params.batches {
        return;
    }
    let first = strip.xyz * (1u + 3u * ALONG);
    let corner = first * geometry.stride - geometry.padding;
    let start = plane_start(batch, select(channel / params.filters.count, channel, WIDTH == 4u));
    let weights = params.weight_start + channel * params.filters.line_stride;
    let tap_stride = params.filters.inner_stride;
    let kernel = select(geometry.kernel, vec3(1u, SIDE, SIDE), SIDE != 0u);

    var sums = Strip();
    if SPATIAL_RANK == 1u {
        add_taps(&sums, start, corner, weights, tap_stride, kernel.z);
    } else {
        for (var depth = 0u; depth < select(1u, kernel.x, SPATIAL_RANK == 3u); depth++) {
            for (var column = 0u; column < kernel.z; column++) {
                let place = corner + vec3(depth, 0u, column) * geometry.dilation;
                add_taps(&sums, start, place, weights + (depth * kernel.y * kernel.z + column) * tap_stride, kernel.z * tap_stride, kernel.y);
            }
        }
    }

    let position = (first.x * geometry.output.y + first.y) * geometry.output.z + first.z;
    let at = batch * params.out_strides.x + channel * params.out_strides.y + position * params.out_strides.z;
    let step = select(geometry.output.z, 1u, SPATIAL_RANK == 1u) * params.out_strides.z;
    for (var k = 0u; k < 4u; k++) { // @unroll
        if k < dot(geometry.output - first, ALONG) {
            emit_channels(at + k * step, channel, sums[k]);
        }
    }
}

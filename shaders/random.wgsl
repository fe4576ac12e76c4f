// Random F32 values from the Philox 4x32-10 generator, keyed by the seed: uniform in [0, 1), or standard normal.
//
// An invocation makes the four values of one counter, so an element depends only on the seed and its position.
//
// The prelude gives NORMAL and the output `out`.

struct Params {
    first_group: u32,
    count: u32,
    key_low: u32,
    key_high: u32,
}

const GROUP = 256u;

// The high words of two 32-bit products.
fn high_products(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let half = vec2(16u);
    let low = vec2(0xffffu);
    let middle = (a >> half) * (b & low) + (((a & low) * (b & low)) >> half);
    let other_middle = (a & low) * (b >> half) + (middle & low);
    return (a >> half) * (b >> half) + (middle >> half) + (other_middle >> half);
}

fn philox(counter: u32) -> vec4<u32> {
    let multipliers = vec2(0xd2511f53u, 0xcd9e8d57u);
    var state = vec4(counter, 0u, 0u, 0u);
    var key = vec2(params.key_low, params.key_high);
    for (var iteration = 0u; iteration < 10u; iteration++) {
        let high = high_products(state.xz, multipliers);
        let low = state.xz * multipliers;
        state = vec4(high.y ^ state.y ^ key.x, low.y, high.x ^ state.w ^ key.y, low.x);
        key += vec2(0x9e3779b9u, 0xbb67ae85u);
    }
    return state;
}

// The Box-Muller transform: two normal values from two uniform ones in [0, 1).
fn normal_pair(unit: vec2<f32>) -> vec2<f32> {
    let radius = float_root(-2.0 * log_float(1.0 - unit.x));
    let angle = 6.283185307179586 * unit.y;
    return radius * vec2(cos_float(angle), sin_float(angle));
}

@compute @workgroup_size(GROUP)
fn random(@builtin(global_invocation_id) id: vec3<u32>) {
    let counter = params.first_group * GROUP + id.x;
    let first = counter * 4u;
    var values = vec4<f32>(philox(counter) >> vec4(8u)) * 0x1p-24f;
    if NORMAL {
        values = vec4(normal_pair(values.xy), normal_pair(values.zw));
    }
    for (var k = 0u; k < 4u; k++) {
        if first + k < params.count {
            store_out(first + k, values[k]);
        }
    }
}

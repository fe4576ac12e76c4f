// Applies the epilogue to a block of a product's results, and stores it. This file has no entry point.
//
// The bias runs along the columns. The prelude gives `load4_bias`, `load4_residual`, and `store_row`, which calls
// `store_vec4` if a block's rows are whole, aligned vectors of `out`, and otherwise `store_each`.

// Where a block lies in `out` and in the epilogue's operands.
struct BlockPlace {
    // The start of each of its four rows.
    out: vec4<u32>,
    residual: vec4<u32>,
    bias: u32,
    // From one column to the next in `out`, the bias and the residual.
    strides: vec3<u32>,
    // The rows and columns of the result that lie at or after the block's corner.
    room: vec2<u32>,
}

fn store_vec4(at: u32, stride: u32, count: u32, values: vec4<T>) {
    if count > 0u {
        store4_out(at, values);
    }
}

fn store_each(at: u32, stride: u32, count: u32, values: vec4<T>) {
    var rest = values;
    for (var k = 0u; k < min(count, 4u); k++) {
        store_out(at + k * stride, rest.x);
        rest = rest.yzwx;
    }
}

fn finish_vec4(sums: vec4<T>, bias: vec4<T>, residual: vec4<T>) -> vec4<T> {
    var results = sums;
    for (var k = 0u; k < 4u; k++) { // @unroll
        results[k] = finish_sum(sums[k], bias[k], residual[k]);
    }
    return results;
}

// Every load comes before the first store, so that the loads are in flight together.
fn store_block(place: BlockPlace, sums: Block) {
    let counts = select(vec4(0u), vec4(place.room.y), vec4(0u, 1u, 2u, 3u) < vec4(place.room.x));
    let bias = load4_bias(place.bias, place.strides.y, counts.x);
    var residual = Block();
    for (var row = 0u; row < 4u; row++) { // @unroll
        residual[row] = load4_residual(place.residual[row], place.strides.z, counts[row]);
    }
    for (var row = 0u; row < 4u; row++) { // @unroll
        store_row(place.out[row], place.strides.x, counts[row], finish_vec4(sums[row], bias, residual[row]));
    }
}

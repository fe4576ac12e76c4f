// Adds up the split-K partial results of a matmul or a convolution, applies the epilogue, and stores the result.
//
// Each invocation computes one element, and adds its partial results in order, so the sum repeats bit for bit.
// The prelude gives GROUP, the function `plus`, the input `partials`, the epilogue's items, and the output `out`.

struct Params {
    first_group: u32,
    // The number of elements in the result, which is also the distance from one partial result to the next.
    len: u32,
    splits: u32,
    // The views are the first partial result, `out`, `bias` and `residual`.
    walks: array<Walk, 1>,
}

@compute @workgroup_size(GROUP)
fn product_sum(@builtin(global_invocation_id) id: vec3<u32>) {
    let position = params.first_group * GROUP + id.x;
    if position >= params.len {
        return;
    }
    let at = locate(0u, position);
    var sum = load_partials(at.x);
    for (var split = 1u; split < params.splits; split++) {
        sum = plus(sum, load_partials(at.x + split * params.len));
    }
    store_out(at.y, with_epilogue(sum, at.z, at.w));
}
